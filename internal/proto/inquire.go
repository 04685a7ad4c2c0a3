package proto

import (
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// inquiry asks the peer's node what it has pending, which also shows whether it runs. One
// question is open at a time, and one answer waits for room however many come.
type inquiry struct {
	inquiring bool
	askedAt   time.Duration
	standing  *wire.PeerStatus // the latest answer, until the next question
	sign      transport.PeerState
	signedAt  time.Duration

	// The answer takes account of this side's messages up to askedID, and came after the peer's up to heardID.
	askedID, heardID uint64

	reporting bool // a Report is in control
}

// Inquire asks, unless an earlier question is still open.
func (c *Conn) Inquire() {
	c.standing = nil
	if !c.inquiring && !c.ended && !c.finPosted && !c.finHeard {
		c.inquiring, c.askedAt = true, c.engine.now
		c.reply(wire.Header{Kind: wire.StatusRequest})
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
		c.reply(wire.Header{Kind: wire.StatusReply})
	}
	return true
}

// report is the payload of a Report.
func (c *Conn) report() []byte {
	s := wire.PeerStatus{Receives: uint64(c.receives.order.len), AnyPeer: uint64(c.engine.anyPeer.order.len), Sends: uint64(c.queue.len + c.outgoing.count)}
	for op := range c.receives.order.upTo(wire.ReportPatterns) {
		s.Oldest = append(s.Oldest, wire.Pattern{Tag: op.Tag, Ignore: op.ignore})
	}
	return wire.AppendPeerStatus(c.engine.scratchSpace()[:0], s)
}

func (c *Conn) onReport(h wire.Header, payload []byte) bool {
	s, ok := wire.ParsePeerStatus(payload)
	if !ok || !c.inquiring {
		return c.violation("a report that is malformed or was not asked for", h)
	}
	c.inquiring, c.standing, c.heardID = false, &s, c.lastSeenID
	return true
}

// signLasts keeps a program that polls with short deadlines from asking the system each time.
const signLasts = 100 * time.Millisecond

// inspect returns what the system knows of the peer: now if fresh is set, and else lately.
func (c *Conn) inspect(fresh bool) transport.PeerState {
	link, ok := c.Link.(transport.Inspector)
	if age := c.engine.now - c.signedAt; ok && (age >= signLasts || fresh && age > 0 || c.signedAt == 0) {
		c.sign, c.signedAt = link.Inspect(), c.engine.now
	}
	return c.sign
}
