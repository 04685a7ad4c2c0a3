package proto

import "time"

// Cancel loses nothing, whenever it is called. But it can break the order of messages, repeat a
// transfer, or leave a send in doubt, and a short wait avoids those. This file says when the
// caller should wait, since proto itself has no clock.

const (
	// A receive that is worth finishing bears minPatience without bytes. That doubles with each
	// restart of its message, so that a slow path lets it through in the end.
	minPatience  = 100 * time.Millisecond
	maxDoublings = 4
	maxPatience  = minPatience << maxDoublings
)

// Patience is how an operation is waited for.
type Patience struct {
	// Limit is for how long the operation may stand still. With 0, there is no reason to wait.
	Limit time.Duration

	// Moved reports whether the operation, which is pending, has come nearer to its end since the last call.
	Moved func() bool
}

// Patience is asked before a pending op is cancelled. A program that cancels for another reason
// than a deadline is not kept waiting to save work, unless its message has had to begin again.
func (op *Op) Patience(deadline bool) Patience {
	c, m := op.Conn, op.message
	switch {
	case op.receipt && (op.state == lending || op.state == unconfirmed):
		return Patience{minPatience, func() bool { return false }}
	case m == nil || c.abandoned(m):
		return Patience{}
	case !m.active && c.harmedByGiveBack(m):
		return op.WhileBytesCome(maxPatience)
	case op.state != receiving:
		return Patience{}
	}
	wastesWork := op.task != nil || !m.reserved && !op.untouched()
	if deadline && wastesWork || !m.reserved && m.restarts > 0 {
		return Patience{minPatience << min(m.restarts, maxDoublings), op.watch(op.progress)}
	}
	return Patience{}
}

// WhileBytesCome is the patience of a receive that lasts for as long as any of its connection's transfers move.
func (op *Op) WhileBytesCome(limit time.Duration) Patience {
	return Patience{limit, op.watch(op.Conn.bytesReceived)}
}

// watch returns a Patience.Moved that follows count. A copy that this process's GPU is making for
// op counts as movement, however long it takes, since Cancel would have to wait for it too.
func (op *Op) watch(count func() uint64) func() bool {
	last := count()
	return func() bool {
		before := last
		last = count()
		return last != before || op.gpu.referred != 0 && !op.gpu.copied
	}
}

// bytesReceived is the progress of all of a connection's transfers.
func (c *Conn) bytesReceived() uint64 { return c.Counts.BytesReceived }

// progress is that of a receive. Transfers take turns on a link, so one that has begun goes on
// as long as any does. One that has not can be parked at no cost.
func (op *Op) progress() uint64 {
	if op.moved == 0 {
		return 0
	}
	return op.Conn.bytesReceived()
}

// harmedByGiveBack reports whether giving a tagged message back would have any message received
// out of order, or by a receive that is too small for it.
func (c *Conn) harmedByGiveBack(m *message) bool {
	for _, op := range c.movingUp(m) {
		if m.passed || op.buf.Len() < m.size {
			return true
		}
		m = op.message
	}
	posted := c.oldestReceive(m.tag)
	return m.passed || posted != nil && posted.buf.Len() < m.size
}

// notePassed follows op's receipt of the message with that serial. It marks the earlier messages
// that are still arriving, and that op would have taken first had they been waiting.
func (c *Conn) notePassed(op *Op, serial uint64) {
	if op.Kind != Recv {
		return
	}
	for n := c.arriving.head; n != nil && n.item.serial < serial; n = n.next {
		if m := n.item; !m.active && op.matches(m.tag) {
			m.passed = true
		}
	}
}
