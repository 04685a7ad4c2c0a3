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
		return e.refusal(op)
	}
	op.Tag, op.ignore, op.buf, op.anyPeer = tag, ignore, buf, c == nil
	if m := e.oldest(c, tag, ignore); m != nil {
		from := m.conn
		from.Named = true
		from.forget(m)
		if m.announced {
			from.refund(0)
			from.accept(op, m.tag, m.size, m.id)
		} else {
			from.deliver(op, m.tag, m.data, m.id)
		}
		if m.free(); from.backlog {
			from.pumpSoon()
		}
		return nil
	}
	e.await(op, posted, e.receives(c))
	return nil
}

// Probe begins op, which completes when a message that matches is waiting.
func (e *Engine) Probe(op *Op, c *Conn, tag, ignore uint64) error {
	if !e.begin(op, Probe, c) {
		return e.refusal(op)
	}
	op.Tag, op.ignore = tag, ignore
	if m := e.oldest(c, tag, ignore); m != nil {
		e.answer(op, m)
		return nil
	}
	e.await(op, probing, e.probes(c))
	return nil
}

// oldest returns the first unmatched message that matches.
func (e *Engine) oldest(c *Conn, tag, ignore uint64) *message {
	q := e.arrived(c)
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
func (e *Engine) await(op *Op, s state, q *postings) {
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

// claim removes and returns the oldest receive that a message from c matches.
func (c *Conn) claim(tag uint64) *Op {
	q := &c.receives
	op := q.find(tag)
	if anyPeer := &c.engine.anyPeer; !anyPeer.order.empty() {
		if other := anyPeer.find(tag); other != nil && (op == nil || other.id < op.id) {
			q, op, c.Named = anyPeer, other, true
		}
	}
	if op != nil {
		q.remove(op)
	}
	return op
}

// keep stores a message that no receive waits for, and answers its probes.
func (c *Conn) keep(tag uint64, size int, payload []byte, id uint64, announced bool) {
	e := c.engine
	m := newMessage(len(payload))
	m.conn, m.tag, m.size, m.id, m.announced = c, tag, size, id, announced
	mem.Copy(m.data, payload)
	c.stored += len(payload)
	c.unmatched.add(&m.inConn)
	e.unmatched.add(&m.inNode)
	if id != 0 {
		if c.waiting == nil {
			c.waiting = map[uint64]*message{}
		}
		c.waiting[id] = m
	}
	for _, q := range [...]*postings{&c.probes, &e.anyProbes} {
		for op := q.find(tag); op != nil; op = q.find(tag) {
			q.remove(op)
			e.answer(op, m)
		}
	}
}

// forget takes a message out of the queues.
func (c *Conn) forget(m *message) {
	c.stored -= len(m.data)
	c.unmatched.remove(&m.inConn)
	if !m.hidden {
		c.engine.unmatched.remove(&m.inNode)
	}
	if m.id != 0 {
		delete(c.waiting, m.id)
	}
}

// deliver completes a receive with an eager message.
func (c *Conn) deliver(op *Op, tag uint64, payload []byte, id uint64) {
	op.describe(c, tag, len(payload))
	c.store(op, payload)
	c.refund(len(payload))
	if id != 0 {
		c.reply(wire.Header{Kind: wire.Accept, A: id})
	}
	c.finishRecv(op)
}

// store copies as much of a whole message as op's buffer holds.
func (c *Conn) store(op *Op, payload []byte) {
	if op.buf.IsFlat() && len(payload) <= op.buf.Len() {
		mem.Copy(op.buf.Flat(), payload)
	} else {
		op.cursor = mem.Cursor{}
		c.land(op, 0, payload)
	}
}

// accept asks for as much of an announced message as the receive holds.
func (c *Conn) accept(op *Op, tag uint64, size int, id uint64) {
	op.describe(c, tag, size)
	if c.recvErr != nil {
		// The message keeps its place, so that a later one is not taken for it.
		c.engine.finish(op, c.cutShort(op))
		return
	}
	if op.want = min(size, op.buf.Len()); op.want == 0 {
		c.reply(wire.Header{Kind: wire.Accept, A: id})
		c.finishRecv(op)
		return
	}
	op.state, op.id, op.moved, op.cursor = receiving, id, 0, mem.Cursor{}
	c.incoming.add(op)
	c.engine.countTransfer(op)
	c.askForBytes(op)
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

// endIncoming takes a receive out of incoming.
func (c *Conn) endIncoming(op *Op) {
	c.incoming.remove(op)
	c.engine.endTransfer(op)
}

// decline gives up a receive that has matched. Its message is lost, and the
// sender is told in case it has not finished.
func (c *Conn) decline(op *Op, cause error) {
	c.endIncoming(op)
	c.reply(wire.Header{Kind: wire.Decline, A: op.id})
	c.engine.finish(op, fmt.Errorf("%w after %d of %d bytes: %w", ErrInterrupted, op.moved, op.Len, cause))
	c.pumpSoon()
}
