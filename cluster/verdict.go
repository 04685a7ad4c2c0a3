package cluster

import (
	"errors"
	"fmt"
	"net"
	"time"
)

// An inquiry follows a complaint. In a call of several steps, the rank that one waits for is
// seldom the one at fault, so the hub asks them all how far they have come. It also follows
// a loss, if a rank had begun to close before that, which may have been too soon.
type inquiry struct {
	from      int
	complaint record  // It has no Kind if a loss began the inquiry.
	loss      *record // the verdict on the first rank that was lost
	leavers   []int   // the ranks that had begun to close before that loss, or before a call was cancelled
	silent    map[int]bool
	timeout   <-chan time.Time
}

// cancelled reports whether the complaint is of a call that its caller cancelled.
func (q *inquiry) cancelled() bool { return q.complaint.Kind != "" && len(q.complaint.Ranks) == 0 }

func (h *hub) complaint(rank int, r record) {
	switch {
	case h.verdict != nil || h.inquiry != nil:
	case !h.assembled && h.partial && h.seats[0].presence == present:
		h.assemble()
	case !h.assembled:
		missing := h.ranks(func(s seat) bool { return s.presence == absent })
		h.pass(record{Ranks: missing, Why: fmt.Sprintf("%s not arrived, of %d", ranksHave(missing, nil), len(h.seats))})
	case r.Entered == 0: // its Join has given up just as the table left, and it will take that or leave
	default:
		h.inquire()
		h.inquiry.from, h.inquiry.complaint = rank, r
	}
}

func (h *hub) inquire() {
	h.inquiry = &inquiry{leavers: h.leavers, silent: map[int]bool{}, timeout: time.After(pollTimeout)}
	for _, rank := range h.ranks(func(s seat) bool { return s.presence == present }) {
		h.inquiry.silent[rank] = true
	}
	tell(h.seats, parcel{bytes: record{Kind: kindPoll}.encode()})
}

// loss takes the verdict on a rank of a job that has begun. It stands unless another failed first.
func (h *hub) loss(rank int, verdict record) {
	if h.verdict != nil {
		return
	}
	verdict = h.excused(rank, verdict)
	if h.inquiry == nil && len(h.leavers) == 0 {
		h.pass(verdict)
		return
	}
	if h.inquiry == nil {
		h.inquire()
	}
	q := h.inquiry
	switch {
	case q.cancelled(): // That came first.
		h.conclude()
	case q.loss == nil:
		q.loss, q.leavers, q.timeout = &verdict, h.leavers, time.After(lossPollTimeout)
	}
	h.answered(rank)
}

func (h *hub) answered(rank int) {
	if q := h.inquiry; q != nil {
		delete(q.silent, rank)
		if len(q.silent) == 0 {
			h.conclude()
		}
	}
}

// desertion returns the first of the leavers that had not entered a call.
func (h *hub) desertion(leavers []int, call uint64) (rank int, found bool) {
	for _, rank := range leavers {
		if h.seats[rank].latest.Entered < call {
			return rank, true
		}
	}
	return 0, false
}

// leftBefore is the verdict on a rank that has closed without entering the call that what names.
func (h *hub) leftBefore(rank int, what string) record {
	why := fmt.Sprintf("%s has left without entering %s", h.name(rank), what)
	return h.excused(rank, record{Ranks: []int{rank}, Cause: causeLeft, Why: why})
}

// parting is the hub's last record, once rank 0 has left. It holds the verdict on any rank that
// enters a call which can no longer end.
func (h *hub) parting() record {
	rank, _ := h.desertion(h.leavers, h.seats[0].latest.Entered+1) // Rank 0 is one, if no other is.
	entered := h.seats[rank].latest.Entered
	r := h.leftBefore(rank, fmt.Sprint("the job's collective call ", entered+1))
	r.Kind, r.Entered = kindLeave, entered
	return r
}

// conclude passes the verdict of the inquiry.
func (h *hub) conclude() {
	q := h.inquiry
	latest := q.complaint
	if q.loss != nil {
		for _, s := range h.seats {
			if s.latest.Entered > latest.Entered {
				latest = s.latest
			}
		}
	}
	leavers := h.leavers
	if q.loss != nil || q.cancelled() {
		leavers = q.leavers
	}
	deserter, deserted := h.desertion(leavers, latest.Entered)
	switch {
	case deserted:
		h.pass(h.leftBefore(deserter, latest.what()))
	case q.loss != nil:
		h.pass(*q.loss)
	default:
		h.pass(h.weigh(q.from, q.complaint))
	}
}

// weigh returns the verdict on a complaint c, from the ranks' answers.
func (h *hub) weigh(from int, c record) record {
	heard := func(s seat) bool { return s.latest.Kind != "" }
	astray := h.ranks(func(s seat) bool { return heard(s) && s.latest.Entered == c.Entered && s.latest.Call != c.Call })
	// A rank that is inside an earlier call is itself waiting for another.
	behind := h.ranks(func(s seat) bool { return heard(s) && s.latest.Entered < c.Entered && !s.latest.Inside })
	silent := h.ranks(func(s seat) bool { return !heard(s) })
	switch {
	case astray != nil:
		// The fewer are more likely to be wrong.
		one, other := h.seats[astray[0]].latest.Call, c.Call
		same := h.ranks(func(s seat) bool { return heard(s) && s.latest.Entered == c.Entered && s.latest.Call == c.Call })
		if len(same) > 0 && len(same) < len(astray) {
			astray, one, other = same, other, one
		}
		why := fmt.Sprintf("%s entered %v as the job's collective call %d, and others %v",
			ranksHave(astray, h.host), one, c.Entered, other)
		return record{Ranks: astray, Why: why}
	case c.Cause == causeWaited && silent != nil:
		why := fmt.Sprintf("%s stopped or gone silent, and rank %d gave up %s",
			ranksHave(silent, h.host), from, c.what())
		if behind != nil {
			why += fmt.Sprintf(", which %s not entered", ranksHave(behind, h.host))
		}
		return record{Ranks: silent, Why: why}
	case c.Cause == causeWaited && behind != nil:
		why := fmt.Sprintf("%s not entered %s, which rank %d gave up", ranksHave(behind, h.host), c.what(), from)
		return record{Ranks: behind, Why: why}
	}
	blamed := from
	if c.Cause != causeWaited && len(c.Ranks) > 0 {
		blamed = c.Ranks[0]
	}
	return h.excused(blamed, record{Ranks: []int{blamed}, Cause: c.Cause, Why: gaveUp(h.name(from), c)})
}

// gaveUp words a rank's complaint.
func gaveUp(name string, complaint record) string {
	return fmt.Sprintf("%s gave up %s: %s", name, complaint.what(), complaint.Why)
}

// pass gives the job its verdict, unless it has one. Rank 0 is told last: its process may
// then exit, and the others would blame that.
func (h *hub) pass(verdict record) {
	h.inquiry = nil
	if h.verdict != nil {
		return
	}
	verdict.Kind = kindVerdict
	h.verdict = verdict.encode()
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
