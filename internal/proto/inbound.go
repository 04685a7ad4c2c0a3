package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/wire"
)

// inbound is a Conn as its link's Sink. It takes frames in order, and trusts
// nothing in them.
type inbound Conn

// goOn reports whether a poll should take another frame.
func (e *Engine) goOn() bool { return e.Want == nil || e.Want.state != done }

func (in *inbound) Frame(h wire.Header, payload []byte) bool {
	c := (*Conn)(in)
	if c.finHeard || c.fault != nil {
		return c.violation("a frame after its last", h)
	}
	switch h.Kind {
	case wire.Eager:
		return c.onEager(h, payload, 0)
	case wire.EagerSync:
		c.lastSeenID++
		return c.onEager(h, payload, c.lastSeenID)
	case wire.Announce:
		return c.onAnnounce(h)
	case wire.Supply:
		return c.onSupply(h, payload)
	case wire.Accept:
		return c.onAccept(h)
	case wire.Data:
		return c.onData(h, payload)
	case wire.Withdraw:
		return c.onWithdraw(h)
	case wire.Decline:
		return c.onDecline(h)
	case wire.Credit:
		return c.onCredit(h)
	case wire.Flush:
		return c.onFlush(h)
	case wire.Flushed:
		return c.onFlushed(h)
	case wire.Closing:
		return c.onClosing(h)
	case wire.Fin:
		return c.onFin(h)
	}
	return c.violation("an unknown kind of frame", h)
}

func (c *Conn) onEager(h wire.Header, payload []byte, id uint64) bool {
	if len(payload) > wire.MaxEager || !c.charge(len(payload)) {
		return c.violation("a message beyond its credit", h)
	}
	if c.closing {
		return true
	}
	if op := c.claim(h.A); op != nil {
		c.deliver(op, h.A, payload, id)
	} else {
		c.keep(h.A, len(payload), payload, id, false)
	}
	return c.engine.goOn()
}

func (c *Conn) onAnnounce(h wire.Header) bool {
	if h.B > wire.MaxMessage {
		return c.violation("a message over the size limit", h)
	}
	if !c.charge(0) {
		return c.violation("a message beyond its credit", h)
	}
	c.lastSeenID++
	if c.closing {
		return true
	}
	if op := c.claim(h.A); op != nil {
		c.accept(op, h.A, int(h.B), c.lastSeenID)
	} else {
		c.keep(h.A, int(h.B), nil, c.lastSeenID, true)
	}
	return c.engine.goOn()
}

func (c *Conn) onData(h wire.Header, payload []byte) bool {
	op := c.destination(h.A, h.B, len(payload))
	if op == nil {
		return c.fault == nil
	}
	op.buf.Write(&op.cursor, int(h.B), payload)
	return c.advance(op, len(payload))
}

func (in *inbound) Room(id, offset uint64) []byte {
	op := (*Conn)(in).destination(id, offset, 1)
	if op == nil {
		return nil
	}
	room := op.buf.At(&op.cursor, int(offset))
	return room[:min(len(room), op.want-int(offset), op.want-op.moved)]
}

func (in *inbound) Filled(id uint64, n int) bool {
	c := (*Conn)(in)
	return c.advance(c.incoming.get(id), n)
}

// destination returns the receive that takes n bytes of message id at offset.
// It is nil for bytes that crossed a Decline, or that break the protocol.
func (c *Conn) destination(id, offset uint64, n int) *Op {
	op := c.incoming.get(id)
	switch {
	case op == nil && id <= c.lastSeenID && c.waiting[id] == nil:
	case op == nil || n > op.want-op.moved || offset > uint64(op.want-n):
		c.violation("bytes that were not asked for", wire.Header{Kind: wire.Data, A: id, B: offset})
	default:
		return op
	}
	return nil
}

func (c *Conn) advance(op *Op, n int) bool {
	if op.moved += n; op.moved == op.want {
		c.endIncoming(op)
		c.finishRecv(op)
	}
	return c.engine.goOn()
}

func (c *Conn) onWithdraw(h wire.Header) bool {
	if h.A > c.lastSeenID {
		return c.violation("a withdrawal of nothing that was offered", h)
	}
	if m := c.waiting[h.A]; m != nil {
		c.forget(m)
		c.refund(len(m.data))
		m.free()
	} else if op := c.incoming.get(h.A); op != nil {
		c.endIncoming(op)
		c.engine.finish(op, fmt.Errorf("%w after %d of %d bytes: the peer cancelled its send", ErrInterrupted, op.moved, op.Len))
	}
	return c.engine.goOn()
}
