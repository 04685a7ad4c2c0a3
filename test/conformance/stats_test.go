package conformance

import (
	"context"
	"errors"
	"io"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestStatsCountEveryKindOfTraffic(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		a, b := x.A, x.B
		var out, in, messages uint64
		for _, size := range []int{0, 8, 5000, rig.Eager, rig.Large} {
			tx := x.StartSend(a, 1, 0, size)
			x.Recv(b, 1, 0, size)
			x.Wait(tx)
			out, messages = out+uint64(size), messages+1
		}
		x.OK(x.Owner.Handle(1, func(ctx context.Context, m weft.Message) {
			if m.Fetch(ctx, weft.Bytes(make([]byte, m.Len()))) == nil {
				_ = m.Reply(ctx, weft.Bytes(make([]byte, 30))) // the call fails without it
			}
		}))
		for _, size := range []int{20, rig.Large} {
			_, err := a.Call(x.Ctx, 1, []byte("head"), weft.Bytes(rig.Payload(0, size)), weft.Bytes(make([]byte, 30)))
			x.OK(err)
			out, in, messages = out+4+uint64(size), in+30, messages+1
		}
		for _, size := range []int{10, 200 << 10} {
			written := rig.Async(func() error { _, err := a.Conn().Write(make([]byte, size)); return err })
			_, err := io.ReadFull(b.Conn(), make([]byte, size))
			x.OK(errors.Join(err, <-written))
			out += uint64(size)
		}
		x.Eventually("the peer's counts are the same", func() bool {
			got := b.Stats()
			return got.BytesReceived == out && got.BytesSent == in && got.Received == messages
		})

		_, remote := x.Share(rig.Large, rig.AllRights)
		for _, size := range []int{100, rig.Large} {
			buf := weft.Bytes(make([]byte, size))
			x.OK(remote.Put(x.Ctx, 0, buf))
			x.OK(remote.Get(x.Ctx, 0, buf))
			x.OK(remote.PutBatch(x.Ctx, []weft.Block{{Buffer: buf}}))
			out, in = out+2*uint64(size), in+uint64(size)
		}
		got := a.Stats()
		if got.BytesSent != out || got.BytesReceived != in || got.Received != 2 || got.Failed != (weft.Failures{}) {
			x.Fatalf("got %+v, want %d bytes sent and %d received", got, out, in)
		}
	})
}

func TestNodeStatsKeepWhatClosedEndpointsDid(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{})
		r.Send(a, 1, 0, 100)
		r.Send(a, 2, 0, 50)
		r.OK(a.Flush(r.Ctx))
		_, err := b.Recv(r.Ctx, 1, weft.Buffer{})
		r.Is(err, weft.ErrTruncated)
		r.StartRecv(b, weft.Match{Tag: 3}, 8).Cancel()
		_, err = b.Recv(r.Soon(), 3, weft.Buffer{})
		r.Is(err, context.DeadlineExceeded)
		rx := r.StartRecv(b, weft.Match{Tag: 3}, 8)
		r.StartRecv(y, weft.Match{Tag: 4}, 8)
		want := weft.PathStats{
			Transport: b.Path().Transport, Endpoints: 1, Opened: 1,
			Stats:  weft.Stats{Received: 2, BytesReceived: 150, Failed: weft.Failures{Truncated: 1, Deadline: 1}},
			Queues: weft.Queues{Receives: 1, Unmatched: 1, UnmatchedBytes: 50},
		}
		if got := r.Totals(y, b); got != want || y.Stats().AnyPeerReceives != 1 {
			r.Fatalf("got %+v, want %+v", got, want)
		}
		a.Abort()
		r.Fails(&rx.Request, weft.ErrPeerLost)
		b.Abort()
		r.OK(y.Close())
		b.Abort()
		want.Endpoints, want.Lost, want.Queues, want.Stats.Failed.PeerLost = 0, 1, weft.Queues{}, 1
		if got := r.Totals(y, b); got != want {
			r.Fatalf("got %+v, want %+v", got, want)
		}
		if got := r.Totals(x, a); got.Lost != 0 || got.Stats.Eager != 2 || got.Stats.BytesSent != 150 {
			r.Fatalf("the side that aborted has %+v", got)
		}
	})
}

func TestEachFailureCountsOnce(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, _ := r.Nodes(weft.Config{})
		r.OK(y.Handle(1, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		began := func() context.Context { // for long enough that the call does begin
			ctx, cancel := context.WithTimeout(r.Ctx, 10*rig.Moment)
			r.Cleanup(cancel)
			return ctx
		}
		_, err := a.Call(began(), 1, nil, weft.Bytes(make([]byte, rig.Large)), weft.Buffer{})
		r.Is(err, context.DeadlineExceeded)
		_, err = x.Recv(began(), rig.AnyTag, weft.Buffer{})
		r.Is(err, context.DeadlineExceeded)
		if once := (weft.Failures{Deadline: 1}); a.Stats().Failed != once || x.Stats().AnyPeerFailed != once {
			r.Fatalf("%+v on the endpoint, and %+v on the node", a.Stats().Failed, x.Stats().AnyPeerFailed)
		}
	})
}
