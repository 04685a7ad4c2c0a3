package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Recv begins op as a receive from c, or from any peer if c is nil. An error
// means that it has not begun.
func (e *Engine) Recv(op *Op, c *Conn, tag, ignore uint64, buf mem.Buffer) error {
	if !e.begin(op, Recv, c) {
		return e.beginError(op)
	}
	op.Tag, op.ignore, op.buf, op.anyPeer = tag, ignore, buf, c == nil
	if m := e.oldest(c, tag, ignore); m != nil {
		from := m.conn
		from.Named = true
		e.posts++
		op.turn = e.posts
		from.removeUnexpected(m)
		from.refund(len(m.data))
		e.Serving = from
		from.match(op, m)
		if from.backlog {
			from.pumpSoon()
		}
		e.Serving = nil
		return nil
	}
	e.await(op, posted, e.receives(c))
	return nil
}

// Probe begins op, which completes when a message that matches is waiting.
func (e *Engine) Probe(op *Op, c *Conn, tag, ignore uint64) error {
	if !e.begin(op, Probe, c) {
		return e.beginError(op)
	}
	op.Tag, op.ignore = tag, ignore
	if m := e.oldest(c, tag, ignore); m != nil {
		e.answer(op, m)
		return nil
	}
	e.await(op, probing, e.probes(c))
	return nil
}

// oldest returns the first unexpected message that matches.
func (e *Engine) oldest(c *Conn, tag, ignore uint64) *message {
	q := e.unexpectedFor(c)
	if q.order.empty() {
		return nil
	}
	m := q.find(tag, ignore)
	if m != nil && m.announced {
		// If its sender has withdrawn it already, the receive is better left
		// to the next message than failed.
		m.conn.catchUp()
		m = q.find(tag, ignore)
	}
	return m
}

// await queues op, unless no message can come.
func (e *Engine) await(op *Op, s state, q *postedQueue) {
	err := e.closed
	if op.Conn != nil {
		err = op.Conn.recvErr
	}
	if err != nil {
		e.finish(op, err)
		return
	}
	e.posts++
	op.state, op.id = s, e.posts
	q.add(op)
}

func (e *Engine) answer(probe *Op, m *message) {
	m.conn.Named = true
	probe.describe(m.conn, m.tag, m.size)
	e.finish(probe, nil)
}

// oldestReceive returns the oldest posted receive that a message from c matches, or nil.
func (c *Conn) oldestReceive(tag uint64) *Op {
	op := c.receives.find(tag)
	if anyPeer := &c.engine.anyPeer; !anyPeer.order.empty() {
		if other := anyPeer.find(tag); other != nil && (op == nil || other.id < op.id) {
			return other
		}
	}
	return op
}

// claim is oldestReceive, and takes the receive out of its queue.
func (c *Conn) claim(tag uint64) *Op {
	op := c.oldestReceive(tag)
	if op != nil {
		c.engine.receives(op.Conn).remove(op)
		c.Named, op.turn = c.Named || op.anyPeer, op.id
	}
	return op
}

// newArrival returns a message that has just come, with a copy of its payload.
func (c *Conn) newArrival(tag uint64, size int, payload []byte, id uint64) *message {
	c.engine.lastSerial++
	m := newMessage(len(payload))
	m.conn, m.tag, m.size, m.id, m.serial, m.announced = c, tag, size, id, c.engine.lastSerial, false
	mem.Copy(m.data, payload)
	return m
}

// addUnexpected stores a message that has just come, and that no receive waits for.
func (c *Conn) addUnexpected(m *message) {
	c.stored += len(m.data)
	c.unexpected.add(&m.inConn)
	c.engine.unexpected.add(&m.inNode)
	c.publish(m)
}

// publish follows a message's entry into the queues. It lets the sender's frames find the
// message, and answers its probes.
func (c *Conn) publish(m *message) {
	e, tag := c.engine, m.tag
	if m.id != 0 {
		if c.unexpectedByID == nil {
			c.unexpectedByID = map[uint64]*message{}
		}
		c.unexpectedByID[m.id] = m
	}
	for _, q := range [...]*postedQueue{&c.probes, &e.anyProbes} {
		for op := q.find(tag); op != nil; op = q.find(tag) {
			q.remove(op)
			e.answer(op, m)
		}
	}
}

// removeUnexpected takes a message out of the connection's queue and the node's.
func (c *Conn) removeUnexpected(m *message) {
	c.stored -= len(m.data)
	c.unexpected.remove(&m.inConn)
	if !m.hidden {
		c.engine.unexpected.remove(&m.inNode)
	}
	if m.id != 0 {
		delete(c.unexpectedByID, m.id)
	}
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
		c.notePassed(op, c.engine.lastSerial+1)
	}
	c.finishRecv(op)
}

// store copies as much of a whole message as op's buffer holds.
func (c *Conn) store(op *Op, payload []byte) {
	c.engine.inCopy = op
	if op.buf.IsFlat() && len(payload) <= op.buf.Len() {
		mem.Copy(op.buf.Flat(), payload)
	} else {
		op.cursor = mem.Cursor{}
		c.land(op, 0, payload)
	}
	c.engine.inCopy = nil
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
	c.engine.finish(op, err)
}

func truncated(op *Op) error {
	return fmt.Errorf("%w: the message has %d bytes and the buffer %d", ErrTruncated, op.Len, op.buf.Len())
}
