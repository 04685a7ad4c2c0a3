package gpu

import (
	"os"
	"testing"

	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// This is the driver's half of GPUDirect, which needs no RDMA device.
func TestGPUOffersItsMemoryToOtherDevices(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		device, err := gpu.Open(0)
		r.OK(err)
		for kind, wantSteady := range map[string]bool{"device": true, "foreign": true, "pooled": false} {
			a := mem.Buffer(r.Block(kind, 1<<20).Buffer).Allocation()
			e, steady, err := device.Locate(a)
			r.OK(err)
			if steady != wantSteady || !device.Identifies(e.Base, e.ID) || device.Identifies(e.Base, e.ID+1) {
				r.Fatalf("%s memory is at %+v, and steady: %v", kind, e, steady)
			}
			page := os.Getpagesize()
			fd, err := device.DMABuf(a.Address&^uintptr(page-1), 1<<20)
			r.Logf("the dma-buf of %s memory has the error %v", kind, err)
			if err == nil {
				r.OK(os.NewFile(uintptr(fd), "dma-buf").Close())
			}
		}
		_, _, err = device.Locate(mem.Buffer(r.Block("managed", 4096).Buffer).Allocation())
		r.Is(err, nil, "managed memory")
		err = device.Settle()
		r.Logf("it orders writes: %v; a flush has the error %v", device.Ordered(), err)
		if !device.Ordered() {
			r.OK(err)
		}
	})
}
