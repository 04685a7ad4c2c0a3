package proto

import (
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Every tagged message takes one message credit until a receive matches it, and an eager one takes byte
// credit as well. With no byte credit, a small message sends only an RTS, so that a posted receive can
// still match it. Its bytes follow in a DeferredEager frame when credit returns, so that its sender does
// not wait for ever on a passing shortage. Other frames take none of this credit.

// creditBatch is how much is consumed before a Credit frame gives it back.
func creditBatch(limit wire.Credits) wire.Credits {
	return wire.Credits{Messages: limit.Messages/16 + 1, Bytes: limit.Bytes/16 + 1}
}

// charge takes an arriving message's credit, if the peer had it.
func (c *Conn) charge(eagerBytes int) bool {
	c.seen++
	c.Counts.arrived(1, eagerBytes)
	c.granted.Messages--
	c.granted.Bytes -= int64(eagerBytes)
	return c.granted.Messages >= 0 && c.granted.Bytes >= 0
}

// refund notes that a message no longer takes memory here.
func (c *Conn) refund(eagerBytes int) {
	c.owed.Messages++
	c.owed.Bytes += int64(eagerBytes)
	if c.creditDue() {
		c.backlog = true
	}
}

// passThrough is charge and refund in one, for credit that is known to be there.
func (c *Conn) passThrough(messages, eagerBytes int) {
	c.seen += uint64(messages)
	c.Counts.arrived(messages, eagerBytes)
	c.granted.Messages -= int64(messages)
	c.granted.Bytes -= int64(eagerBytes)
	c.owed.Messages += int64(messages)
	c.owed.Bytes += int64(eagerBytes)
}

func (c *Conn) creditDue() bool {
	return c.owed.Messages >= c.batch.Messages || c.owed.Bytes >= c.batch.Bytes
}

// postCredit grants what is owed. The grant counts only once the link has
// taken it, so a peer that does not read cannot make replies pile up.
func (c *Conn) postCredit() bool {
	messages := max(c.owed.Messages, 0) // Messages that were given back can make it negative.
	if !c.post(wire.Header{Kind: wire.Credit, A: uint64(messages), B: uint64(c.owed.Bytes)}, nil) {
		return false
	}
	c.granted.Messages += messages
	c.granted.Bytes += c.owed.Bytes
	c.owed = wire.Credits{Messages: c.owed.Messages - messages}
	return true
}

func (c *Conn) onCredit(h wire.Header) bool {
	c.credit.Messages = min(c.credit.Messages+int64(min(h.A, wire.MaxCredit)), wire.MaxCredit)
	c.credit.Bytes = min(c.credit.Bytes+int64(min(h.B, wire.MaxCredit)), wire.MaxCredit)
	c.backlog = c.backlog || !c.sendQueue.Empty() || !c.throttled.Empty()
	return true
}

func (c *Conn) fillThrottled() bool {
	for bytes := 0; bytes < pumpBytes; {
		op := c.throttled.First()
		if op == nil || c.credit.Bytes < int64(op.Len) {
			return true
		}
		payload, ok := c.whole(op)
		if !ok || !c.post(wire.Header{Kind: wire.DeferredEager, A: op.id}, payload) {
			return false
		}
		c.parts++
		c.credit.Bytes -= int64(op.Len)
		c.Counts.BytesSent += uint64(op.Len)
		bytes += op.Len + mem.LineSize
		c.retire(op, nil)
	}
	return false
}

func (c *Conn) onDeferredEager(h wire.Header, payload []byte) bool {
	m, op := c.unexpectedByID[h.A], c.incoming.get(h.A)
	if op != nil {
		m = op.message
	}
	c.granted.Bytes -= int64(len(payload))
	c.Counts.arrived(0, len(payload))
	switch {
	case c.granted.Bytes < 0 || len(payload) > wire.MaxEager:
		return c.violation(beyondCredit, h)
	case h.A > c.lastSeenID, m != nil && (!m.announced || m.active || m.size != len(payload)):
		return c.violation("a message that is not the one announced", h)
	case op != nil && op.state == receiving: // It crossed the CTS.
		c.land(op, 0, payload)
		c.completeIncoming(op)
	case m != nil:
		if op != nil { // It crossed the CTS, and any Restart now gets no reply.
			c.endStandIn(m)
		}
		m.setPayload(payload)
		if m.receiver == nil {
			c.stored += len(payload)
			return true
		}
		c.rematch(m)
	}
	c.owed.Bytes += int64(len(payload))
	c.backlog = c.backlog || c.creditDue()
	return c.keepPolling()
}
