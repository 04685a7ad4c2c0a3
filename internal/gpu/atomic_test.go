package gpu_test

import (
	_ "embed"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

//go:embed atomic.ptx
var atomicPTX string

// Weft's kernel stands for the program's here. Launched with many blocks, it adds 1 for each.
func TestGPUAtomicsOfAPeerAndOfKernelsLoseNoAddition(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts[:1], func(r *rig.Streams) {
		const rounds, fetches = 20, 10
		blocks := 100
		if gputest.Real() {
			blocks = 1 << 20 // Such a kernel outlasts a round's fetches.
		}
		d, m, s := r.Duo(weft.Config{}), r.Alloc(cuda.OnDevice, 8), r.Stream()
		kernel, err := r.Device.LoadKernel(r.Ctx, atomicPTX, "atomic")
		r.OK(err)
		r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
		region, err := d.Y.Register(m.Buffer(), weft.CanAtomic)
		_, remote := r.Attached(region, err, d.A)
		for range rounds {
			r.OK(s.Launch(r.Ctx, kernel, blocks, 1, uint64(m.Pointer()), 8, uint64(mem.Add), 1, 0, 0))
			for range fetches {
				_, err = remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
				r.OK(err)
			}
		}
		r.OK(s.Sync(r.Ctx))
		sum, err := region.Atomic(0, weft.Atomic{Op: weft.AtomicOr})
		r.OK(err)
		if want := uint64(rounds * (blocks + fetches)); sum != want {
			r.Fatalf("the sum is %d, and not %d", sum, want)
		}
	})
}
