package proto

import "github.com/weftcomm/weft/internal/wire"

// Every tagged message takes one message credit until a receive matches it, and an eager one takes byte
// credit as well. With no byte credit, a small message sends only an RTS, so that a posted receive can
// still match it. Its bytes follow in a DeferredEager frame when credit returns, so that its sender does
// not wait for ever on a passing shortage. Other frames take none of this credit.

// credit is the flow control of tagged messages, in both directions.
type credit struct {
	left    wire.Credits // This side may still send this much.
	granted wire.Credits // The peer may still send this much.
	owed    wire.Credits // This much has been consumed, and not yet granted again.
	batch   wire.Credits // A Credit frame is due when owed reaches this.
	conn    *Conn
}

// creditBatch is how much is consumed before a Credit frame gives it back.
func creditBatch(limit wire.Credits) wire.Credits {
	return wire.Credits{Messages: limit.Messages/16 + 1, Bytes: limit.Bytes/16 + 1}
}

// charge takes an arriving message's credit, if the peer had it.
func (c *Conn) charge(eagerBytes int) bool {
	c.seen++
	c.Counts.arrived(1, eagerBytes)
	c.credit.granted.Messages--
	c.credit.granted.Bytes -= int64(eagerBytes)
	return c.credit.granted.Messages >= 0 && c.credit.granted.Bytes >= 0
}

// refund notes that a message no longer takes memory here.
func (c *Conn) refund(eagerBytes int) {
	c.credit.owed.Messages++
	c.credit.owed.Bytes += int64(eagerBytes)
	if c.credit.due() {
		c.backlog = true
	}
}

// passThrough is charge and refund in one, for credit that is known to be there.
func (c *Conn) passThrough(messages, eagerBytes int) {
	c.seen += uint64(messages)
	c.Counts.arrived(messages, eagerBytes)
	c.credit.granted.Messages -= int64(messages)
	c.credit.granted.Bytes -= int64(eagerBytes)
	c.credit.owed.Messages += int64(messages)
	c.credit.owed.Bytes += int64(eagerBytes)
}

func (cr *credit) hasMessage() bool { return cr.left.Messages > 0 }

func (cr *credit) hasBytes(n int) bool { return cr.left.Bytes >= int64(n) }

// spendDeferred takes the byte credit of a DeferredEager frame that has been posted.
func (cr *credit) spendDeferred(n int) { cr.left.Bytes -= int64(n) }

// chargeDeferred takes the byte credit of an arriving DeferredEager frame, and reports whether the peer had it.
func (cr *credit) chargeDeferred(n int) bool {
	cr.granted.Bytes -= int64(n)
	return cr.granted.Bytes >= 0
}

// refundDeferred notes that the bytes of a DeferredEager frame take no memory here.
func (cr *credit) refundDeferred(n int) {
	cr.owed.Bytes += int64(n)
	if cr.due() {
		cr.conn.backlog = true
	}
}

// chargeAgain undoes the refund of a message that was given back, or has only been claimed. If it has
// bytes, no Credit frame has been posted since that refund.
func (cr *credit) chargeAgain(eagerBytes int) {
	cr.owed.Messages--
	cr.owed.Bytes -= int64(eagerBytes)
}

func (cr *credit) due() bool {
	return cr.owed.Messages >= cr.batch.Messages || cr.owed.Bytes >= cr.batch.Bytes
}

// post grants what is owed. The grant counts only once the link has
// taken it, so a peer that does not read cannot make replies pile up.
func (cr *credit) post() bool {
	messages := max(cr.owed.Messages, 0) // Messages that were given back can make it negative.
	if !cr.conn.post(wire.Header{Kind: wire.Credit, A: uint64(messages), B: uint64(cr.owed.Bytes)}, nil) {
		return false
	}
	cr.granted.Messages += messages
	cr.granted.Bytes += cr.owed.Bytes
	cr.owed = wire.Credits{Messages: cr.owed.Messages - messages}
	return true
}

func (cr *credit) onCredit(h wire.Header) bool {
	c := cr.conn
	cr.left.Messages = min(cr.left.Messages+int64(min(h.A, wire.MaxCredit)), wire.MaxCredit)
	cr.left.Bytes = min(cr.left.Bytes+int64(min(h.B, wire.MaxCredit)), wire.MaxCredit)
	c.backlog = c.backlog || !c.sender.idle()
	return true
}
