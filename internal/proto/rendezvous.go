package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the receiver's side of a rendezvous, from the match until the last byte.
// giveback.go has what happens if the receive is cancelled in between.

// rendezvous is the state of a message that was announced. The message outlives any one
// receive that matches it.
type rendezvous struct {
	// active is set for the payload of an active message or a reply. It is in
	// Conn.unfetched until its handler returns, and never in the queues of tagged messages.
	active bool

	// synchronous is set if the send must not complete until a receive has.
	synchronous bool

	// reserved is set while the message's size is taken out of Engine.Reserve. The send then
	// completes when its last byte has left. Otherwise it waits for a ReceiveAck frame.
	reserved bool

	// passed is set once a later message has gone to a receive that matches this one too.
	passed bool

	place    container.Node[message] // This is its place in Conn.arriving.
	receiver *Op                     // This receive has matched the message, if any has.
	standIn  *Op                     // This took the place of a cancelled receive in Conn.incoming.
	kept     []byte                  // This is the stand-in's buffer.
	restarts int                     // The sender has been asked to begin again this many times.

	refusal wire.Refusal // The sender is told this if no handler fetches the payload.
}

// announced returns the message that a frame has just announced.
func (c *Conn) announced(tag uint64, size int) *message {
	c.lastSeenID++
	m := c.newArrival(tag, size, nil, c.lastSeenID)
	m.announced = true
	return m
}

// match gives op a message that is in no queue, and whose credit has been refunded.
func (c *Conn) match(op *Op, m *message) {
	op.describe(c, m.tag, m.size)
	switch {
	case m.standIn != nil:
		c.pair(op, m)
		c.awaitStandIn(op, m.standIn)
	case m.announced:
		c.beginRendezvous(op, m)
	default:
		whole := m.bytes()
		c.engine.unreserve(m) // The copy may fault.
		c.store(op, whole)
		if m.id != 0 && !m.active {
			c.queueControl(wire.Header{Kind: wire.CTS, A: m.id})
		}
		c.consume(op, m)
	}
}

func (c *Conn) awaitStandIn(op, s *Op) {
	if s.state == suspended {
		if c.adopt(op, s) {
			return
		}
		c.askForRestart(s)
	}
	op.state = claiming
}

func (c *Conn) pair(op *Op, m *message) {
	op.message, m.receiver = m, op
	c.matched++
}

func (c *Conn) unpair(op *Op) {
	op.message.receiver = nil
	op.message = nil
	c.matched--
}

// beginRendezvous asks for as much of an announced message as the receive holds.
func (c *Conn) beginRendezvous(op *Op, m *message) {
	if c.recvErr != nil {
		// The message has kept its place, so that a later one is not taken for it.
		c.release(m)
		c.finish(op, c.cutShort(op))
		return
	}
	op.want = min(m.size, op.buf.Len())
	if op.want == 0 {
		c.queueControl(wire.Header{Kind: wire.CTS, A: m.id})
		c.consume(op, m)
		return
	}
	c.pair(op, m)
	c.engine.reserve(op, m)
	op.state, op.id, op.moved, op.cursor = receiving, m.id, 0, mem.Cursor{}
	c.beginIncoming(op)
	c.askForBytes(op)
}

// askForBytes asks the sender for an announced message that op has matched, through the mover if it can
// and else with a CTS.
func (c *Conn) askForBytes(op *Op) {
	if c.mover == nil || op.want < c.mover.MinSize() {
		c.queueControl(op.cts())
	} else if err := c.checkMovable(op); err != nil {
		c.fallBackToData(op, err)
	} else {
		c.taskOf(op, transport.OpRecv)
		op.join(&c.awaitingMover, receiving)
		c.postRounds()
	}
}

// cts returns the frame that asks for the rest of op's message as Data.
func (op *Op) cts() wire.Header {
	return wire.Header{Kind: wire.CTS, A: op.id, B: uint64(op.want) | op.message.ackFlag()}
}

// ackFlag returns the flag that has the sender wait for a ReceiveAck frame, or 0 if it need not.
func (m *message) ackFlag() uint64 {
	if m.reserved {
		return 0
	}
	return wire.WantAck
}

// completeIncoming follows the last byte of the message of a receive or a stand-in.
func (c *Conn) completeIncoming(op *Op) {
	m := op.message
	if op.Kind == standIn {
		m.arrivedWhole()
		c.endStandIn(m)
		c.rematch(m)
		return
	}
	if !m.reserved {
		c.queueControl(wire.Header{Kind: wire.ReceiveAck, A: m.id})
	}
	c.endIncoming(op)
	c.unpair(op)
	c.consume(op, m)
}

// consume completes a receive whose buffer has been given all of m that it holds.
func (c *Conn) consume(op *Op, m *message) {
	c.notePassed(op, m.serial)
	c.release(m)
	c.finishRecv(op)
}

// beginIncoming records that op waits for the bytes of its message.
func (c *Conn) beginIncoming(op *Op) {
	m := op.message
	var next *container.Node[message]
	for n := c.arriving.Tail; n != nil && n.Item.serial > m.serial; n = n.Prev {
		next = n
	}
	m.place.Item = m
	c.arriving.InsertBefore(&m.place, next)
	c.incoming.add(op)
	c.countTransfer(op)
}

// replaceIncoming hands a transfer from a receive to its stand-in, or back.
func (c *Conn) replaceIncoming(from, to *Op) {
	c.incoming.remove(from)
	c.endTransfer(from)
	c.incoming.add(to)
}

// endIncoming ends the transfer of a receive or a stand-in.
func (c *Conn) endIncoming(op *Op) {
	c.arriving.Remove(&op.message.place)
	c.incoming.remove(op)
	c.endTransfer(op)
}

// breakOff ends the transfer of op, which is in incoming and whose bytes will not come.
// If a receive has matched the message, it fails with the error that why gives it, and
// the message is gone. Otherwise the message stays where it is, as only announced.
func (c *Conn) breakOff(op *Op, why func(receive *Op) error) {
	m := op.message
	if op.Kind == standIn {
		c.endStandIn(m)
		c.engine.unreserve(m)
	} else {
		c.endIncoming(op)
	}
	if receive := m.receiver; receive != nil {
		c.unpair(receive)
		c.release(m)
		c.finish(receive, why(receive))
	}
}

func withdrawn(*Op) error {
	return fmt.Errorf("%w: the peer cancelled its send", ErrInterrupted)
}

// release frees a message that is in no queue, and has no receive and no stand-in.
func (c *Conn) release(m *message) {
	if m.active {
		delete(c.unfetched, m.id)
	}
	c.engine.unreserve(m)
	m.free()
}
