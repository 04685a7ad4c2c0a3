package proto

import (
	"net"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/wire"
)

// flushing is the state of a connection's flushes and fences.
//
// A flush waits until the operations ahead of it have posted their last bytes, and then sends a Flush
// frame and waits for the FlushAck. Serials are cumulative, so at most one Flush and one FlushAck ever
// wait for room.
//
// A fence is a flush of the one-sided operations alone. It needs no FlushAck where nothing later can pass
// them: with no region mapped, and no write that was given up while a GPU or an RDMA
// mover was making it.
type flushing struct {
	// Unfenced is set while a fence would have something to do. It needs no lock.
	Unfenced atomic.Bool

	unfinished container.List[Op] // These outgoing operations have more to post, and are in ticket order.
	tickets    uint64
	parts      uint64 // This counts the frames that change the peer and that Conn.sent leaves out.
	accessed   uint64 // This counts the one-sided operations that did not go through a mapping.

	flushes, fences  container.List[Op] // These wait for the operations ahead of them.
	awaitingFlushAck container.List[Op] // These flushes and fences wait for a FlushAck.

	// These are the latest serials: that this side needs a Flush for, has posted, and has had acknowledged.
	flushWanted, flushPosted, flushAcked uint64

	// These are the latest of the peer's serials that this side has seen, and has acknowledged.
	flushSeen, flushReplied uint64

	confirmed uint64 // This was Conn.output at the last flush that has been acknowledged.
	withdrawn uint64 // This was Conn.output when a write by a GPU or the mover was last given up.

	// dropped is what the peer has dropped since a flush last reported that.
	dropped struct {
		err    error
		handle uint64 // It is 0 unless all that was dropped went to one region.
		last   uint64 // This was accessed at the last write that may have been dropped.
	}
}

// watermark records what lies ahead of a flush, by each count that flushing keeps.
type watermark struct{ ticket, accessed, output uint64 }

// Flush begins op, which completes when the peer has every earlier message and
// write. With a Remote, it fails for no dropped write but that region's.
func (c *Conn) Flush(op *Op, only *Remote) error {
	return c.beginFlush(op, Flush, only, &c.flushes)
}

// Fence begins op, which completes when nothing later can pass the one-sided
// operations so far.
func (c *Conn) Fence(op *Op) error { return c.beginFlush(op, Fence, nil, &c.fences) }

func (c *Conn) beginFlush(op *Op, kind Kind, only *Remote, q *container.List[Op]) error {
	if !c.begin(op, kind) {
		return c.beginError(op)
	}
	op.access.Remote, op.watermark = only, watermark{ticket: c.tickets, accessed: c.accessed}
	switch {
	case only != nil && only.closed:
		c.endFlush(op, net.ErrClosed)
	case c.closingReceived && !c.closing:
		c.endFlush(op, c.closeErr)
	case c.sendErr != nil:
		c.endFlush(op, c.sendErr)
	default:
		op.join(q, waiting)
		c.passFlushes()
		c.passFences()
		if op.Pending() {
			c.pumpSoon()
		}
	}
	return nil
}

// output grows with every frame that a flush has to see arrive.
func (c *Conn) output() uint64 { return c.sent() + c.parts }

// withdraw notes a write that was given up while a device was making it. Only a flush can tell when it is over.
func (c *Conn) withdraw() {
	c.parts++
	c.withdrawn = c.output()
}

// ahead reports whether a queue in order of tickets has an operation ahead of op.
func ahead(q *container.List[Op], op *Op) bool {
	return !q.Empty() && q.First().ticket <= op.watermark.ticket
}

func (c *Conn) passFlushes() {
	for op := c.flushes.First(); op != nil; op = c.flushes.First() {
		if ahead(&c.unfinished, op) || c.cancelledAtomics != 0 {
			return
		}
		c.requestFlushAck(op, true)
	}
}

func (c *Conn) passFences() {
	for op := c.fences.First(); op != nil && !ahead(&c.accesses, op) && !ahead(&c.reads, op); op = c.fences.First() {
		if ahead(&c.nativeOps, op) || c.cancelledAtomics > 0 {
			return
		}
		if writes := c.writesSent + c.writeParts; writes != c.fencedWrites && c.output() != c.confirmed {
			c.fencedWrites, c.fenceSerial = writes, c.flushPosted+1
		}
		c.requestFlushAck(op, c.mappings > 0 || c.withdrawn > c.confirmed)
	}
}

func (c *Conn) requestFlushAck(op *Op, needsReply bool) {
	op.leave()
	if !needsReply || c.output() == c.confirmed {
		c.endFlush(op, nil)
		return
	}
	c.flushWanted = c.flushPosted + 1
	op.id, op.watermark.output = c.flushWanted, c.output()
	op.join(&c.awaitingFlushAck, waiting)
	c.backlog = true
}

// endFlush completes a flush or a fence that is in no queue.
func (c *Conn) endFlush(op *Op, err error) {
	if err == nil && op.watermark.accessed == c.accessed {
		c.Unfenced.Store(false)
	}
	reported := false
	switch only := op.access.Remote; {
	case err != nil || op.Kind == Fence:
	case only == nil:
		err, reported = c.dropped.err, true
	case only.dropped:
		err, reported = errDropped, c.dropped.handle == only.handle
	}
	if reported && op.watermark.accessed >= c.dropped.last {
		c.dropped.err = nil
	}
	op.access.Remote = nil
	c.finish(op, err)
}

// noteDropped has the next flush, or else the close, fail with err.
func (c *Conn) noteDropped(err error, handle uint64) {
	if c.dropped.err == nil {
		c.dropped.err, c.dropped.handle = err, handle
	} else if c.dropped.handle != handle {
		c.dropped.handle = 0
	}
}

// flushedRemote returns the Remote with that handle, if a flush of it is pending. Such
// a flush goes on after the Remote has closed and given its handle up.
func (c *Conn) flushedRemote(handle uint64) *Remote {
	for _, q := range [...]*container.List[Op]{&c.awaitingFlushAck, &c.flushes} {
		for n := q.Head; n != nil; n = n.Next {
			if r := n.Item.access.Remote; r != nil && r.handle == handle {
				return r
			}
		}
	}
	return nil
}

func (c *Conn) failFlushes(err error) {
	for _, q := range [...]*container.List[Op]{&c.awaitingFlushAck, &c.flushes, &c.fences} {
		for op := q.First(); op != nil; op = q.First() {
			op.leave()
			c.endFlush(op, err)
		}
	}
}

// failFlushesBehind fails the flushes and fences that wait for op.
func (c *Conn) failFlushesBehind(op *Op, err error) {
	for _, q := range [...]*container.List[Op]{&c.flushes, &c.fences} {
		for !q.Empty() && q.Tail.Item.watermark.ticket >= op.ticket {
			last := q.Tail.Item
			last.leave()
			c.endFlush(last, err)
		}
	}
}

func (c *Conn) fillFlushes() bool {
	if c.flushReplied < c.flushSeen {
		if !c.post(wire.Header{Kind: wire.FlushAck, A: c.flushSeen}, nil) {
			return false
		}
		c.flushReplied = c.flushSeen
	}
	if c.flushPosted < c.flushWanted {
		if !c.post(wire.Header{Kind: wire.Flush, A: c.flushWanted}, nil) {
			return false
		}
		c.flushPosted = c.flushWanted
	}
	return true
}

func (c *Conn) onFlush(h wire.Header) bool {
	if c.discarded > 0 {
		return true // The Closing frame that is about to follow fails the flush.
	}
	c.flushSeen = max(c.flushSeen, h.A)
	c.backlog = true
	return true
}

func (c *Conn) onFlushAck(h wire.Header) bool {
	if h.A > c.flushPosted {
		return c.violation("a reply to a flush that was not sent", h)
	}
	c.flushAcked = max(c.flushAcked, h.A)
	c.backlog = c.backlog || !c.accesses.Empty()
	for op := c.awaitingFlushAck.First(); op != nil && op.id <= h.A; op = c.awaitingFlushAck.First() {
		op.leave()
		c.confirmed = op.watermark.output
		c.endFlush(op, nil)
	}
	return c.keepPolling()
}
