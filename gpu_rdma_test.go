package weft_test

import (
	"os"
	"testing"

	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
)

// This is the driver's half of GPUDirect, which needs no network card.
func TestGPUOffersItsMemoryToOtherDevices(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		device, err := gpu.Open(0)
		r.ok(err)
		for kind, wantSteady := range map[string]bool{"device": true, "foreign": true, "pooled": false} {
			a := mem.Buffer(r.block(kind, 1<<20).Buffer).Allocation()
			e, steady, err := device.Locate(a)
			r.ok(err)
			if steady != wantSteady || !device.Identifies(e.Base, e.ID) || device.Identifies(e.Base, e.ID+1) {
				r.Fatalf("%s memory is at %+v, and steady: %v", kind, e, steady)
			}
			page := os.Getpagesize()
			fd, err := device.DMABuf(a.Address&^uintptr(page-1), 1<<20)
			r.Logf("the dma-buf of %s memory has the error %v", kind, err)
			if err == nil {
				r.ok(os.NewFile(uintptr(fd), "dma-buf").Close())
			}
		}
		_, _, err = device.Locate(mem.Buffer(r.block("managed", 4096).Buffer).Allocation())
		r.is(err, nil, "managed memory")
		err = device.Settle()
		r.Logf("it orders writes: %v; a flush has the error %v", device.Ordered(), err)
		if !device.Ordered() {
			r.ok(err)
		}
	})
}
