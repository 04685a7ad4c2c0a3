package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Send begins op as a Send or SendSync. An error means that it has not begun.
func (c *Conn) Send(op *Op, kind Kind, tag uint64, buf mem.Buffer) error {
	e := c.engine
	if uint64(buf.Len()) > wire.MaxMessage {
		return fmt.Errorf("%w: the message has %d bytes, and the most is %d", ErrLimit, buf.Len(), uint64(wire.MaxMessage))
	}
	if !e.begin(op, kind, c) {
		return e.refusal(op)
	}
	op.describe(c, tag, buf.Len())
	op.buf, op.moved, op.cursor = buf, 0, mem.Cursor{}
	if c.queue.empty() && (c.credit.Messages <= 0 || op.Len <= c.Caps.MaxEager && c.credit.Bytes < int64(op.Len)) {
		// A goroutine that only sends has not seen the credit that came back.
		c.catchUp()
	}
	if !c.queue.empty() || c.sendErr != nil || c.credit.Messages <= 0 || !c.postSend(op) {
		c.enqueue(op)
	}
	return nil
}

func (c *Conn) enqueue(op *Op) {
	if c.sendErr != nil {
		if op.Kind != Flush && !c.closing {
			c.closeErr = c.sendErr
		}
		c.engine.finish(op, c.sendErr)
		return
	}
	op.state = queued
	c.queue.push(&op.place)
	if op.place.prev == nil {
		c.pumpSoon()
	}
}

// postSend puts a send whose turn has come on the wire, whole or as an announcement.
func (c *Conn) postSend(op *Op) bool {
	small := op.Len <= c.Caps.MaxEager
	eager := small && c.credit.Bytes >= int64(op.Len)
	h := wire.Header{Kind: wire.Announce, A: op.Tag, B: uint64(op.Len)}
	var payload []byte
	if eager {
		h.Kind, h.B = wire.Eager, 0
		if op.Kind == SendSync {
			h.Kind = wire.EagerSync
		}
		payload, _ = c.engine.gather(op, 0, op.Len, op.Len)
	}
	if !c.post(h, payload) {
		return false
	}
	if op.state == queued {
		c.queue.remove(&op.place)
	}
	c.credit.Messages--
	c.credit.Bytes -= int64(len(payload))
	switch {
	case eager:
		c.Counts.Eager++
	case small:
		c.Counts.Throttled++
	default:
		c.Counts.Rendezvous++
	}
	if h.Kind == wire.Eager {
		c.engine.finish(op, nil)
		return true
	}
	c.lastSentID++
	op.state, op.id, op.want = offered, c.lastSentID, 0
	if op.rendezvous = !eager; op.rendezvous {
		c.announced++
		c.engine.Transfers++
		c.engine.Attention = true
	}
	if op.throttled = small && !eager && op.Kind == Send; op.throttled {
		c.throttled.push(&op.place)
	}
	c.outgoing.add(op)
	return true
}

// gather returns up to most bytes of op's buffer from offset. If fewer than
// least are contiguous there, it copies them to scratch memory and says so.
func (e *Engine) gather(op *Op, offset, least, most int) (p []byte, copied bool) {
	if p = op.buf.At(&op.cursor, offset); len(p) >= least {
		return p[:min(len(p), most)], false
	}
	if e.scratch == nil {
		e.scratch = make([]byte, wire.MaxEager)
	}
	p = e.scratch[:min(most, len(e.scratch))]
	// A list that its owner shortened must not send another message's bytes.
	clear(p[op.buf.Read(&op.cursor, offset, p):])
	return p, true
}

func (c *Conn) onAccept(h wire.Header) bool {
	op := c.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= c.lastSentID:
		return true // it crossed a Withdraw
	case op == nil || op.state != offered:
		return c.violation("an acceptance of nothing that was offered", h)
	case h.B > uint64(op.Len) || h.B > 0 && !op.rendezvous:
		return c.violation("a request for more bytes than were offered", h)
	case h.B == 0:
		c.finishSend(op, nil)
		return c.engine.goOn()
	}
	c.unthrottle(op)
	op.state, op.want = streaming, int(h.B)
	c.streams.push(&op.place)
	c.backlog = true
	return true
}

func (c *Conn) onDecline(h wire.Header) bool {
	if h.A > c.lastSentID {
		return c.violation("a refusal of nothing that was offered", h)
	}
	if op := c.outgoing.get(h.A); op != nil {
		c.stopSend(op, fmt.Errorf("%w: the peer cancelled its receive", ErrInterrupted))
	}
	return c.engine.goOn()
}

// withdraw gives up a send that the peer has heard of. The peer gets too few
// of its bytes to take it for a message.
func (c *Conn) withdraw(op *Op, cause error) {
	if id := op.id; c.stopSend(op, cause) {
		c.control.push(wire.Header{Kind: wire.Withdraw, A: id})
	}
	c.pumpSoon()
}

// stopSend fails an outgoing send, and reports whether it did: one that only
// waited for the link to let go of its buffer succeeds.
func (c *Conn) stopSend(op *Op, err error) bool {
	if op.loans > 0 {
		if c.reclaim(); op.Done() {
			return false
		}
	}
	if op.state == streaming {
		c.streams.remove(&op.place)
	}
	c.finishSend(op, err)
	return true
}

// finishSend completes a send that is in outgoing and not in streams.
func (c *Conn) finishSend(op *Op, err error) {
	c.unthrottle(op)
	c.outgoing.remove(op)
	if op.rendezvous {
		c.engine.Transfers--
		c.announced--
		c.passFlushes(op.id)
	}
	c.backlog = c.backlog || c.closing
	c.engine.finish(op, err)
}
