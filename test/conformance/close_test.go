package conformance

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// Guarantee 5.
func TestCloseDelivers(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		r.Send(b, 9, 0, 8) // never received, which must not reset a connection
		r.OK(b.Flush(r.Ctx))
		const count = 500
		for id := range count {
			r.Send(a, 1, id, 1000)
		}
		tx := r.StartSend(a, 1, count, rig.Large)
		own := r.StartRecv(a, weft.Match{Tag: 1}, 8)
		closed := rig.Async(a.Close)
		r.Fails(&own.Request, net.ErrClosed)
		r.StillPending(tx)

		for id := range count {
			r.Recv(b, 1, id, 1000)
		}
		r.Recv(b, 1, count, rig.Large)
		r.OK(<-closed)
		r.Wait(tx)
		if _, err := b.Recv(r.Ctx, 1, weft.Buffer{}); err != io.EOF { //nolint:errorlint // it is promised bare
			r.Fatalf("got %v, want io.EOF", err)
		}
		r.OK(b.Close())
	})
}

func TestMessagesOutliveTheClose(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		r.Send(a, 1, 1, 8)
		r.Send(a, 2, 2, rig.Eager)
		r.OK(a.Close())
		_, err := b.Probe(r.Ctx, weft.Match{Tag: 3})
		r.Is(err, io.EOF)
		r.Recv(b, 2, 2, rig.Eager)
		r.Recv(b, 1, 1, 8)
		_, _, err = b.TryProbe(rig.AnyTag)
		r.Is(err, io.EOF)
	})
}

// Guarantee 5.
func TestCloseIsBounded(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.PairWith(weft.Config{CloseTimeout: rig.Moment})
		tx := r.StartSend(a, 1, 1, rig.Large)
		r.Send(a, 1, 2, 8)
		_, err := b.Probe(r.Ctx, rig.AnyTag)
		r.OK(err)
		r.Is(a.Close(), context.DeadlineExceeded, "CloseTimeout")
		r.Fails(tx, net.ErrClosed)
		// The lost message keeps its place, and the next is not taken for it.
		r.Fails(&r.StartRecv(b, rig.AnyTag, rig.Large).Request, weft.ErrPeerLost)
	})
}

func TestBothSidesCloseAtOnce(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		for round := range 20 {
			a, b := r.Pair()
			r.Send(a, 1, 1, 8)
			r.Send(b, 1, 1, 8)
			if round%2 == 0 {
				r.OK(errors.Join(a.Flush(r.Ctx), b.Flush(r.Ctx)))
				other := rig.Async(a.Close)
				r.OK(errors.Join(b.Close(), <-other))
				continue
			}
			// Neither waits for a receive that can no longer come.
			txA, txB := r.StartSend(a, 1, 1, rig.Large), r.StartSend(b, 1, 1, rig.Large)
			other := rig.Async(a.Close)
			if err := errors.Join(b.Close(), <-other); errors.Is(err, context.DeadlineExceeded) {
				r.Fatal(err)
			}
			r.Fails(txA, io.EOF)
			r.Fails(txB, io.EOF)
		}
	})
}

func TestFlushAndCloseSayWhetherAPeerThatClosedHadEverything(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		tx := r.StartSend(a, 1, 1, rig.Large)
		r.Recv(b, 1, 1, rig.Large)
		r.OK(b.Close())
		r.Wait(tx)
		r.OK(a.Flush(r.Ctx))
		r.Fails(r.StartSend(a, 1, 2, 8), io.EOF)
		r.Is(a.Flush(r.Ctx), io.EOF)
		r.Is(a.Close(), io.EOF)

		a, b = r.Pair()
		tx = r.StartSend(a, 1, 1, rig.Large)
		r.OK(b.Close())
		r.Fails(tx, io.EOF)
		r.Is(a.Flush(r.Ctx), io.EOF)
		r.Is(a.Close(), io.EOF)
	})
}

// Guarantees 4 and 5.
func TestAbortFailsBothSides(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		r.Send(a, 1, 1, 8)
		r.OK(a.Flush(r.Ctx))
		ownSend, ownRecv := r.StartSend(a, 2, 2, rig.Large), r.StartRecv(a, weft.Match{Tag: 9}, 8)
		peerSend, peerRecv := r.StartSend(b, 2, 2, rig.Large), r.StartRecv(b, weft.Match{Tag: 9}, 8)
		a.Abort()
		r.Fails(ownSend, net.ErrClosed)
		r.Fails(&ownRecv.Request, net.ErrClosed)
		r.Fails(peerSend, weft.ErrPeerLost)
		r.Fails(&peerRecv.Request, weft.ErrPeerLost, "receive from", b.String())
		r.Is(b.Flush(r.Ctx), weft.ErrPeerLost)
		r.Recv(b, 1, 1, 8)
		r.Is(b.Close(), weft.ErrPeerLost)
	})
}

func TestEveryCallFailsAfterClose(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		a, b := r.Join(node, r.Open(weft.Config{}))
		l := r.Listen(node)
		recv := func() error { _, err := a.Recv(r.Ctx, 1, weft.Buffer{}); return err }
		calls := []func() error{
			recv,
			func() error { _, err := a.Probe(r.Ctx, rig.AnyTag); return err },
			func() error { _, err := node.Recv(r.Ctx, rig.AnyTag, weft.Buffer{}); return err },
			func() error { _, err := node.Probe(r.Ctx, rig.AnyTag); return err },
			func() error { _, err := l.Accept(r.Ctx); return err },
		}
		var blocked []<-chan error
		for _, call := range calls {
			blocked = append(blocked, rig.Async(call))
		}
		r.Send(a, 1, 1, 8)
		r.StillPending(&r.StartRecv(a, rig.AnyTag, 0).Request)
		r.OK(node.Close())
		r.Recv(b, 1, 1, 8)
		for _, result := range blocked {
			r.Is(<-result, net.ErrClosed)
		}
		for _, call := range append(calls, a.Close, l.Close, node.Close,
			func() error { return a.Send(r.Ctx, 1, weft.Buffer{}) },
			func() error { return a.Flush(r.Ctx) },
			func() error { _, _, err := node.TryProbe(rig.AnyTag); return err },
			func() error { _, err := node.Listen("127.0.0.1:0"); return err },
			func() error { _, err := node.Dial(r.Ctx, l.Addr().String()); return err },
		) {
			r.Is(call(), net.ErrClosed)
		}
	})
}
