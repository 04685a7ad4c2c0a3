package loops

import (
	"context"
	"math/rand/v2"

	"github.com/weftcomm/weft"
)

// shareRegion gives the target a region of size bytes, and has the other side attach it. In a
// ping-pong both sides are targets.
func (w *worker) shareRegion(ctx context.Context, size int) (err error) {
	if !w.client || w.Spec.PingPong {
		// Go aligns a slice of 16 bytes for atomics.
		if err := w.openRegion(max(size, 16)); err != nil {
			return err
		}
		if err := w.ep.Send(ctx, tagKey, weft.Bytes(w.region.Key())); err != nil {
			return err
		}
	}
	if w.client || w.Spec.PingPong {
		w.remote, err = w.attach(ctx)
	}
	return err
}

// openRegion gives the worker a region of zeros.
func (w *worker) openRegion(size int) (err error) {
	const rights = weft.CanRead | weft.CanWrite | weft.CanAtomic
	if w.Recv.CUDA == 0 && !w.Register {
		w.region, err = w.node.Allocate(size, rights)
		if err == nil {
			w.target = &buffer{host: touched(w.region.Bytes())}
		}
	} else {
		w.target, err = w.alloc(w.Recv, size)
		if err == nil {
			w.region, err = w.node.Register(w.target.Buffer, rights)
		}
	}
	if err != nil {
		return err
	}
	clear(w.target.host)
	return w.target.store(0, size)
}

func (w *worker) attach(ctx context.Context) (*weft.Remote, error) {
	key := make([]byte, 64)
	st, err := w.ep.Recv(ctx, tagKey, weft.Bytes(key))
	if err != nil {
		return nil, err
	}
	return w.ep.Attach(ctx, key[:st.Len])
}

func (w *worker) mapped() bool {
	mapped, _ := w.remote.Mapped()
	return mapped && !w.Send.OnDevice()
}

// oneSided is the base of the one-sided tests.
type oneSided struct{ *worker }

func (w oneSided) protocol() string {
	if w.mapped() {
		return "mapped"
	}
	if w.ep.Stats().RDMA.Native > 0 {
		return "native"
	}
	return "served"
}

// passive is the server of a one-sided test that does not verify. It makes no call to Weft.
func passive(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// scatter returns where each block of an iteration lies in a buffer. Both sides
// compute the same from a seed.
func (w *worker) scatter(seed uint64) []int {
	if !w.Spec.Batch {
		return []int{0}
	}
	places := rand.New(rand.NewPCG(seed, 0)).Perm(2 * w.Blocks)[:w.Blocks]
	for i := range places {
		places[i] *= w.Size
	}
	return places
}

// The seeds of scatter.
const (
	localPlaces = iota
	regionPlaces
)
