package verbs

import (
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// This file keeps a GPU's bytes off the devices that are far from it. The two sides of a transfer must cut it alike,
// and neither knows where the other's buffer is. So the choice is made for a link, and not for each transfer: a
// rail is a spare if another is nearer to the GPUs that the two processes had opened when they connected. A spare
// carries packets, but the mover uses it only when the nearer rails have failed.

// markSpares takes the gpuDistance of each rail.
func (m *mover) markSpares(distances []topology.Distance) {
	for i, d := range distances {
		m.devices[i].spare = d > slices.Min(distances)
	}
}

// leavesOut reports whether a set that is being opened does without a rail. Atomic operations need the first.
func (set *qpSet) leavesOut(r *qpRail) bool {
	m := set.mover
	isNear := func(other *qpRail) bool { return other != nil && !m.devices[other.index].spare }
	return set.purpose != forAtomics && !isNear(r) && slices.ContainsFunc(m.rails, isNear)
}

// checkRailsReach is checkReach for every rail that is no spare.
func checkRailsReach(rails []railDevice, gpu mrcache.GPU) error {
	for _, r := range rails {
		if r.device == nil || r.spare {
			continue
		}
		if err := r.device.checkReach(gpu); err != nil {
			return fmt.Errorf("%s cannot register the memory: %w", r.device.name, err)
		}
	}
	return nil
}

// checkReach fails if a GPU is on another processor's bus than the device. GPUDirect is slow there, or fails.
func (d *device) checkReach(gpu mrcache.GPU) error {
	onBus, ok := gpu.(interface{ PCIAddress() string })
	if ok && topology.Self.Distance(onBus.PCIAddress(), devicesDir+"/"+d.name).CrossesSockets() {
		return fmt.Errorf("it is on another socket than the GPU at %s; "+
			"an endpoint takes the devices that are near the GPUs which were opened before it", onBus.PCIAddress())
	}
	return nil
}
