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
		// Go aligns a slice of 16 bytes for atomics.
		if err := l.openRegions(max(size, 16)); err != nil {
			return err
		}
		for _, r := range l.regions {
			if err := l.ep.Send(ctx, tagKey, weft.Bytes(r.Key())); err != nil {
				return err
			}
		}
	}
	if l.client || l.test.pingPong {
		l.remote, err = l.attach(ctx)
		l.remoteWords = l.remote
		if err == nil && l.recv.onDevice() {
			l.remoteWords, err = l.attach(ctx)
		}
	}
	return err
}

func (l *lane) openRegions(size int) (err error) {
	const rights = weft.CanRead | weft.CanWrite | weft.CanAtomic
	keep := func(r *weft.Region, err error) error {
		if err == nil {
			l.words, l.regions = r, append(l.regions, r)
		}
		return err
	}
	if l.recv.cuda == 0 && !l.Register {
		if err = keep(l.node.Allocate(size, rights)); err == nil {
			l.target = &buffer{host: touched(l.words.Bytes())}
		}
	} else {
		l.target, err = l.alloc(l.recv, size)
		if err == nil && !l.recv.onDevice() {
			err = keep(l.node.Register(l.target.Buffer, rights))
		} else if err == nil {
			if err = keep(l.node.Register(l.target.Buffer, rights&^weft.CanAtomic)); err == nil {
				err = keep(l.node.Allocate(size, rights)) // only the pages of its words are ever taken
			}
		}
	}
	if err == nil {
		clear(l.target.host)
	}
	return err
}

func (l *lane) attach(ctx context.Context) (*weft.Remote, error) {
	key := make([]byte, 64)
	st, err := l.ep.Recv(ctx, tagKey, weft.Bytes(key))
	if err != nil {
		return nil, err
	}
	return l.ep.Attach(ctx, key[:st.Len])
}

func (l *lane) mapped() bool {
	mapped, _ := l.remote.Mapped()
	return mapped && !l.send.onDevice()
}

// oneSided is what the one-sided tests share.
type oneSided struct{ *lane }

func (l oneSided) protocol() string {
	if l.mapped() {
		return "mapped"
	}
	if l.ep.Stats().RDMA.Native > 0 {
		return "native"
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
