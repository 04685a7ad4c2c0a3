package proto

import (
	"net"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/wire"
)

// A flush waits until the operations ahead of it have posted their last bytes,
// and then asks the peer for a reply. Serials are cumulative, so at most one
// question and one reply ever wait for room.
//
// A fence is a flush of the one-sided operations alone. It needs no reply where
// nothing later can pass them: on an ordered link, with no region mapped, and no
// write that was given up while a GPU or a Card was making it.
type flushing struct {
	// Unfenced is set while a fence would have something to do. It needs no lock.
	Unfenced atomic.Bool

	unfinished list[Op] // by ticket
	tickets    uint64
	parts      uint64 // counts the frames that change the peer and are not in sent
	accessed   uint64 // counts the one-sided operations that went in frames

	flushes, fences list[Op] // that wait for operations
	questions       list[Op] // that wait for the reply

	flushAsked, flushPosted  uint64
	flushAnswered            uint64
	flushHeard, flushReplied uint64
	confirmed                uint64 // output, at the last question that was answered
	withdrawn                uint64 // output, when such a write was last given up

	// dropped is what the peer has dropped since a flush last reported that.
	dropped struct {
		err    error
		handle uint64 // 0 unless it all went to one region
		last   uint64 // accessed, at the last write that may be among it
	}
}

// horizon is what lies ahead of a flush, by each count that flushing keeps.
type horizon struct{ ticket, accessed, output uint64 }

// Flush begins op, which completes when the peer has every earlier message and
// write. With a Remote, it fails for no dropped write but that region's.
func (c *Conn) Flush(op *Op, only *Remote) error {
	return c.beginFlush(op, Flush, only, &c.flushes)
}

// Fence begins op, which completes when nothing later can pass the one-sided
// operations so far.
func (c *Conn) Fence(op *Op) error { return c.beginFlush(op, Fence, nil, &c.fences) }

func (c *Conn) beginFlush(op *Op, kind Kind, only *Remote, q *list[Op]) error {
	if !c.engine.begin(op, kind, c) {
		return c.engine.refusal(op)
	}
	op.access.Remote, op.behind = only, horizon{ticket: c.tickets, accessed: c.accessed}
	switch {
	case only != nil && only.closed:
		c.endFlush(op, net.ErrClosed)
	case c.closingHeard && !c.closing:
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

// withdraw notes a write whose end only a flush can tell.
func (c *Conn) withdraw() {
	c.parts++
	c.withdrawn = c.output()
}

// ahead reports whether a queue in order of tickets has an operation ahead of op.
func ahead(q *list[Op], op *Op) bool { return !q.empty() && q.first().ticket <= op.behind.ticket }

func (c *Conn) passFlushes() {
	for op := c.flushes.first(); op != nil && !ahead(&c.unfinished, op) && c.orphans == 0; op = c.flushes.first() {
		c.askFlush(op, true)
	}
}

func (c *Conn) passFences() {
	for op := c.fences.first(); op != nil && !ahead(&c.accesses, op) && !ahead(&c.reads, op); op = c.fences.first() {
		if ahead(&c.natives, op) || c.orphans > 0 {
			return
		}
		if writes := c.writesSent + c.writeParts; writes != c.fencedWrites && c.output() != c.confirmed {
			c.fencedWrites, c.fenceSerial = writes, c.flushPosted+1
		}
		c.askFlush(op, c.Caps.MaxReorder > 0 || c.mappings > 0 || c.withdrawn > c.confirmed)
	}
}

func (c *Conn) askFlush(op *Op, needsReply bool) {
	op.leave()
	if !needsReply || c.output() == c.confirmed {
		c.endFlush(op, nil)
		return
	}
	c.flushAsked = c.flushPosted + 1
	op.id, op.behind.output = c.flushAsked, c.output()
	op.join(&c.questions, waiting)
	c.backlog = true
}

// endFlush completes a flush or a fence that is in no queue.
func (c *Conn) endFlush(op *Op, err error) {
	if err == nil && op.behind.accessed == c.accessed {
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
	if reported && op.behind.accessed >= c.dropped.last {
		c.dropped.err = nil
	}
	op.access.Remote = nil
	c.engine.finish(op, err)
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
	for _, q := range [...]*list[Op]{&c.questions, &c.flushes} {
		for n := q.head; n != nil; n = n.next {
			if r := n.item.access.Remote; r != nil && r.handle == handle {
				return r
			}
		}
	}
	return nil
}

func (c *Conn) failFlushes(err error) {
	for _, q := range [...]*list[Op]{&c.questions, &c.flushes, &c.fences} {
		for op := q.first(); op != nil; op = q.first() {
			op.leave()
			c.endFlush(op, err)
		}
	}
}

// failFlushesBehind fails the flushes and fences that wait for op.
func (c *Conn) failFlushesBehind(op *Op, err error) {
	for _, q := range [...]*list[Op]{&c.flushes, &c.fences} {
		for !q.empty() && q.tail.item.behind.ticket >= op.ticket {
			last := q.tail.item
			last.leave()
			c.endFlush(last, err)
		}
	}
}

func (c *Conn) fillFlushes() bool {
	if c.flushReplied < c.flushHeard {
		if !c.post(wire.Header{Kind: wire.FlushAck, A: c.flushHeard}, nil) {
			return false
		}
		c.flushReplied = c.flushHeard
	}
	if c.flushPosted < c.flushAsked {
		if !c.post(wire.Header{Kind: wire.Flush, A: c.flushAsked}, nil) {
			return false
		}
		c.flushPosted = c.flushAsked
	}
	return true
}

func (c *Conn) onFlush(h wire.Header) bool {
	if c.discarded > 0 {
		return true // The Closing frame that is about to follow fails the flush.
	}
	c.flushHeard = max(c.flushHeard, h.A)
	c.backlog = true
	return true
}

func (c *Conn) onFlushed(h wire.Header) bool {
	if h.A > c.flushPosted {
		return c.violation("a reply to a flush that was not sent", h)
	}
	c.flushAnswered = max(c.flushAnswered, h.A)
	c.backlog = c.backlog || !c.accesses.empty()
	for op := c.questions.first(); op != nil && op.id <= h.A; op = c.questions.first() {
		op.leave()
		c.confirmed = op.behind.output
		c.endFlush(op, nil)
	}
	return c.engine.goOn()
}
