package gpu

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests have a driver that lacks something.

func TestGPUWorksWithoutACompiler(t *testing.T) {
	gputest.InOwnProcess(t, "CUDA_DISABLE_PTX_JIT=1", func() {
		rig.OnGPU(t, func(r *rig.GPU) {
			for _, kind := range []string{"device", "pooled", "segments"} {
				got := moveEveryWay(r, r.Block(kind, rig.Large), r.Block("device", rig.Large), kind)
				if got.Direct != 2 || got.Staged != 1 {
					r.Errorf("only the put of %s memory needs a kernel, and the counts are %+v", kind, got)
				}
			}
			d := r.Duo(weft.Config{})
			_, remote := r.Expose(d.Y, r.Block("device", rig.Large).Buffer, d.A)
			r.OK(errors.Join(remote.Put(r.Ctx, 0, r.Block("device", rig.Large).Buffer), remote.Flush(r.Ctx)))
			r.Is(errors.New(d.B.Stats().GPU.NotDirect), nil, "cannot compile")
		})
	})
}

func TestGPUWithoutStreamMemoryOperationsDoesNotOpen(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the simulated driver can lack them")
	}
	gputest.InOwnProcess(t, "WEFT_TEST_NO_MEMOPS=1", func() {
		_, err := cuda.Open(0)
		rig.New(t, "").Is(err, errors.ErrUnsupported, "stream memory operations")
	})
}
