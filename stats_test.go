package weft_test

import (
	"context"
	"errors"
	"io"
	"runtime"
	"slices"
	"testing"

	"github.com/weftcomm/weft"
)

func (r *rig) totals(n *weft.Node, ep *weft.Endpoint) weft.PathStats {
	paths := n.Stats().Paths
	return paths[slices.IndexFunc(paths, func(p weft.PathStats) bool { return p.Transport == ep.Path().Transport })]
}

func TestStatsCountEveryKindOfTraffic(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		a, b := x.a, x.b
		var out, in, messages uint64
		for _, size := range []int{0, 8, 5000, eager, large} {
			tx := x.startSend(a, 1, 0, size)
			x.recv(b, 1, 0, size)
			x.wait(tx)
			out, messages = out+uint64(size), messages+1
		}
		x.ok(x.owner.Handle(1, func(ctx context.Context, m weft.Message) {
			if m.Fetch(ctx, weft.Bytes(make([]byte, m.Len()))) == nil {
				_ = m.Reply(ctx, weft.Bytes(make([]byte, 30))) // the call fails without it
			}
		}))
		for _, size := range []int{20, large} {
			_, err := a.Call(x.ctx, 1, []byte("head"), weft.Bytes(payload(0, size)), weft.Bytes(make([]byte, 30)))
			x.ok(err)
			out, in, messages = out+4+uint64(size), in+30, messages+1
		}
		for _, size := range []int{10, 200 << 10} {
			written := async(func() error { _, err := a.Conn().Write(make([]byte, size)); return err })
			_, err := io.ReadFull(b.Conn(), make([]byte, size))
			x.ok(errors.Join(err, <-written))
			out += uint64(size)
		}
		x.eventually("the peer's counts are the same", func() bool {
			got := b.Stats()
			return got.BytesReceived == out && got.BytesSent == in && got.Received == messages
		})

		_, remote := x.share(large, allRights)
		for _, size := range []int{100, large} {
			buf := weft.Bytes(make([]byte, size))
			x.ok(errors.Join(remote.Put(x.ctx, 0, buf), remote.Get(x.ctx, 0, buf), remote.PutBatch(x.ctx, []weft.Block{{Buffer: buf}})))
			out, in = out+2*uint64(size), in+uint64(size)
		}
		if got := a.Stats(); got.BytesSent != out || got.BytesReceived != in || got.Received != 2 || got.Failed != (weft.Failures{}) {
			x.Fatalf("got %+v, want %d bytes sent and %d received", got, out, in)
		}
	})
}

func TestNodeStatsKeepWhatClosedEndpointsDid(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		x, y, a, b := r.nodes(weft.Config{})
		r.send(a, 1, 0, 100)
		r.send(a, 2, 0, 50)
		r.ok(a.Flush(r.ctx))
		_, err := b.Recv(r.ctx, 1, weft.Buffer{})
		r.is(err, weft.ErrTruncated)
		r.startRecv(b, weft.Match{Tag: 3}, 8).Cancel()
		_, err = b.Recv(r.soon(), 3, weft.Buffer{})
		r.is(err, context.DeadlineExceeded)
		rx := r.startRecv(b, weft.Match{Tag: 3}, 8)
		r.startRecv(y, weft.Match{Tag: 4}, 8)
		want := weft.PathStats{
			Transport: b.Path().Transport, Endpoints: 1, Opened: 1,
			Stats:  weft.Stats{Received: 2, BytesReceived: 150, Failed: weft.Failures{Truncated: 1, Deadline: 1}},
			Queues: weft.Queues{Receives: 1, Unmatched: 1, UnmatchedBytes: 50},
		}
		if got := r.totals(y, b); got != want || y.Stats().AnyPeerReceives != 1 {
			r.Fatalf("got %+v, want %+v", got, want)
		}
		a.Abort()
		r.fails(&rx.Request, weft.ErrPeerLost)
		b.Abort()
		r.ok(y.Close())
		b.Abort()
		want.Endpoints, want.Lost, want.Queues, want.Stats.Failed.PeerLost = 0, 1, weft.Queues{}, 1
		if got := r.totals(y, b); got != want {
			r.Fatalf("got %+v, want %+v", got, want)
		}
		if got := r.totals(x, a); got.Lost != 0 || got.Stats.Eager != 2 || got.Stats.BytesSent != 150 {
			r.Fatalf("the side that aborted has %+v", got)
		}
	})
}

func TestEndpointThatMissesABetterPathCountsAsDemoted(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs shared memory")
	}
	r := newRig(t, "")
	able, limited := r.open(weft.Config{Transports: []string{"shm", "tcp"}}), r.open(weft.Config{Transports: []string{"tcp"}})
	a, b := r.join(able, limited)
	if mine, theirs := r.totals(able, a).Demoted, r.totals(limited, b).Demoted; mine != 1 || theirs != 0 {
		t.Fatalf("%d are demoted on the side that has shared memory, and %d on the other", mine, theirs)
	}
}

func TestEachFailureCountsOnce(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		x, y, a, _ := r.nodes(weft.Config{})
		r.ok(y.Handle(1, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		began := func() context.Context { // for long enough that the call does begin
			ctx, cancel := context.WithTimeout(r.ctx, 10*moment)
			r.Cleanup(cancel)
			return ctx
		}
		_, err := a.Call(began(), 1, nil, weft.Bytes(make([]byte, large)), weft.Buffer{})
		r.is(err, context.DeadlineExceeded)
		_, err = x.Recv(began(), anyTag, weft.Buffer{})
		r.is(err, context.DeadlineExceeded)
		if once := (weft.Failures{Deadline: 1}); a.Stats().Failed != once || x.Stats().AnyPeerFailed != once {
			r.Fatalf("%+v on the endpoint, and %+v on the node", a.Stats().Failed, x.Stats().AnyPeerFailed)
		}
	})
}
