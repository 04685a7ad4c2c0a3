package proto

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's tagged messages.

const (
	// A tag is the message's index on its side, and then the bits that most receives select on.
	selectBits = 3

	maxMessage = 3000
)

type tagTraffic struct {
	sends  []*call
	posted int     // one past the last that is on the wire
	taken  int     // all before this one are matched or withdrawn
	claims []*call // that have succeeded, and that the program has yet to end
}

// envelope is the part of a call that is about a message.
type envelope struct {
	tag, ignore uint64
	anyPeer     bool
	other       *call // the receive of a send, or the send of a receive
	matched     bool
	moved       bool      // a receive has been given an earlier message in place of its own
	frame       wire.Kind // that the send went as, if it has
	flushed     bool
	stored      bool // the peer has been seen to keep it
	handler     int
	handled     bool
	claimed     *Claimed // of a claim
	discards    bool     // a receive is the discard of a claimed message
	claim       *call    // from which a receive has taken its message
}

func (c *call) selects(m *call) bool { return (c.tag^m.tag)&^c.ignore == 0 }

// waiting reports whether a send's message is owed a receive. One whose send failed
// for any reason but its cancellation keeps its place.
func (c *call) waiting() bool { return c.frame != 0 && c.other == nil && !c.withdrawn() }

// unreceived reports whether no receive has matched a send's message, though a claim may have.
func (c *call) unreceived() bool { return c.other == nil || c.other.kind == Claim }

// takesTurn reports whether the call is a receive or a claim.
func (c *call) takesTurn() bool { return c.kind == Recv || c.kind == Claim }

func (c *call) withdrawn() bool { return errors.Is(c.err, context.Canceled) }

func (r *run) send(s *side)      { r.sendUpTo(s, pick(r, maxMessage, maxMessage, s.link.MaxEager+2)) }
func (r *run) sendSmall(s *side) { r.sendUpTo(s, 45) }

func (r *run) sendUpTo(s *side, most int) {
	c := r.newOutput(s, pick(r, Send, Send, SendSync), body(r.clock, r.size(most)))
	c.tag, s.sends = uint64(len(s.sends)<<selectBits|r.rng.IntN(4)), append(s.sends, c)
	c.check = func() {
		if c.frame == 0 || c.kind == SendSync && (c.unreceived() || c.other.op != nil && !c.other.op.Done()) {
			r.fail(3, "%v is complete too early", c)
		}
	}
	c.waits = func() bool { return c.unreceived() && r.lacksCredit(s, c) }
	r.begins(c)
	if buf := r.buffer(c.buf); c.kind == Send && r.oneIn(2) && s.conn.TrySend(c.tag, buf) {
		r.fastPath(c, "send", len(c.buf))
	} else {
		r.ok(s.conn.Send(c.op, c.kind, c.tag, buf))
	}
}

func (r *run) onMessagePosted(s *side, h wire.Header) {
	index := int(h.A >> selectBits)
	c := s.sends[index]
	if index < s.posted || c.op == nil {
		r.fail(1, "%v goes out of turn", c)
	}
	c.frame, s.posted = h.Kind, index+1
	switch {
	case h.Kind != wire.RTS:
		s.counts.Eager++
	case len(c.buf) > s.link.MaxEager:
		s.counts.Rendezvous++
	default:
		s.counts.Throttled++
	}
}

// lacksCredit reports whether a send that no receive has matched has a right to wait.
func (r *run) lacksCredit(s *side, c *call) bool {
	messages, size := s.peer.stored()
	limit := s.peer.host.engine.Limit
	switch {
	case c.frame == 0:
		r.note(c, "waits", "for message credit")
		return messages >= limit.Messages
	case c.kind == SendSync || len(c.buf) > s.link.MaxEager:
		return true
	}
	r.note(c, "waits", "for byte credit")
	first := s.conn.sender.throttled.First()
	return first != nil && size+int64(first.Len) > limit.Bytes
}

func (s *side) stored() (messages, size int64) {
	for n := s.conn.matcher.unexpected.order.Head; n != nil; n = n.Next {
		messages, size = messages+1, size+int64(len(n.Item.message.data))
	}
	for _, cl := range s.claimed() {
		messages, size = messages+1, size+int64(len(cl.message.data))
	}
	return messages, size
}

// pattern selects on a few bits, or else is the whole tag of a message near the last sent.
func (r *run) pattern(s *side) (from *side, tag, ignore uint64) {
	if !r.anyPeer || !r.oneIn(3) {
		from = s
	}
	if sends := s.peer.sends; len(sends) > 0 && r.oneIn(6) {
		return from, pick(r, sends[max(len(sends)-12, 0):]...).tag, 0
	}
	return from, r.rng.Uint64N(4), ^pick[uint64](r, 0, 0, 1, 2, 3)
}

func (r *run) recv(s *side) {
	from, tag, ignore := r.pattern(s)
	r.receive(s, from, tag, ignore, pick(r, 0, 30, 300, maxMessage, maxMessage))
}

func (r *run) newMatcher(h *host, from *side, kind Kind, tag, ignore uint64, size int) (c *call, conn *Conn) {
	c = r.newCall(h, from, kind, size)
	c.tag, c.ignore, c.anyPeer = tag, ignore, from == nil
	c.waits = func() bool { return !c.matched && c.oldestOwed() == nil }
	c.after = func() {
		if errors.Is(c.err, io.EOF) && !c.side.tainted && c.oldestOwed() != nil {
			r.fail(5, "%v meets the end, ahead of %v", c, c.oldestOwed())
		}
	}
	r.begins(c)
	if from != nil {
		conn = from.conn
	}
	return c, conn
}

// oldestOwed returns a message that is certain to have arrived, and that c would match.
// The network is at rest, or the peer has closed.
func (c *call) oldestOwed() *call {
	for _, s := range c.host.sides {
		if s != c.side && c.side != nil || s.closed || s.tainted || s.peer.host.stopped {
			continue
		}
		for _, m := range s.peer.sends {
			if s.peer.cut && c.anyPeer && m.frame == wire.RTS && (m.other == nil || m.other.serial >= s.goneAt) {
				break // it may hide those after it
			}
			if m.waiting() && c.selects(m) && (!s.peer.cut || m.stored || m.flushed) {
				return m
			}
		}
	}
	return nil
}

func (r *run) receive(s, from *side, tag, ignore uint64, size int) {
	c, conn := r.newMatcher(s.host, from, Recv, tag, ignore, size)
	c.check = func() { r.checkContents(c, c.other.want) }
	buf := r.buffer(c.buf)
	if conn != nil && s.awake() && r.oneIn(2) {
		if tag, n, ok := conn.TryRecv(tag, ignore, buf); ok {
			r.fastPath(c, "receive", n)
			c.op.Tag = tag
			return
		}
	}
	if conn != nil && r.oneIn(2) && conn.TryPost(c.op, tag, ignore, buf) {
		r.note(c, "fast path", "post")
		return
	}
	r.ok(s.host.engine.recv(c.op, conn, tag, ignore, buf))
}

func (r *run) probe(s *side) {
	from, tag, ignore := r.pattern(s)
	c, conn := r.newMatcher(s.host, from, Probe, tag, ignore, 0)
	r.ok(s.host.engine.probe(c.op, conn, tag, ignore))
}

// noteMatches pairs the receives and probes that have just matched with their messages.
// It goes from the oldest, so all that a receive may have lost a message to is known by its turn.
func (r *run) noteMatches(h *host) {
	for i, c := range h.open {
		if !c.takesTurn() && c.kind != Probe || c.matched || !c.op.Described {
			continue
		}
		s := c.op.Conn.Owner.(*side)
		if s.host != h || c.side != nil && c.side != s || (c.op.Tag^c.tag)&^c.ignore != 0 {
			r.fail(1, "%v matches tag %#x at %v", c, c.op.Tag, s)
		}
		c.matched, c.side = true, s
		if !s.tainted {
			r.checkMatch(c, h.open[:i])
		}
	}
}

// noteGiveBack counts the ways in which a receive that has matched m is about to be cancelled.
func (r *run) noteGiveBack(c *call, m *message) {
	switch {
	case m.standIn != nil:
		r.note(c, "give back", "again")
	case !m.reserved && c.op.untouched():
		r.note(c, "give back", "before any byte")
	case !m.reserved:
		r.note(c, "give back", "to the sender")
	case c.op.task != nil && c.op.task.received:
		r.note(c, "give back", "with a round unconfirmed")
	case c.op.moved > 0:
		r.note(c, "give back", "with bytes kept")
	}
}

// undoMatches follows a cancellation. It forgets the pairs that have been parted, so that each
// message is owed a receive again, and noteMatches checks the new ones.
func (r *run) undoMatches(h *host) {
	for _, c := range h.open {
		m := c.other
		if c.kind != Recv || !c.matched || c.op.Described && (m == nil || m.tag == c.op.Tag) {
			continue
		}
		switch {
		case c.op.Described && c.claim != nil:
			r.fail(1, "%v is given another message than it has claimed", c)
		case c.op.Described:
			r.note(c, "give back", "to a receive that had matched")
		case c.claim != nil && !c.claim.claimed.Allocating:
			r.backToClaim(c)
			continue
		}
		c.matched, c.other, c.moved = false, nil, true
		if m != nil {
			m.other, m.flushed, c.side.peer.taken = nil, false, 0
		}
	}
	r.noteMatches(h)
	for _, c := range h.open {
		if c.kind == Recv && c.claim == nil && c.other != nil && c.op.Pending() && !c.side.tainted {
			r.checkNoneEarlier(c, c.other)
		}
	}
}

// checkNoneEarlier requires that m is the oldest message that c could have.
func (r *run) checkNoneEarlier(c, m *call) {
	from, index := m.side, int(m.tag>>selectBits)
	for _, earlier := range from.sends[min(from.taken, index):index] {
		// A receive that is younger than a probe may match in the same poll.
		if earlier.waiting() && c.selects(earlier) && (c.takesTurn() || c.side.holds(earlier)) {
			r.fail(1, "%v matches %v, ahead of %v", c, m, earlier)
		}
	}
}

func (r *run) checkMatch(c *call, older []*call) {
	from, index := c.side.peer, int(c.op.Tag>>selectBits)
	m := from.sends[index]
	if m.frame == 0 || m.tag != c.op.Tag || len(m.buf) != c.op.Len || m.other != nil {
		r.fail(1, "%v matches %v as %d bytes, which %v has matched", c, m, c.op.Len, m.other)
	}
	r.checkNoneEarlier(c, m)
	if c.anyPeer && from.cut && c.side.gone && c.side.goneAt < c.serial && errors.Is(c.op.Err, ErrPeerLost) {
		r.fail(4, "%v matches %v, which a lost peer will never send", c, m)
	}
	if c.kind == Probe {
		return
	}
	for _, o := range older {
		if o.takesTurn() && !o.matched && o.op.Pending() && o.selects(m) && (o.side == c.side || o.anyPeer && !from.cut) {
			r.fail(1, "%v matches %v, which the older %v should have", c, m, o)
		}
	}
	c.other, m.other = m, c
	if c.anyPeer {
		r.note(c, "receive", "from any peer")
	}
	if c.side.gone && from.cut {
		r.note(c, "receive", "from a lost peer")
	}
	for from.taken < len(from.sends) && from.sends[from.taken].other != nil {
		from.taken++
	}
}

// find returns the peer's message among those that s has stored.
func (s *side) find(m *call) *message {
	for n := s.conn.matcher.unexpected.order.Head; n != nil; n = n.Next {
		if n.Item.message.tag == m.tag {
			return n.Item.message
		}
	}
	return nil
}

func (s *side) holds(m *call) bool { return s.find(m) != nil }

// checkMessagesArrived requires that the peer has the whole of each of these that succeeded.
func (r *run) checkMessagesArrived(s *side, sends []*call, why string, guarantee int) {
	for _, c := range sends {
		if c.err != nil || c.flushed || s.peer.closed {
			continue
		}
		m := s.peer.find(c)
		if c.other != nil && c.other.kind == Claim {
			m = c.other.claimed.message
		}
		if c.other != nil && c.other.op != nil && !c.other.op.Done() || c.unreceived() && (m == nil || m.announced) {
			r.fail(guarantee, "%s, and %v has not arrived", why, c)
		}
		c.flushed = true
	}
}

// checkMessagesAtRest requires that the peer stores the messages that are owed a receive, and no others.
func (r *run) checkMessagesAtRest(s *side) {
	owed := r.countClaimsAtRest(s.peer)
	for _, c := range s.sends[s.taken:] {
		if c.waiting() && (!s.cut || c.flushed || c.stored) {
			owed, c.stored = owed+1, true
			if !s.peer.holds(c) {
				r.fail(2, "%v is lost", c)
			}
		}
	}
	if messages, _ := s.peer.stored(); messages != owed && !s.cut {
		r.fail(2, "%v stores %d messages, and %d are owed a receive", s.peer, messages, owed)
	}
}

// checkMessages requires, at the end, that no message was delivered whose send failed as having had no effect.
func (r *run) checkMessages(s *side) {
	i := slices.IndexFunc(s.sends, func(c *call) bool {
		return c.hadNoEffect() && len(c.buf) > 0 && !c.unreceived() && c.other.succeeded() && !c.other.discards
	})
	if i >= 0 && !s.tainted {
		r.fail(2, "%v was delivered, though it failed with: %v", s.sends[i], s.sends[i].err)
	}
}
