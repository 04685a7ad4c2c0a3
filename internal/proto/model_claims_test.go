package proto

import (
	"errors"
	"slices"
)

// This file is the simulation's claims. They match as its receives do, which model_tags_test.go checks.

// claimedEvents is what must become of claimed messages in some run.
const claimedEvents = "is received, is discarded, is released, is kept, is dropped, is given back, " +
	"is received behind a stand-in, is discarded behind a stand-in, is released behind a stand-in, " +
	"is released after a loss"

func (r *run) claim(s *side) {
	from, tag, ignore := r.pattern(s)
	c, conn := r.newMatcher(s.host, from, Claim, tag, ignore, 0)
	c.claimed = &Claimed{Allocating: r.oneIn(3)}
	checkEnd := c.after
	c.after = func() {
		checkEnd()
		if (c.err == nil) != (c.claimed.Conn != nil) {
			r.fail(2, "%v ends with %v, and has claimed %+v", c, c.err, c.claimed)
		}
		if c.err == nil {
			c.side.claims = append(c.side.claims, c)
		}
	}
	if conn == nil {
		r.ok(s.host.engine.Claim(c.op, tag, ignore, c.claimed))
	} else {
		r.ok(conn.Claim(c.op, tag, ignore, c.claimed))
	}
}

// endClaim receives, discards or releases one of the side's claimed messages.
func (r *run) endClaim(s *side) {
	if len(s.claims) == 0 {
		return
	}
	i := r.rng.IntN(len(s.claims))
	c := s.claims[i]
	s.claims = slices.Delete(s.claims, i, i+1)
	if c.claimed.Allocating && r.oneIn(4) {
		r.note(c, "claimed", "is kept")
		s.conn.KeepClaimed(c.claimed)
	}
	switch {
	case c.claimed.message == nil:
		r.note(c, "claimed", "is dropped")
		r.receiveClaimed(c)
	case r.oneIn(4):
		r.releaseClaimed(c)
	case r.oneIn(4) && !c.claimed.Allocating:
		r.discardClaimed(c)
	default:
		r.receiveClaimed(c)
	}
}

func (r *run) noteClaimed(claim *call, how string) {
	r.note(claim, "claimed", how)
	if m := claim.claimed.message; m != nil && m.standIn != nil {
		r.note(claim, "claimed", how+" behind a stand-in")
	}
}

// takeFrom returns a receive that has matched the claim's message.
func (r *run) takeFrom(claim *call, size int) *call {
	c := r.newCall(claim.host, claim.side, Recv, size)
	c.tag, c.claim, c.matched, c.other = claim.claimed.tag, claim, true, claim.other
	if c.other != nil {
		c.other.other = c
	}
	r.begins(c)
	return c
}

func (r *run) receiveClaimed(claim *call) {
	r.noteClaimed(claim, "is received")
	size := min(claim.claimed.size, maxMessage) // A peer that sends garbage can announce any size.
	c := r.takeFrom(claim, pick(r, size, size, size, 30, maxMessage))
	c.check = func() { r.checkContents(c, c.other.want) }
	conn := c.side.conn
	r.ok(conn.RecvClaimed(c.op, claim.claimed, r.buffer(c.buf)))
	if claim.claimed.dropped == nil && !errors.Is(conn.RecvClaimed(new(Op), claim.claimed, r.buffer(nil)), errClaimOver) {
		r.fail(1, "%v can be received twice", claim)
	}
}

func (r *run) discardClaimed(claim *call) {
	r.noteClaimed(claim, "is discarded")
	c := r.takeFrom(claim, 0)
	c.discards = true
	c.check = func() { r.ok(c.err) }
	if !c.side.conn.Discard(c.op, claim.claimed) {
		r.fail(2, "%v cannot be discarded", claim)
	}
}

func (r *run) releaseClaimed(claim *call) {
	s := claim.side
	r.noteClaimed(claim, "is released")
	if s.conn.lost != nil {
		r.note(claim, "claimed", "is released after a loss")
	}
	if m := claim.other; m != nil {
		m.other, s.peer.taken = nil, 0
	}
	s.conn.Release(claim.claimed)
	r.undoMatches(s.host)
}

// backToClaim follows the cancellation of a receive whose message stays claimed.
func (r *run) backToClaim(c *call) {
	r.note(c.claim, "claimed", "is given back")
	if m := c.other; m != nil {
		m.other, m.flushed = c.claim, false
	}
	c.matched, c.other = false, nil
	c.side.claims = append(c.side.claims, c.claim)
}

// claimed returns the claims in which the connection keeps a message.
func (s *side) claimed() []*Claimed {
	mt := &s.conn.matcher
	return slices.AppendSeq(slices.Collect(mt.claims.UpTo(mt.claims.Len)), mt.allocating.UpTo(mt.allocating.Len))
}

// claimsWaiting counts the program's claims that still have their messages.
func (s *side) claimsWaiting() (n int) {
	for _, c := range s.claims {
		if c.claimed.message != nil {
			n++
		}
	}
	return n
}

// countClaimsAtRest counts the claimed messages that s must keep, and requires that it does.
func (r *run) countClaimsAtRest(s *side) (n int64) {
	for _, c := range s.claims {
		if c.other.withdrawn() {
			continue
		}
		n++
		if c.claimed.message == nil {
			r.fail(2, "%v has lost %v", c, c.other)
		}
	}
	return n
}
