package perf

import (
	"context"
	"math/rand/v2"

	"github.com/weftcomm/weft"
)

// share gives the target a region of size bytes, and has the other side attach
// it. In a ping-pong both sides are targets.
func (l *lane) share(ctx context.Context, size int) (err error) {
	if !l.client || l.test.pingPong {
		const rights = weft.CanRead | weft.CanWrite | weft.CanAtomic
		size = max(size, 16) // Go aligns a slice of this size for atomics
		if l.Register {
			l.region, err = l.node.Register(weft.Bytes(make([]byte, size)), rights)
		} else {
			l.region, err = l.node.Allocate(size, rights)
		}
		if err != nil {
			return err
		}
		clear(touched(l.region.Bytes()))
		if err := l.ep.Send(ctx, tagKey, weft.Bytes(l.region.Key())); err != nil {
			return err
		}
	}
	if l.client || l.test.pingPong {
		key := make([]byte, 64)
		st, err := l.ep.Recv(ctx, tagKey, weft.Bytes(key))
		if err == nil {
			l.remote, err = l.ep.Attach(ctx, key[:st.Len])
		}
		return err
	}
	return nil
}

func (l *lane) mapped() bool {
	mapped, _ := l.remote.Mapped()
	return mapped
}

// oneSided is what the one-sided tests share.
type oneSided struct{ *lane }

func (l oneSided) protocol() string {
	if l.mapped() {
		return "mapped"
	}
	return "served"
}

// passive is the server of a test that does not verify. It calls nothing.
func passive(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// scatter returns where each block of an iteration lies in a buffer. Both sides
// compute the same from a seed.
func (p plan) scatter(seed uint64) []int {
	if !p.test.batch {
		return []int{0}
	}
	places := rand.New(rand.NewPCG(seed, 0)).Perm(2 * p.Blocks)[:p.Blocks]
	for i := range places {
		places[i] *= p.Size
	}
	return places
}

// The seeds of scatter.
const (
	localPlaces = iota
	regionPlaces
)
