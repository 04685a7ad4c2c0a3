package proto

import (
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// StatusQuery asks the peer's node what it has pending, which also shows whether it runs. One
// StatusRequest is open at a time, and only one StatusReply waits for room, however many requests come.
type StatusQuery struct {
	requested   bool
	askedAt     time.Duration
	reply       *wire.PeerStatus // This is the latest reply, until the next request.
	peerState   transport.PeerState
	inspectedAt time.Duration

	// The reply takes account of this side's messages up to askedID, and came after the peer's messages up
	// to heardID.
	askedID, heardID uint64

	replyQueued bool // A StatusReply waits in Conn.control.

	conn *Conn
}

// Request sends a StatusRequest, unless an earlier one is still open.
func (q *StatusQuery) Request() {
	c := q.conn
	q.reply = nil
	if !q.requested && !c.ended && !c.finPosted && !c.finReceived {
		q.requested, q.askedAt = true, c.engine.date()
		c.queueControl(wire.Header{Kind: wire.StatusRequest})
		c.pumpSoon()
	}
}

// Unanswered reports whether an answer is still to come, and since when.
func (q *StatusQuery) Unanswered() (since time.Duration, open bool) {
	c := q.conn
	return q.askedAt, q.requested && !c.ended && !c.finReceived
}

func (q *StatusQuery) requestPosted() { q.askedID = q.conn.sender.lastID }

func (q *StatusQuery) onRequest() bool {
	if !q.replyQueued {
		q.replyQueued = true
		q.conn.queueControl(wire.Header{Kind: wire.StatusReply})
	}
	return true
}

// payload returns the payload of a StatusReply.
func (q *StatusQuery) payload() []byte {
	c := q.conn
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

func (q *StatusQuery) replyPosted() { q.replyQueued = false }

func (q *StatusQuery) onReply(h wire.Header, payload []byte) bool {
	c := q.conn
	s, ok := wire.ParsePeerStatus(payload)
	if !ok || !q.requested {
		return c.violation("a report that is malformed or was not asked for", h)
	}
	q.requested, q.reply, q.heardID = false, &s, c.receiver.lastID
	return true
}

// peerStateTTL keeps a program that polls with short deadlines from asking the system each time.
const peerStateTTL = 100 * time.Millisecond

// inspect returns what the system knows of the peer: now if fresh is set, and else lately.
func (q *StatusQuery) inspect(fresh bool) transport.PeerState {
	c := q.conn
	link, ok := c.Link.(transport.Inspector)
	if age := c.engine.date() - q.inspectedAt; ok && (age >= peerStateTTL || fresh && age > 0 || q.inspectedAt == 0) {
		q.peerState, q.inspectedAt = link.Inspect(), c.engine.date()
	}
	return q.peerState
}
