package gpu

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// A kernel needs a queue that no parked stream blocks, and so does the wait that is to release the stream.
func TestGPUStreamWaitsForASignalOnTheGPU(t *testing.T) {
	rig.OnStreams(t, []string{"own", "wrapped"}, func(r *rig.Streams) {
		d, m, s := r.Duo(weft.Config{}), r.Alloc(cuda.OnDevice, 8), r.Stream()
		r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
		region, err := d.Y.Register(m.Buffer(), weft.CanAtomic)
		_, remote := r.Attached(region, err, d.A)
		for count := range uint64(20) {
			r.OK(s.Enqueue(r.Ctx, cuda.WaitUntil(region, 0, weft.Condition{Is: weft.Greater, Value: count, From: d.B})))
			r.OK(remote.Atomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}))
			r.OK(s.Sync(r.Ctx))
			got := make([]byte, 8)
			r.OK(cuda.Copy(weft.Bytes(got), m.Buffer()))
			if uint64(got[0]) != count+1 {
				r.Fatalf("the stream went on when the word was %v, and not %d", got, count+1)
			}
		}
	})
}

func TestGPUWithNoCompilerStoresWordsAndRefusesAtomics(t *testing.T) {
	gputest.InOwnProcess(t, "CUDA_DISABLE_PTX_JIT=1", func() {
		rig.OnGPU(t, func(r *rig.GPU) {
			d := r.Duo(weft.Config{})
			for _, kind := range []cuda.Kind{cuda.OnDevice, cuda.Managed} {
				m := r.Alloc(kind, 8)
				r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
				_, err := d.Y.Register(m.Buffer(), weft.CanAtomic)
				r.Is(err, errors.ErrUnsupported, "cannot compile")
				region, remote := r.Expose(d.Y, m.Buffer(), d.A)
				_, err = region.Atomic(0, weft.Atomic{Op: weft.AtomicAdd})
				r.Is(err, errors.ErrUnsupported, "cannot compile")
				r.OK(remote.Put(r.Ctx, 0, rig.Word(1<<40+1)))
				_, err = region.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.Equal, Value: 1<<40 + 1})
				r.OK(err)
			}
		})
	})
}
