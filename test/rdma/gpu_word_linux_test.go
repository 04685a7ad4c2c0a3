package rdma

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestCardWritesToAGPUAndLeavesItsAtomicsToIt(t *testing.T) {
	rig.WithGPU(func(r *rig.GPU) {
		const size = 5 * rig.Eager
		d, m := r.Duo(weft.Config{DeviceAtomics: true}), r.Alloc(cuda.OnDevice, 8+size)
		r.OK(cuda.Copy(m.Buffer(), weft.Bytes(make([]byte, 8+size))))
		region, err := d.Y.Register(m.Buffer(), rig.AllRights)
		_, remote := r.Attached(region, err, d.A)
		if native, why := remote.Native(); native != weft.CanRead|weft.CanWrite {
			r.Fatalf("the card may %v: %s", native, why)
		}

		// The owner's node sees no frame of a native put, which must wake it all the same.
		woken := r.Await(region, size, weft.Condition{Is: weft.NotEqual})
		time.Sleep(rig.Moment)
		r.OK(errors.Join(remote.Put(r.Ctx, 8, weft.Bytes(bytes.Repeat([]byte{1}, size))), <-woken))

		want, got := rig.Payload(1, size), make([]byte, size)
		sent := rig.Async(func() error {
			return remote.PutSignal(r.Ctx, 8, weft.Bytes(want), weft.Signal{Value: 1, Add: true})
		})
		_, err = region.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.Equal, Value: 1})
		r.OK(errors.Join(err, cuda.Copy(weft.Bytes(got), m.Slice(8, 8+size)), <-sent))
		r.Same("the data at its signal", got, want)

		words, err := d.Y.Register(m.Slice(0, 8), weft.CanAtomic)
		_, remote = r.Attached(words, err, d.A)
		_, why := remote.Native()
		r.Is(errors.New(why), nil, "not atomic with a GPU's")
		old, err := remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
		if err != nil || old != 1 {
			r.Fatalf("a fetch gave %d and %v", old, err)
		}
		requireCounts(r.Rig, d.A, 0, 2)
	})(onCard(t, "dma-buf global-atomics"))
}
