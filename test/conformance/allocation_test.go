package conformance

import (
	"cmp"
	"context"
	"io"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	if sys.Race {
		t.Skip("the race detector makes pools drop things")
	}
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, b := r.Pair()
		var tx, rx weft.Request
		both := []*weft.Request{&tx, &rx}
		for _, size := range []int{8, 5000, 200_000} {
			out, in := weft.Bytes(make([]byte, size)), weft.Vector(make([]byte, 3), make([]byte, size))
			for name, exchange := range map[string]func(){
				"expected": func() {
					r.OK(b.StartRecv(&rx, rig.AnyTag, in))
					r.OK(a.Send(r.Ctx, 1, out))
					_, err := weft.WaitAny(r.Ctx, both[1:]...)
					r.OK(err)
				},
				"unexpected and synchronous": func() {
					r.OK(a.StartSendSync(&tx, 1, out))
					_, err := b.Probe(r.Ctx, rig.AnyTag)
					r.OK(err)
					_, err = b.Recv(r.Ctx, 1, in)
					r.OK(err)
					r.Wait(both[:1]...)
				},
			} {
				if n := rig.Allocations(300, exchange); n > 0 {
					r.Errorf("%s, %d bytes: %v allocations for each message", name, size, n)
				}
			}
		}
	})
}

func TestOtherOperationsDoNotAllocate(t *testing.T) {
	if sys.Race {
		t.Skip("the race detector makes pools drop things")
	}
	for _, allocated := range []bool{true, false} {
		rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
			x := rig.NewAccess(r, allocated)
			region, remote := x.Share(1<<20, rig.AllRights)
			r.OK(x.Owner.Handle(0, func(ctx context.Context, m weft.Message) { _ = m.Reply(ctx, weft.Bytes(m.Header())) }))
			for _, size := range []int{8, 200_000} {
				p, signals := make([]byte, size), weft.Condition{Is: weft.GreaterOrEqual}
				buf := weft.Bytes(p)
				blocks := []weft.Block{{Offset: 8, Buffer: buf}, {Offset: 1 << 19, Buffer: buf}}
				for name, operation := range map[string]func() error{
					"put":   func() error { return cmp.Or(remote.Put(r.Ctx, 8, buf), x.A.Fence(r.Ctx), x.A.Flush(r.Ctx)) },
					"get":   func() error { return remote.Get(r.Ctx, 8, buf) },
					"batch": func() error { return cmp.Or(remote.PutBatch(r.Ctx, blocks), remote.GetBatch(r.Ctx, blocks)) },
					"signal": func() error {
						old, err := remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicOr})
						signals.Value, err = old+1, cmp.Or(err, remote.PutSignal(r.Ctx, 8, buf, weft.Signal{Value: 1, Add: true}))
						_, waited := region.WaitUntil(r.Ctx, 0, signals)
						return cmp.Or(err, waited)
					},
					"call": func() error { _, err := x.A.Call(r.Ctx, 0, p[:4], buf, weft.Bytes(p[4:])); return err },
					"stream": func() error {
						_, written := x.A.Conn().Write(p)
						_, err := io.ReadFull(x.B.Conn(), p)
						return cmp.Or(written, err)
					},
				} {
					if n := rig.Allocations(100, func() { r.OK(operation()) }); n > 0 {
						r.Errorf("%s, %d bytes: %v allocations each time", name, size, n)
					}
				}
			}
		})
	}
}
