package cluster

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"time"
)

// An inquiry follows a complaint. In a call of several steps, the rank that one waits for is
// seldom the one at fault, so the hub asks them all how far they have come.
type inquiry struct {
	from      int
	complaint record
	silent    map[int]bool
	timeout   <-chan time.Time
}

func (h *hub) complaint(rank int, r record) {
	switch {
	case h.verdict != nil || h.inquiry != nil:
	case !h.assembled && h.partial && h.seats[0].presence == present:
		h.assemble()
	case !h.assembled:
		missing := h.ranks(func(s seat) bool { return s.presence == absent })
		h.pass(missing, "", fmt.Sprintf("%s not arrived, of %d", ranksHave(missing, nil), len(h.seats)))
	case r.Entered == 0: // its Join has given up just as the table left, and it will take that or leave
	default:
		h.inquiry = &inquiry{from: rank, complaint: r, silent: map[int]bool{}, timeout: time.After(pollTimeout)}
		for _, rank := range h.ranks(func(s seat) bool { return s.presence == present }) {
			h.inquiry.silent[rank] = true
		}
		tell(h.seats, parcel{bytes: record{Kind: kindPoll}.encode()})
	}
}

func (h *hub) answered(rank int) {
	if q := h.inquiry; q != nil {
		if delete(q.silent, rank); len(q.silent) == 0 {
			h.conclude()
		}
	}
}

// conclude passes the verdict of the inquiry, if there is one. A rank that is lost needs none.
func (h *hub) conclude() {
	q := h.inquiry
	if q == nil {
		return
	}
	c := q.complaint
	what := fmt.Sprintf("the job's collective call %d, %v", c.Entered, c.Call)

	heard := func(s seat) bool { return s.latest.Kind != "" }
	gone := h.ranks(func(s seat) bool { return s.presence == left && s.latest.Entered < c.Entered })
	astray := h.ranks(func(s seat) bool { return heard(s) && s.latest.Entered == c.Entered && s.latest.Call != c.Call })
	// A rank that is inside an earlier call is itself waiting for another.
	behind := h.ranks(func(s seat) bool { return heard(s) && s.latest.Entered < c.Entered && !s.latest.Inside })
	silent := h.ranks(func(s seat) bool { return !heard(s) })
	switch {
	case gone != nil:
		h.pass(gone, causeLeft, fmt.Sprintf("%s left without entering %s", ranksHave(gone, h.host), what))
	case astray != nil:
		// The fewer are more likely to be wrong.
		one, other := h.seats[astray[0]].latest.Call, c.Call
		same := h.ranks(func(s seat) bool { return heard(s) && s.latest.Entered == c.Entered && s.latest.Call == c.Call })
		if len(same) > 0 && len(same) < len(astray) {
			astray, one, other = same, other, one
		}
		h.pass(astray, "", fmt.Sprintf("%s entered %v as the job's collective call %d, and others %v", ranksHave(astray, h.host), one, c.Entered, other))
	case c.Cause == causeWaited && silent != nil:
		why := fmt.Sprintf("%s stopped or gone silent, and rank %d gave up %s", ranksHave(silent, h.host), q.from, what)
		if behind != nil {
			why += fmt.Sprintf(", which %s not entered", ranksHave(behind, h.host))
		}
		h.pass(silent, "", why)
	case c.Cause == causeWaited && behind != nil:
		h.pass(behind, "", fmt.Sprintf("%s not entered %s, which rank %d gave up", ranksHave(behind, h.host), what, q.from))
	default:
		blamed := slices.DeleteFunc(c.Ranks[:min(len(c.Ranks), 1)], func(rank int) bool { return rank < 0 || rank >= len(h.seats) })
		if c.Cause == causeWaited || len(blamed) == 0 {
			blamed = []int{q.from}
		}
		h.pass(blamed, c.Cause, fmt.Sprintf("%s gave up %s: %s", h.name(q.from), what, c.Why))
	}
}

// pass gives the job its verdict, unless it has one. Rank 0 is told last: its process may
// then exit, and the others would blame that.
func (h *hub) pass(ranks []int, cause, why string) {
	if h.inquiry = nil; h.verdict != nil {
		return
	}
	h.verdict = record{Kind: kindVerdict, Ranks: ranks, Cause: cause, Why: why}.encode()
	receipts, timeout := make(chan struct{}, len(h.seats)), time.After(verdictTimeout)
	for due := tell(h.seats[1:], parcel{h.verdict, receipts}); due > 0; due-- {
		select {
		case <-receipts:
		case <-timeout:
			due = 0
		}
	}
	tell(h.seats[:1], parcel{bytes: h.verdict})
}

// lossOf words the end of a rank's line.
func lossOf(name string, err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return fmt.Sprintf("%s was lost: %v", name, err)
}
