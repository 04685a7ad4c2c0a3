package proto

import "time"

// Cancel loses nothing, whenever it is called. But it can break the order of messages, repeat a
// transfer, or leave a send in doubt, and a short wait avoids those. This file says when the
// caller should wait, since proto itself has no clock.

const (
	// A receive that is worth finishing may go for minGrace without bytes. That doubles with each restart
	// of its message, so that a slow path lets it through in the end.
	minGrace     = 100 * time.Millisecond
	maxDoublings = 4
	maxGrace     = minGrace << maxDoublings
)

// Grace says how long to go on waiting for an operation before it is cancelled.
type Grace struct {
	// Limit is how long the operation may make no progress. With 0, there is no reason to wait.
	Limit time.Duration

	// Moved reports whether the operation, which is pending, has come nearer to its end since the last call.
	Moved func() bool
}

// Grace returns how long to wait before a pending op is cancelled. There are three reasons to wait:
//
//   - A send has posted every byte, and the peer's answer may be about to settle whether it was received.
//   - To give a receive's message back would reorder or truncate a message.
//   - To give it back would repeat its transfer. That holds up a deadline, but any other cancellation only
//     once the message has had to begin again, since it might otherwise never get through.
func (op *Op) Grace(deadline bool) Grace {
	c, m := op.Conn, op.message
	switch {
	case op.wantsAck && (op.state == inPlacePending || op.state == awaitingAck) || op.confirmedEarly():
		return Grace{minGrace, func() bool { return false }}
	case m == nil || c.Active.abandoned(m):
		return Grace{}
	case !m.active && !m.staysClaimed() && c.receiver.harmedByGiveBack(m):
		return op.WhileBytesCome(maxGrace)
	case op.state != receiving:
		return Grace{}
	}
	wastesWork := op.task != nil && c.rdma != nil || !m.reserved && (op.task != nil || !op.untouched())
	if deadline && wastesWork || !m.reserved && m.restarts > 0 {
		return Grace{minGrace << min(m.restarts, maxDoublings), op.movement(op.progress)}
	}
	return Grace{}
}

// WhileBytesCome returns a Grace that lasts for as long as any transfer on op's connection moves. The time
// that this side's mover takes to get ready is no silence of the peer's, so it counts as movement.
func (op *Op) WhileBytesCome(limit time.Duration) Grace {
	c := op.Conn
	moved := op.movement(c.bytesReceived)
	return Grace{limit, func() bool { return moved() || op.task != nil && c.tasks.deferring() }}
}

// movement returns a Grace.Moved that follows count. A copy that this process's GPU is making for op
// counts as movement, however long it takes, since Cancel would have to wait for it too.
func (op *Op) movement(count func() uint64) func() bool {
	last := count()
	return func() bool {
		before := last
		last = count()
		return last != before || op.gpu.offered != 0 && !op.gpu.copied
	}
}

// bytesReceived is the progress of all of a connection's transfers.
func (c *Conn) bytesReceived() uint64 {
	if c.mover == nil {
		return c.Counts.BytesReceived
	}
	return c.Counts.BytesReceived + c.mover.Arrived()
}

// progress returns a count that grows while a receive moves. Transfers take turns on a link, so one that
// has begun counts as moving as long as any does. One that has not can be suspended at no cost.
func (op *Op) progress() uint64 {
	switch {
	case op.moved > 0 || op.task != nil && op.task.received:
		return op.Conn.bytesReceived()
	case op.task != nil: // Its first round may have begun, which only the mover can see.
		return op.Conn.mover.Arrived()
	}
	return 0
}

// harmedByGiveBack reports whether giving a tagged message back would have any message received
// out of order, or by a receive that is too small for it.
func (r *receiver) harmedByGiveBack(m *message) bool {
	c := r.conn
	for _, op := range r.movingUp(m) {
		if posted, _, found := c.matcher.postedReceive(m.tag); found && posted.before(op.turn) {
			break
		}
		if m.passed || op.buf.Len() < m.size {
			return true
		}
		m = op.message
	}
	_, room, found := c.matcher.postedReceive(m.tag)
	return m.passed || found && room < m.size
}

// notePassed follows op's receipt or claim of the message with that serial. It marks the earlier messages
// that are arriving or about to, and that op would have taken first had they been waiting.
func (r *receiver) notePassed(op *Op, serial uint64) {
	if op.Kind != Recv && op.Kind != Claim {
		return
	}
	for n := r.conn.matcher.allocating.Head; n != nil; n = n.Next {
		if m := n.Item.message; m.serial < serial && op.matches(m.tag) {
			m.passed = true
		}
	}
	for n := r.arriving.Head; n != nil && n.Item.serial < serial; n = n.Next {
		if m := n.Item; !m.active && op.matches(m.tag) {
			m.passed = true
		}
	}
}

// Traffic returns a count that grows while bytes move on the connection, in either direction.
func (c *Conn) Traffic() uint64 { return c.Counts.BytesSent + c.bytesReceived() }

// Heard returns a count that grows while the peer sends messages or bytes.
func (c *Conn) Heard() uint64 { return c.Counts.Received + c.bytesReceived() }
