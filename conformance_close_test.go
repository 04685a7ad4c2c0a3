package weft_test

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/weftcomm/weft"
)

// Guarantee 5.
func TestCloseDelivers(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		r.send(b, 9, 0, 8) // never received, which must not reset a connection
		r.ok(b.Flush(r.ctx))
		const count = 500
		for id := range count {
			r.send(a, 1, id, 1000)
		}
		tx := r.startSend(a, 1, count, large)
		own := r.startRecv(a, weft.Match{Tag: 1}, 8)
		closed := async(a.Close)
		r.fails(&own.Request, net.ErrClosed)
		r.stillPending(tx)

		for id := range count {
			r.recv(b, 1, id, 1000)
		}
		r.recv(b, 1, count, large)
		r.ok(<-closed)
		r.wait(tx)
		if _, err := b.Recv(r.ctx, 1, weft.Buffer{}); err != io.EOF { //nolint:errorlint // it is promised bare
			r.Fatalf("got %v, want io.EOF", err)
		}
		r.ok(b.Close())
	})
}

func TestMessagesOutliveTheClose(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		r.send(a, 1, 1, 8)
		r.send(a, 2, 2, eager)
		r.ok(a.Close())
		_, err := b.Probe(r.ctx, weft.Match{Tag: 3})
		r.is(err, io.EOF)
		r.recv(b, 2, 2, eager)
		r.recv(b, 1, 1, 8)
		_, _, err = b.TryProbe(anyTag)
		r.is(err, io.EOF)
	})
}

// Guarantee 5.
func TestCloseIsBounded(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pairWith(weft.Config{CloseTimeout: moment})
		tx := r.startSend(a, 1, 1, large)
		r.send(a, 1, 2, 8)
		_, err := b.Probe(r.ctx, anyTag)
		r.ok(err)
		r.is(a.Close(), context.DeadlineExceeded, "CloseTimeout")
		r.fails(tx, net.ErrClosed)
		// The lost message keeps its place, and the next is not taken for it.
		r.fails(&r.startRecv(b, anyTag, large).Request, weft.ErrPeerLost)
	})
}

func TestBothSidesCloseAtOnce(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		for round := range 20 {
			a, b := r.pair()
			r.send(a, 1, 1, 8)
			r.send(b, 1, 1, 8)
			if round%2 == 0 {
				r.ok(errors.Join(a.Flush(r.ctx), b.Flush(r.ctx)))
				other := async(a.Close)
				r.ok(errors.Join(b.Close(), <-other))
				continue
			}
			// Neither waits for a receive that can no longer come.
			txA, txB := r.startSend(a, 1, 1, large), r.startSend(b, 1, 1, large)
			other := async(a.Close)
			if err := errors.Join(b.Close(), <-other); errors.Is(err, context.DeadlineExceeded) {
				r.Fatal(err)
			}
			r.fails(txA, io.EOF)
			r.fails(txB, io.EOF)
		}
	})
}

func TestFlushAndCloseSayWhetherAPeerThatClosedHadEverything(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		tx := r.startSend(a, 1, 1, large)
		r.recv(b, 1, 1, large)
		r.ok(b.Close())
		r.wait(tx)
		r.ok(a.Flush(r.ctx))
		r.fails(r.startSend(a, 1, 2, 8), io.EOF)
		r.is(a.Flush(r.ctx), io.EOF)
		r.is(a.Close(), io.EOF)

		a, b = r.pair()
		tx = r.startSend(a, 1, 1, large)
		r.ok(b.Close())
		r.fails(tx, io.EOF)
		r.is(a.Flush(r.ctx), io.EOF)
		r.is(a.Close(), io.EOF)
	})
}

// Guarantees 4 and 5.
func TestAbortFailsBothSides(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		r.send(a, 1, 1, 8)
		r.ok(a.Flush(r.ctx))
		ownSend, ownRecv := r.startSend(a, 2, 2, large), r.startRecv(a, weft.Match{Tag: 9}, 8)
		peerSend, peerRecv := r.startSend(b, 2, 2, large), r.startRecv(b, weft.Match{Tag: 9}, 8)
		a.Abort()
		r.fails(ownSend, net.ErrClosed)
		r.fails(&ownRecv.Request, net.ErrClosed)
		r.fails(peerSend, weft.ErrPeerLost)
		r.fails(&peerRecv.Request, weft.ErrPeerLost, "receive from", b.String())
		r.is(b.Flush(r.ctx), weft.ErrPeerLost)
		r.recv(b, 1, 1, 8)
		r.is(b.Close(), weft.ErrPeerLost)
	})
}

func TestEveryCallFailsAfterClose(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		node := r.open(weft.Config{})
		a, b := r.join(node, r.open(weft.Config{}))
		l := r.listen(node)
		recv := func() error { _, err := a.Recv(r.ctx, 1, weft.Buffer{}); return err }
		calls := []func() error{
			recv,
			func() error { _, err := a.Probe(r.ctx, anyTag); return err },
			func() error { _, err := node.Recv(r.ctx, anyTag, weft.Buffer{}); return err },
			func() error { _, err := node.Probe(r.ctx, anyTag); return err },
			func() error { _, err := l.Accept(r.ctx); return err },
		}
		var blocked []<-chan error
		for _, call := range calls {
			blocked = append(blocked, async(call))
		}
		r.send(a, 1, 1, 8)
		r.stillPending(&r.startRecv(a, anyTag, 0).Request)
		r.ok(node.Close())
		r.recv(b, 1, 1, 8)
		for _, result := range blocked {
			r.is(<-result, net.ErrClosed)
		}
		for _, call := range append(calls, a.Close, l.Close, node.Close,
			func() error { return a.Send(r.ctx, 1, weft.Buffer{}) },
			func() error { return a.Flush(r.ctx) },
			func() error { _, _, err := node.TryProbe(anyTag); return err },
			func() error { _, err := node.Listen("127.0.0.1:0"); return err },
			func() error { _, err := node.Dial(r.ctx, l.Addr().String()); return err },
		) {
			r.is(call(), net.ErrClosed)
		}
	})
}
