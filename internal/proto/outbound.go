package proto

import "github.com/weftcomm/weft/internal/wire"

// This file is the life of an operation that goes out, whatever its kind: a
// send, a one-sided access, an active message or a write to the stream. One
// that cannot be done at once takes a ticket, which is what a flush waits on.

// enqueue leaves op to fill.
func (c *Conn) enqueue(op *Op, q *list[Op]) {
	if c.sendErr != nil {
		if !op.Kind.asks() && !c.closing {
			c.closeErr = c.sendErr
		}
		c.retire(op, c.sendErr)
		return
	}
	c.admit(op)
	op.join(q, queued)
	if op.place.prev == nil {
		c.pumpSoon()
	}
}

func (c *Conn) admit(op *Op) {
	if op.ticket == 0 {
		c.tickets++
		op.ticket, op.bucket.item = c.tickets, op
		c.unfinished.push(&op.bucket)
	}
}

// discharge undoes admit: the peer gets all of op before any later frame.
func (c *Conn) discharge(op *Op) {
	c.unfinished.remove(&op.bucket)
	op.ticket = 0
	if !c.flushes.empty() {
		c.passFlushes()
	}
}

// posted notes that op has nothing more to post.
func (c *Conn) posted(op *Op) {
	if op.loans == 0 {
		c.sentAll(op)
		return
	}
	op.leave()
	op.state = lending
}

// sentAll completes an op whose last bytes have left, unless it is to wait for a receipt.
func (c *Conn) sentAll(op *Op) {
	if !op.receipt {
		c.retire(op, nil)
		return
	}
	op.leave()
	if op.task != nil {
		c.leaveCard(op)
	}
	op.state = unconfirmed
}

// retire completes an outgoing op that has no loans, wherever it is.
func (c *Conn) retire(op *Op, err error) {
	if err != nil && op.mayHaveTakenEffect(err) {
		err = InDoubt(err)
	}
	if op.queue == &c.throttled {
		c.backlog = true // the credit may cover the next
	}
	op.leave()
	if op.task != nil {
		c.leaveCard(op)
	}
	switch op.Kind {
	case serve:
		c.endServe(op)
		return
	case Send, SendSync, Active, Reply:
		if c.outgoing.get(op.id) == op {
			c.outgoing.remove(op)
			if !op.rendezvous {
				c.synchronous--
			}
		}
		op.header, op.receipt, op.restarting = nil, false, false
	case StreamWrite:
		op.Len = op.moved
	default:
		c.endAccess(op)
	}
	if op.ticket != 0 {
		c.discharge(op)
	}
	c.engine.endTransfer(op)
	c.backlog = c.backlog || c.closing && !c.ended
	c.engine.finish(op, err)
}

// stop fails an outgoing op, and reports whether it did: one that only waited
// for the link to let go of its buffer succeeds.
func (c *Conn) stop(op *Op, err error) bool {
	if op.loans > 0 {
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
	var notice wire.Kind
	if op.gpu.referred != 0 && op.Kind == Put {
		c.withdraw()
	}
	switch {
	case op.state == queued && (op.Kind == Active || op.Kind == Reply):
		c.markBusy(op.lane) // the credit may cover the next
	case op.state == queued || op.state == carried || op.Kind == StreamWrite || op.Kind == Attach:
	case op.state == asking:
		notice = wire.Decline
		c.asked++ // until the peer has answered this
	case op.Kind != Put || op.moved < op.want:
		notice = wire.Withdraw
	}
	if id := op.id; c.stop(op, cause) && notice != 0 {
		c.reply(wire.Header{Kind: notice, A: id})
	}
}
