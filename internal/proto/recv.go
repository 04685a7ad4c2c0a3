package proto

import (
	"fmt"
	"math"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Recv begins op as a receive. An error means that it has not begun.
func (c *Conn) Recv(op *Op, tag, ignore uint64, buf mem.Buffer) error {
	m := c.oldest(tag, ignore)
	if !c.begin(op, Recv) {
		return c.beginError(op)
	}
	op.Tag, op.ignore, op.buf, op.turn = tag, ignore, buf, c.nextTurn()
	if m != nil {
		c.receiveUnexpected(op, m)
	} else {
		c.await(op, posted, &c.receives)
	}
	return nil
}

// Probe begins op, which completes when a message that matches is waiting.
func (c *Conn) Probe(op *Op, tag, ignore uint64) error {
	m := c.oldest(tag, ignore)
	if !c.begin(op, Probe) {
		return c.beginError(op)
	}
	op.Tag, op.ignore = tag, ignore
	if m != nil {
		c.answerProbe(op, m)
	} else {
		c.await(op, probing, &c.probes)
	}
	return nil
}

func (c *Conn) nextTurn() turn {
	c.receivesPosted++
	return turn{c.engine.anyPeerPosts.Load(), c.receivesPosted}
}

// oldest returns the first unexpected message that matches.
func (c *Conn) oldest(tag, ignore uint64) *message {
	if c.unexpected.order.Empty() {
		return nil
	}
	m := c.unexpected.find(tag, ignore)
	if m != nil && m.announced {
		// If its sender has withdrawn it already, the receive is better left
		// to the next message than failed.
		c.catchUp()
		m = c.unexpected.find(tag, ignore)
	}
	return m
}

// receiveUnexpected gives op a message that is in the queues.
func (c *Conn) receiveUnexpected(op *Op, m *message) {
	c.Named = true
	c.removeUnexpected(m)
	c.refund(len(m.data))
	c.match(op, m)
	if c.backlog {
		c.pumpSoon()
	}
}

// await queues op, unless no message can come.
func (c *Conn) await(op *Op, s state, q *postedQueue) {
	if c.recvErr != nil {
		c.finish(op, c.recvErr)
		return
	}
	op.state = s
	q.add(op)
}

func (c *Conn) answerProbe(probe *Op, m *message) {
	c.Named = true
	probe.describe(c, m.tag, m.size)
	c.finish(probe, nil)
}

// postedReceive describes the oldest posted receive that a message from c matches, if there is one.
func (c *Conn) postedReceive(tag uint64) (t turn, room int, found bool) {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	op := older(c.receives.find(tag), c.findAnyPeer(tag))
	if op == nil {
		return turn{}, 0, false
	}
	return op.turn, op.buf.Len(), true
}

// older returns the receive that was posted first. Either may be nil.
func older(a, b *Op) *Op {
	if a == nil || b != nil && b.turn.before(a.turn) {
		return b
	}
	return a
}

// claim takes the oldest posted receive that a message from c matches out of its queue, or returns nil.
func (c *Conn) claim(tag uint64) *Op { return c.claimBefore(tag, lastTurn) }

// claimBefore is claim for a receive that was posted before t.
func (c *Conn) claimBefore(tag uint64, t turn) *Op {
	op := c.receives.find(tag)
	if c.anyPeerMayMatch(tag) {
		c.engine.mu.Lock()
		defer c.engine.mu.Unlock()
		op = older(op, c.findAnyPeer(tag))
	}
	switch {
	case op == nil || !op.turn.before(t):
		return nil
	case op.anyPeer:
		c.claimAnyPeer(op)
	default:
		c.receives.remove(op)
	}
	return op
}

// newArrival returns a message that has just come, with a copy of its payload.
func (c *Conn) newArrival(tag uint64, size int, payload []byte, id uint64) *message {
	m := newMessage(len(payload))
	m.conn, m.tag, m.size, m.id, m.serial, m.announced = c, tag, size, id, c.engine.lastSerial.Add(1), false
	mem.Copy(m.data, payload)
	return m
}

// addUnexpected puts a message that claim has found no receive for in its place in the queues, lets the
// sender's frames find it, and answers its probes. But if a receive for any peer has been posted since, the
// message goes to that.
func (c *Conn) addUnexpected(m *message) {
	e := c.engine
	e.mu.Lock()
	if op := c.findAnyPeer(m.tag); op != nil {
		c.claimAnyPeer(op)
		e.mu.Unlock()
		c.refund(len(m.data))
		c.match(op, m)
		return
	}
	e.unexpected.insert(&m.inNode)
	for op := e.anyProbes.find(m.tag); op != nil; op = e.anyProbes.find(m.tag) {
		c.claimAnyPeer(op)
		op.describe(c, m.tag, m.size)
		e.finish(op, nil)
	}
	e.mu.Unlock()

	c.stored += len(m.data)
	c.unexpected.insert(&m.inConn)
	if m.id != 0 {
		if c.unexpectedByID == nil {
			c.unexpectedByID = map[uint64]*message{}
		}
		c.unexpectedByID[m.id] = m
	}
	for op := c.probes.find(m.tag); op != nil; op = c.probes.find(m.tag) {
		c.probes.remove(op)
		c.answerProbe(op, m)
	}
}

// removeUnexpected takes a message out of the connection's queue and the node's.
func (c *Conn) removeUnexpected(m *message) {
	c.stored -= len(m.data)
	c.unexpected.remove(&m.inConn)
	if !m.hidden {
		c.hide(m)
	}
	if m.id != 0 {
		delete(c.unexpectedByID, m.id)
	}
}

// hide takes a message out of the node's queue.
func (c *Conn) hide(m *message) {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	c.engine.unexpected.remove(&m.inNode)
}

// deliver completes a receive with an eager message.
func (c *Conn) deliver(op *Op, tag uint64, payload []byte, id uint64) {
	op.describe(c, tag, len(payload))
	c.store(op, payload)
	c.refund(len(payload))
	if id != 0 {
		c.queueControl(wire.Header{Kind: wire.CTS, A: id})
	}
	if c.matched > 0 {
		c.notePassed(op, math.MaxUint64)
	}
	c.finishRecv(op)
}

// store copies as much of a whole message as op's buffer holds.
func (c *Conn) store(op *Op, payload []byte) {
	c.inCopy = op
	if op.buf.IsFlat() && len(payload) <= op.buf.Len() {
		mem.Copy(op.buf.Flat(), payload)
	} else {
		op.cursor = mem.Cursor{}
		c.land(op, 0, payload)
	}
	c.inCopy = nil
}

func (c *Conn) finishRecv(op *Op) {
	if op.gpu.conn != nil && c.awaitCopies(op) {
		op.state = copying
		return
	}
	err := op.gpu.fault
	if err == nil && op.Len > op.buf.Len() {
		err = truncated(op)
	}
	c.finish(op, err)
}

func truncated(op *Op) error {
	return fmt.Errorf("%w: the message has %d bytes and the buffer %d", ErrTruncated, op.Len, op.buf.Len())
}
