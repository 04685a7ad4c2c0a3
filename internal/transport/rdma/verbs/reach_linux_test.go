package verbs

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/testing/testhost"
	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

type gpuAt struct {
	mrcache.GPU
	address string
}

func (g gpuAt) PCIAddress() string { return g.address }

func TestNoDeviceRegistersTheMemoryOfAnotherSocket(t *testing.T) {
	h, self := testhost.New(8, 1, 1), topology.Self
	topology.Self = h.Process()
	t.Cleanup(func() { topology.Self = self })
	near := &device{Device: new(ibverbs.Device), name: "mlx5_3"}
	far := &device{Device: new(ibverbs.Device), name: "mlx5_4"}
	memory := mrcache.Range{GPU: gpuAt{address: h.GPUs[0]}}
	_, local := far.register(memory, mrcache.Access{Write: true})
	_, exposed := expose([]railDevice{{device: near}, {}, {device: far}}, false, &mrcache.Extent{Range: memory}, 0)
	for _, err := range []error{local, exposed} {
		if err == nil || !strings.Contains(err.Error(), "mlx5_4 cannot register the memory: it is on another socket") {
			t.Errorf("got %v", err)
		}
	}
	if err := checkRailsReach([]railDevice{{device: near}, {device: far, spare: true}}, memory.GPU); err != nil {
		t.Errorf("a spare rail counts: %v", err)
	}
}

func TestASpareRailStandsInForTheNearOne(t *testing.T) {
	near, spare := &qpRail{}, &qpRail{}
	m := newMover(Config{}, []*qpRail{spare, near})
	m.devices = make([]railDevice, 2)
	m.markSpares([]topology.Distance{topology.SameNode, 1})
	set := &m.opened[forMessages]
	if !set.leavesOut(spare) || set.leavesOut(near) || m.opened[forAtomics].leavesOut(spare) {
		t.Error("the wrong rails are left out")
	}
	m.rails[near.index] = nil
	if set.leavesOut(spare) {
		t.Error("the last rail is left out")
	}
}
