package proto

import (
	"time"

	"github.com/weftcomm/weft/internal/wire"
)

// inquiry asks the peer's node what it has pending, which also shows whether it runs. One
// question is open at a time, and one answer waits for room however many come.
type inquiry struct {
	inquiring bool
	askedAt   time.Duration
	standing  *wire.Standing // the latest answer, until the next question
	reporting bool           // a Report is in control
}

// Inquire asks, unless an earlier question is still open.
func (c *Conn) Inquire() {
	if c.standing = nil; !c.inquiring && !c.ended && !c.finPosted && !c.finHeard {
		c.inquiring, c.askedAt = true, c.engine.now
		c.reply(wire.Header{Kind: wire.Inquire})
		c.pumpSoon()
	}
}

// Unanswered reports whether an answer is still to come, and since when.
func (c *Conn) Unanswered() (since time.Duration, open bool) {
	return c.askedAt, c.inquiring && !c.ended && !c.finHeard
}

func (c *Conn) onInquire() bool {
	if !c.reporting {
		c.reporting = true
		c.reply(wire.Header{Kind: wire.Report})
	}
	return true
}

// report is the payload of a Report.
func (c *Conn) report() []byte {
	s := wire.Standing{Receives: uint64(c.receives.order.len), AnyPeer: uint64(c.engine.anyPeer.order.len), Sends: uint64(c.queue.len + c.outgoing.count)}
	for op := range c.receives.order.upTo(wire.ReportPatterns) {
		s.Oldest = append(s.Oldest, wire.Pattern{Tag: op.Tag, Ignore: op.ignore})
	}
	return wire.AppendStanding(c.engine.scratchSpace()[:0], s)
}

func (c *Conn) onReport(h wire.Header, payload []byte) bool {
	s, ok := wire.ParseStanding(payload)
	if !ok || !c.inquiring {
		return c.violation("a report that is malformed or was not asked for", h)
	}
	c.inquiring, c.standing = false, &s
	return true
}
