package proto

import (
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// statusQuery asks the peer's node what it has pending, which also shows whether it runs. One
// StatusRequest is open at a time, and only one StatusReply waits for room, however many requests come.
type statusQuery struct {
	statusRequested bool
	askedAt         time.Duration
	peerStatus      *wire.PeerStatus // This is the latest reply, until the next request.
	peerState       transport.PeerState
	inspectedAt     time.Duration

	// The reply takes account of this side's messages up to askedID, and came after the peer's messages up
	// to heardID.
	askedID, heardID uint64

	statusReplyQueued bool // A StatusReply waits in Conn.control.
}

// RequestStatus sends a StatusRequest, unless an earlier one is still open.
func (c *Conn) RequestStatus() {
	c.peerStatus = nil
	if !c.statusRequested && !c.ended && !c.finPosted && !c.finReceived {
		c.statusRequested, c.askedAt = true, c.engine.date()
		c.queueControl(wire.Header{Kind: wire.StatusRequest})
		c.pumpSoon()
	}
}

// Unanswered reports whether an answer is still to come, and since when.
func (c *Conn) Unanswered() (since time.Duration, open bool) {
	return c.askedAt, c.statusRequested && !c.ended && !c.finReceived
}

func (c *Conn) onStatusRequest() bool {
	if !c.statusReplyQueued {
		c.statusReplyQueued = true
		c.queueControl(wire.Header{Kind: wire.StatusReply})
	}
	return true
}

// statusPayload returns the payload of a StatusReply.
func (c *Conn) statusPayload() []byte {
	anyPeer, _ := c.engine.AnyPeerCounts()
	s := wire.PeerStatus{
		Receives: uint64(c.matcher.receives.order.Len),
		AnyPeer:  uint64(anyPeer),
		Sends:    uint64(c.sender.queue.Len + c.sender.outgoing.count),
	}
	for op := range c.matcher.receives.order.UpTo(wire.MaxStatusPatterns) {
		s.Oldest = append(s.Oldest, wire.Pattern{Tag: op.Tag, Ignore: op.ignore})
	}
	return wire.AppendPeerStatus(nil, s)
}

func (c *Conn) onStatusReply(h wire.Header, payload []byte) bool {
	s, ok := wire.ParsePeerStatus(payload)
	if !ok || !c.statusRequested {
		return c.violation("a report that is malformed or was not asked for", h)
	}
	c.statusRequested, c.peerStatus, c.heardID = false, &s, c.receiver.lastID
	return true
}

// peerStateTTL keeps a program that polls with short deadlines from asking the system each time.
const peerStateTTL = 100 * time.Millisecond

// inspect returns what the system knows of the peer: now if fresh is set, and else lately.
func (c *Conn) inspect(fresh bool) transport.PeerState {
	link, ok := c.Link.(transport.Inspector)
	if age := c.engine.date() - c.inspectedAt; ok && (age >= peerStateTTL || fresh && age > 0 || c.inspectedAt == 0) {
		c.peerState, c.inspectedAt = link.Inspect(), c.engine.date()
	}
	return c.peerState
}
