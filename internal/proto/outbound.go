package proto

import (
	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the life of an operation that goes out, whatever its kind: a
// send, a one-sided access, an active message or a write to the stream. One
// that cannot be done at once takes a ticket, which is what a flush waits on.

// enqueue puts op in q, from which fill posts it. It fails op if the connection takes no more sends.
func (c *Conn) enqueue(op *Op, q *container.List[Op]) {
	if c.sendErr != nil {
		if !op.Kind.needsReply() && !c.closing {
			c.closeErr = c.sendErr
		}
		c.retire(op, c.sendErr)
		return
	}
	c.admit(op)
	op.join(q, queued)
	if op.place.Prev == nil {
		c.pumpSoon()
	}
}

// admit gives op a ticket, so that later flushes wait for it.
func (c *Conn) admit(op *Op) {
	if op.ticket == 0 {
		c.tickets++
		op.ticket, op.bucket.Item = c.tickets, op
		c.unfinished.Push(&op.bucket)
	}
}

// discharge undoes admit: the peer gets all of op before any later frame.
func (c *Conn) discharge(op *Op) {
	c.unfinished.Remove(&op.bucket)
	op.ticket = 0
	if !c.flusher.flushes.Empty() {
		c.flusher.passFlushes()
	}
}

// posted notes that op has nothing more to post.
func (c *Conn) posted(op *Op) {
	if op.inPlaceFrames == 0 {
		c.sentAll(op)
		return
	}
	op.leave()
	op.state = inPlacePending
}

// sentAll completes an op whose last bytes have left, unless it is to wait for ReceiveAck.
func (c *Conn) sentAll(op *Op) {
	if !op.wantsAck {
		c.retire(op, nil)
		return
	}
	op.leave()
	if op.task != nil {
		c.tasks.leave(op)
	}
	op.state = awaitingAck
}

// retire completes an outgoing op, wherever it is. The link must no longer be reading its buffer.
func (c *Conn) retire(op *Op, err error) {
	if err != nil && op.mayHaveTakenEffect(err) {
		err = InDoubt(err)
	}
	if op.queue == &c.sender.throttled {
		c.backlog = true // The credit may cover the next send.
	}
	op.leave()
	if op.task != nil {
		c.tasks.leave(op)
	}
	switch op.Kind {
	case serve:
		c.target.endServe(op)
		return
	case Send, SendSync, Active, Reply:
		if c.sender.has(op) {
			c.sender.remove(op)
		}
		op.header, op.wantsAck, op.restartAckQueued = nil, false, false
	case StreamWrite:
		op.Len = op.moved
	default:
		c.initiator.end(op)
	}
	if op.ticket != 0 {
		c.discharge(op)
	}
	c.endTransfer(op)
	c.backlog = c.backlog || c.closing && !c.ended
	c.finish(op, err)
}

// stop fails an outgoing op, and reports whether it did: one that only waited
// for the link to let go of its buffer succeeds.
func (c *Conn) stop(op *Op, err error) bool {
	if op.inPlaceFrames > 0 {
		c.reclaim()
		if op.Done() {
			return false
		}
	}
	c.retire(op, err)
	return true
}

// giveUp stops op, and tells the peer if it has heard of op.
func (c *Conn) giveUp(op *Op, cause error) {
	var frame wire.Kind
	if op.Kind == Put && (op.gpu.offered != 0 || op.inRounds) {
		c.flusher.withdraw()
	}
	switch {
	case op.state == queued && (op.Kind == Active || op.Kind == Reply):
		c.Active.markBusy(op.channel) // The credit may cover the next message.
	case op.state == queued || op.state == offloaded || op.Kind == StreamWrite || op.Kind == Attach:
	case op.state == awaitingReply:
		frame = wire.Decline
		c.initiator.readDeclined()
	case op.Kind != Put || op.moved < op.want:
		frame = wire.Withdraw
	}
	id := op.id
	if c.stop(op, cause) && frame != 0 {
		c.queueControl(wire.Header{Kind: frame, A: id})
	}
}
