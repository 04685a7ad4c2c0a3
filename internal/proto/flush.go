package proto

import (
	"net"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/wire"
)

// flusher carries out a connection's flushes and fences.
//
// A flush waits until the operations ahead of it have posted their last bytes, and then sends a Flush
// frame and waits for the FlushAck. Serials are cumulative, so at most one Flush and one FlushAck ever
// wait for room.
//
// A fence is a flush of the one-sided operations alone. It needs no FlushAck where nothing later can pass
// them: with no region mapped, and no write that was given up while a GPU or an RDMA
// mover was making it.
type flusher struct {
	unfenced atomic.Bool // See Conn.Unfenced.
	parts    uint64      // This counts the frames that change the peer and that Conn.sent leaves out.
	accessed uint64      // This counts the one-sided operations that did not go through a mapping.

	flushes, fences container.List[Op] // These wait for the operations ahead of them.
	awaitingAck     container.List[Op] // These flushes and fences wait for a FlushAck.

	// These are the latest serials: that this side needs a Flush for, has posted, and has had acknowledged.
	wanted, posted, acked uint64

	// These are the latest of the peer's serials that this side has seen, and has acknowledged.
	seen, replied uint64

	confirmed uint64 // This was flusher.output at the last flush that has been acknowledged.
	withdrawn uint64 // This was flusher.output when a write by a GPU or the mover was last given up.

	// The mover starts no one-sided operation until the flush with fenceSerial has been acknowledged,
	// since that could pass the frames ahead of a fence. fencedWrites counts the writes that those frames made.
	fenceSerial, fencedWrites uint64

	// dropped is what the peer has dropped since a flush last reported that.
	dropped struct {
		err    error
		handle uint64 // It is 0 unless all that was dropped went to one region.
		last   uint64 // This was accessed at the last write that may have been dropped.
	}

	conn *Conn
}

// watermark records what lies ahead of a flush, by each count that flusher keeps.
type watermark struct{ ticket, accessed, output uint64 }

// Flush begins op, which completes when the peer has every earlier message and
// write. With a Remote, it fails for no dropped write but that region's.
func (c *Conn) Flush(op *Op, only *Remote) error {
	return c.flusher.begin(op, Flush, only, &c.flusher.flushes)
}

// Fence begins op, which completes when nothing later can pass the one-sided
// operations so far.
func (c *Conn) Fence(op *Op) error { return c.flusher.begin(op, Fence, nil, &c.flusher.fences) }

// Unfenced reports whether a fence would have something to do. It needs no lock.
func (c *Conn) Unfenced() bool { return c.flusher.unfenced.Load() }

func (f *flusher) begin(op *Op, kind Kind, only *Remote, q *container.List[Op]) error {
	c := f.conn
	if !c.begin(op, kind) {
		return c.beginError(op)
	}
	op.access.Remote, op.watermark = only, watermark{ticket: c.tickets, accessed: f.accessed}
	switch {
	case only != nil && only.closed:
		f.end(op, net.ErrClosed)
	case c.closingReceived && !c.closing:
		f.end(op, c.closeErr)
	case c.sendErr != nil:
		f.end(op, c.sendErr)
	default:
		op.join(q, waiting)
		f.passFlushes()
		f.passFences()
		if op.Pending() {
			c.pumpSoon()
		}
	}
	return nil
}

// output grows with every frame that a flush has to see arrive.
func (f *flusher) output() uint64 { return f.conn.sent() + f.parts }

// notePart counts a frame that changes the peer, and that Conn.sent leaves out.
func (f *flusher) notePart() { f.parts++ }

// idle reports whether no flush or fence waits for the operations ahead of it.
func (f *flusher) idle() bool { return f.flushes.Empty() && f.fences.Empty() }

// request has a Flush frame follow all that has been posted, and returns its serial.
func (f *flusher) request() (serial uint64) {
	f.wanted = f.posted + 1
	return f.wanted
}

// acknowledged reports whether the peer has taken every frame ahead of the Flush with that serial.
func (f *flusher) acknowledged(serial uint64) bool { return f.acked >= serial }

// awaitFence reports whether the mover must wait for the frames ahead of a fence. If so, it asks for the
// FlushAck that ends the wait.
func (f *flusher) awaitFence() bool {
	if f.acknowledged(f.fenceSerial) {
		return false
	}
	f.wanted = max(f.wanted, f.fenceSerial)
	return true
}

// withdraw notes a write that was given up while a device was making it. Only a flush can tell when it is over.
func (f *flusher) withdraw() {
	f.parts++
	f.withdrawn = f.output()
}

// ahead reports whether a queue in order of tickets has an operation ahead of op.
func ahead(q *container.List[Op], op *Op) bool {
	return !q.Empty() && q.First().ticket <= op.watermark.ticket
}

func (f *flusher) passFlushes() {
	c := f.conn
	for op := f.flushes.First(); op != nil; op = f.flushes.First() {
		if ahead(&c.unfinished, op) || c.native.hasCancelledAtomics() {
			return
		}
		f.requestAck(op, true)
	}
}

func (f *flusher) passFences() {
	c := f.conn
	for op := f.fences.First(); op != nil; op = f.fences.First() {
		if c.initiator.holdsUp(op) || c.native.holdsUp(op) {
			return
		}
		if writes := c.initiator.changes(); writes != f.fencedWrites && f.output() != f.confirmed {
			f.fencedWrites, f.fenceSerial = writes, f.posted+1
		}
		f.requestAck(op, c.initiator.hasMappings() || f.withdrawn > f.confirmed)
	}
}

func (f *flusher) requestAck(op *Op, needsReply bool) {
	op.leave()
	if !needsReply || f.output() == f.confirmed {
		f.end(op, nil)
		return
	}
	op.id, op.watermark.output = f.request(), f.output()
	op.join(&f.awaitingAck, waiting)
	f.conn.backlog = true
}

// end completes a flush or a fence that is in no queue.
func (f *flusher) end(op *Op, err error) {
	if err == nil && op.watermark.accessed == f.accessed {
		f.unfenced.Store(false)
	}
	reported := false
	switch only := op.access.Remote; {
	case err != nil || op.Kind == Fence:
	case only == nil:
		err, reported = f.dropped.err, true
	case only.dropped:
		err, reported = errDropped, f.dropped.handle == only.handle
	}
	if reported && op.watermark.accessed >= f.dropped.last {
		f.dropped.err = nil
	}
	op.access.Remote = nil
	f.conn.finish(op, err)
}

// noteDropped has the next flush, or else the close, fail with err.
func (f *flusher) noteDropped(err error, handle uint64) {
	if f.dropped.err == nil {
		f.dropped.err, f.dropped.handle = err, handle
	} else if f.dropped.handle != handle {
		f.dropped.handle = 0
	}
}

// noteDroppedWrite is noteDropped for a write to the region with that handle. r is its Remote, or nil if that
// has given the handle up.
func (f *flusher) noteDroppedWrite(handle uint64, r *Remote) {
	last := f.accessed
	if r != nil {
		last = r.accessed
	} else if closed := f.flushedRemote(handle); closed != nil {
		closed.dropped = true
	}
	f.noteDropped(errDropped, handle)
	f.dropped.last = max(f.dropped.last, last)
}

// flushedRemote returns the Remote with that handle, if a flush of it is pending. Such
// a flush goes on after the Remote has closed and given its handle up.
func (f *flusher) flushedRemote(handle uint64) *Remote {
	for _, q := range [...]*container.List[Op]{&f.awaitingAck, &f.flushes} {
		for n := q.Head; n != nil; n = n.Next {
			if r := n.Item.access.Remote; r != nil && r.handle == handle {
				return r
			}
		}
	}
	return nil
}

func (f *flusher) fail(err error) {
	for _, q := range [...]*container.List[Op]{&f.awaitingAck, &f.flushes, &f.fences} {
		for op := q.First(); op != nil; op = q.First() {
			op.leave()
			f.end(op, err)
		}
	}
}

// failBehind fails the flushes and fences that wait for op.
func (f *flusher) failBehind(op *Op, err error) {
	for _, q := range [...]*container.List[Op]{&f.flushes, &f.fences} {
		for !q.Empty() && q.Tail.Item.watermark.ticket >= op.ticket {
			last := q.Tail.Item
			last.leave()
			f.end(last, err)
		}
	}
}

func (f *flusher) fill() bool {
	c := f.conn
	if f.replied < f.seen {
		if !c.post(wire.Header{Kind: wire.FlushAck, A: f.seen}, nil) {
			return false
		}
		f.replied = f.seen
	}
	if f.posted < f.wanted {
		if !c.post(wire.Header{Kind: wire.Flush, A: f.wanted}, nil) {
			return false
		}
		f.posted = f.wanted
	}
	return true
}

func (f *flusher) onFlush(h wire.Header) bool {
	c := f.conn
	if c.discarded > 0 {
		return true // The Closing frame that is about to follow fails the flush.
	}
	f.seen = max(f.seen, h.A)
	c.backlog = true
	return true
}

func (f *flusher) onFlushAck(h wire.Header) bool {
	c := f.conn
	if h.A > f.posted {
		return c.violation("a reply to a flush that was not sent", h)
	}
	f.acked = max(f.acked, h.A)
	c.initiator.retry()
	for op := f.awaitingAck.First(); op != nil && op.id <= h.A; op = f.awaitingAck.First() {
		op.leave()
		f.confirmed = op.watermark.output
		f.end(op, nil)
	}
	return c.keepPolling()
}

func (f *flusher) noteAccess(r *Remote) {
	f.accessed++
	r.accessed = f.accessed
	if !f.unfenced.Load() {
		f.unfenced.Store(true)
	}
}
