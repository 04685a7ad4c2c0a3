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
		return tooLarge(buf)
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
	if !c.queue.empty() || c.sendErr != nil || c.credit.Messages <= 0 || buf.IsKnown() || !c.postSend(op) {
		c.enqueue(op, &c.queue)
	}
	return nil
}

func tooLarge(buf mem.Buffer) error {
	return fmt.Errorf("%w: the message has %d bytes, and the most is %d", ErrLimit, buf.Len(), uint64(wire.MaxMessage))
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
		var ok bool
		if payload, ok = c.whole(op); !ok {
			return false
		}
	}
	if !c.post(h, payload) {
		return false
	}
	c.credit.Messages--
	c.credit.Bytes -= int64(len(payload))
	c.Counts.BytesSent += uint64(len(payload))
	switch {
	case eager:
		c.Counts.Eager++
	case small:
		c.Counts.Throttled++
	default:
		c.Counts.Rendezvous++
	}
	if h.Kind == wire.Eager {
		c.retire(op, nil)
		return true
	}
	if c.offer(op, !eager); small && !eager && op.Kind == Send {
		op.join(&c.throttled, offered)
	}
	return true
}

// offer makes a send that has just been posted wait for Accept.
func (c *Conn) offer(op *Op, rendezvous bool) {
	if op.leave(); op.gpu.pipe != nil {
		op.gpu.pipe.stopReading(op)
	}
	c.lastSentID++
	op.state, op.id, op.want, op.rendezvous = offered, c.lastSentID, 0, rendezvous
	c.outgoing.add(op)
	if rendezvous {
		c.admit(op)
		c.engine.countTransfer(op)
	} else if c.synchronous++; op.ticket != 0 {
		c.discharge(op)
	}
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
	case op.moved > 0 && h.B <= uint64(op.moved):
		return c.violation("a request for fewer bytes than it has had", h)
	case h.B == 0:
		c.retire(op, nil)
		return c.engine.goOn()
	}
	if op.leave(); op.task != nil {
		c.leaveCard(op)
	}
	op.want = int(h.B)
	op.join(&c.streams, streaming)
	c.backlog = true
	return true
}

func (c *Conn) onDecline(h wire.Header) bool {
	if h.A&wire.IDKind == wire.AskIDs {
		return c.onAskDeclined(h)
	}
	if h.A > c.lastSentID {
		return c.violation("a refusal of nothing that was offered", h)
	}
	switch op := c.outgoing.get(h.A); {
	case op == nil:
	case h.B != 0 && op.Kind == Active:
		c.stop(op, noHandler(uint64(op.lane.id)))
	default:
		c.stop(op, fmt.Errorf("%w: the peer cancelled its receive", ErrInterrupted))
	}
	return c.engine.goOn()
}
