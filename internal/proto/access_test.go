package proto

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

func (p *publisher) flush(only *Remote) *Op {
	op := new(Op)
	p.ok(p.from.Flush(op, only))
	return op
}

func (p *publisher) gives(op *Op, want error) {
	p.Helper()
	for i := 0; op.Pending() && i < 100_000; i++ {
		p.from.Progress()
		p.to.Progress()
	}
	if !op.Done() || !errors.Is(op.Err, want) {
		p.Fatalf("done is %v with %v, want %v", op.Done(), op.Err, want)
	}
}

// Each put here leaves before the news of the close has come.
func TestFlushReportsEachDroppedWrite(t *testing.T) {
	for seed := range uint64(50) {
		p := newPublisher(t, seed)
		other := Region{Data: make([]byte, 8), Rights: wire.AllRights, Key: wire.Key{1}}
		var attach Op
		p.ok(p.far.Open(&other))
		open, err := p.from.Attach(&attach, other.Key)
		p.ok(err)
		p.wait(&attach)

		p.region.Close()
		var flushes []*Op
		for range 2 {
			a := Access{Remote: p.remote, Word: open, Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}}
			if seed%3 == 1 { // only the signal is dropped
				a.Remote, a.Offset, a.Word = open, 7, p.remote
			}
			p.ok(p.from.Access(new(Op), Put, &a, mem.Bytes([]byte{1})))
			flushes = append(flushes, p.flush(open), p.flush(nil))
		}
		again := ErrKeyRefused
		if seed%3 == 2 {
			again = net.ErrClosed
			p.remote.Close()
		}
		for i, op := range flushes {
			p.gives(op, []error{nil, ErrKeyRefused}[i%2])
		}
		p.gives(p.flush(nil), nil)
		p.gives(p.flush(p.remote), again)
		if p.region.Data[0] != 0 || other.Data[0] != 0 {
			t.Fatalf("seed %d: a put to a closed region landed, or gave its signal", seed)
		}
	}
}

func TestFlushOfARemoteReportsADroppedWriteThoughTheRemoteCloses(t *testing.T) {
	for seed := range uint64(20) {
		p := newPublisher(t, seed)
		p.region.Close()
		p.ok(p.from.Access(new(Op), Put, &Access{Remote: p.remote}, mem.Bytes([]byte{1})))
		if seed%2 == 1 { // the flush then waits for this, and not yet for its reply
			p.ok(p.from.Send(new(Op), Send, 0, mem.Buffer{}))
		}
		flush := p.flush(p.remote)
		p.remote.Close()
		for range 200 {
			p.from.Progress()
			p.to.Progress()
		}
		if send := p.from.sender.queue.First(); send != nil {
			p.from.Cancel(send, context.Canceled)
		}
		p.gives(flush, ErrKeyRefused)
	}
}

func TestFlushAndFenceFailWithTheFetchAheadOfThem(t *testing.T) {
	for _, end := range []func(*Conn){func(c *Conn) { c.Abort(context.Canceled) }, func(c *Conn) { c.Close() }} {
		p := newPublisher(t, 1)
		var fence Op
		p.ok(p.from.Access(new(Op), Get, &Access{Remote: p.remote}, mem.Bytes(make([]byte, 8))))
		p.ok(p.from.Fence(&fence))
		flush := p.flush(nil)
		end(p.from)
		p.gives(flush, net.ErrClosed)
		p.gives(&fence, net.ErrClosed)
	}
}

// The peer describes a long list, drops it, and reads two spans in its place.
func TestReadHoldsNoMoreMemoryThanItIsCharged(t *testing.T) {
	x := newVictim(t)
	two := make([]byte, 0, 2*wire.SpanSize)
	two = wire.AppendSpan(wire.AppendSpan(two, wire.Span{Len: 1}), wire.Span{Len: 1})
	x.conn.sink.Frame(wire.Header{Kind: wire.Spans, A: 1}, make([]byte, wire.MaxEager))
	x.conn.sink.Frame(wire.Header{Kind: wire.Read, A: 1}, two)
	if b := x.conn.bulk.ops.Tail.Item.access.Batch; x.conn.target.servedSpans != 2 || cap(b.spans)+cap(b.pieces) > 40 {
		t.Fatalf("a read of %d spans holds room for %d and %d", x.conn.target.servedSpans, cap(b.spans), cap(b.pieces))
	}
	x.finish(t)
}
