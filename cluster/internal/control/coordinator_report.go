package control

import (
	"errors"
	"fmt"
	"net"
	"time"
)

// A statusPoll asks every rank how far it has come, before the coordinator decides whom to blame. A call error
// starts one, because in a call of several steps the rank that was waited for is seldom the one at fault. A
// lost rank starts one too if another had begun to close earlier, because that one may have closed too soon
// and so caused the loss.
type statusPoll struct {
	from      int          // The rank that sent callError.
	callError record       // It has no Kind if a lost rank started the poll.
	loss      *record      // The failure report for the first rank that was lost, if any.
	closers   []int        // The ranks that had begun to close before that loss, or else before the poll.
	silent    map[int]bool // The ranks that have not answered yet.
	timeout   <-chan time.Time
}

// cancelled reports whether the poll is about a call that its caller cancelled.
func (p *statusPoll) cancelled() bool { return p.callError.Kind != "" && len(p.callError.Ranks) == 0 }

// handleCallError handles a rank's news that a collective call has failed, or that its Join has timed out.
func (co *Coordinator) handleCallError(rank int, r record) {
	switch {
	case co.report != nil || co.poll != nil:
	case !co.begun && co.terms.Partial && co.members[0].presence == present:
		co.begin()
	case !co.begun:
		missing := co.ranks(func(m member) bool { return m.presence == absent })
		why := fmt.Sprintf("%s not arrived, of %d", RanksHave(missing, nil), len(co.members))
		co.publish(record{Ranks: missing, Why: why})
	case r.Entered == 0: // Its Join timed out just as the table was sent. It will take the table or leave.
	default:
		co.startPoll()
		co.poll.from, co.poll.callError = rank, r
	}
}

func (co *Coordinator) startPoll() {
	co.poll = &statusPoll{closers: co.closers, silent: map[int]bool{}, timeout: time.After(pollTimeout)}
	for _, rank := range co.ranks(func(m member) bool { return m.presence == present }) {
		co.poll.silent[rank] = true
	}
	sendToAll(co.members, outgoing{bytes: record{Kind: kindPoll}.encode()})
}

// handleLoss handles the loss of a rank after the job has begun. The given report becomes the job's, unless
// another rank turns out to have failed first.
func (co *Coordinator) handleLoss(rank int, report record) {
	if co.report != nil {
		return
	}
	report = co.rootCause(rank, report)
	if co.poll == nil && len(co.closers) == 0 {
		co.publish(report)
		return
	}
	if co.poll == nil {
		co.startPoll()
	}
	poll := co.poll
	switch {
	case poll.cancelled(): // The cancellation came before this loss.
		co.finishPoll()
	case poll.loss == nil:
		poll.loss, poll.closers, poll.timeout = &report, co.closers, time.After(lossPollTimeout)
	}
	co.answered(rank)
}

// answered notes that the poll need not wait for rank any longer, and ends the poll after the last rank.
func (co *Coordinator) answered(rank int) {
	if poll := co.poll; poll != nil {
		delete(poll.silent, rank)
		if len(poll.silent) == 0 {
			co.finishPoll()
		}
	}
}

// firstNotEntered returns the first of the closing ranks that had not entered the call with the given number.
func (co *Coordinator) firstNotEntered(closers []int, call uint64) (rank int, found bool) {
	for _, rank := range closers {
		if co.members[rank].latest.Entered < call {
			return rank, true
		}
	}
	return 0, false
}

// leftBefore returns the failure report for a rank that has closed without entering the call that what names.
func (co *Coordinator) leftBefore(rank int, what string) record {
	why := fmt.Sprintf("%s has left without entering %s", co.name(rank), what)
	return co.rootCause(rank, record{Ranks: []int{rank}, Cause: causeLeft, Why: why})
}

// lastRecord returns what the coordinator sends to all ranks once rank 0 has left. It holds the failure report
// that applies if a rank later enters a collective call that can no longer end.
func (co *Coordinator) lastRecord() record {
	// There is always such a rank, since rank 0 itself qualifies.
	rank, _ := co.firstNotEntered(co.closers, co.members[0].latest.Entered+1)
	entered := co.members[rank].latest.Entered
	r := co.leftBefore(rank, fmt.Sprint("the job's collective call ", entered+1))
	r.Kind, r.Entered = kindLeave, entered
	return r
}

// finishPoll decides whom to blame from the answers so far, and publishes the failure report.
func (co *Coordinator) finishPoll() {
	poll := co.poll
	latest := poll.callError
	if poll.loss != nil {
		for _, m := range co.members {
			if m.latest.Entered > latest.Entered {
				latest = m.latest
			}
		}
	}
	closers := co.closers
	if poll.loss != nil || poll.cancelled() {
		closers = poll.closers
	}
	closer, closedEarly := co.firstNotEntered(closers, latest.Entered)
	switch {
	case closedEarly:
		co.publish(co.leftBefore(closer, latest.describeCall()))
	case poll.loss != nil:
		co.publish(*poll.loss)
	default:
		co.publish(co.diagnose(poll.from, poll.callError))
	}
}

// diagnose returns the failure report for the call error c, given the ranks' answers to the poll.
func (co *Coordinator) diagnose(from int, c record) record {
	heard := func(m member) bool { return m.latest.Kind != "" }
	sameCount := func(m member) bool { return heard(m) && m.latest.Entered == c.Entered }
	mismatched := co.ranks(func(m member) bool { return sameCount(m) && m.latest.Call != c.Call })
	// A rank that is inside an earlier call is itself waiting for another.
	behind := co.ranks(func(m member) bool { return heard(m) && m.latest.Entered < c.Entered && !m.latest.Inside })
	silent := co.ranks(func(m member) bool { return !heard(m) })
	switch {
	case mismatched != nil:
		// The ranks disagree about the call, and the smaller group is more likely to be wrong.
		one, other := co.members[mismatched[0]].latest.Call, c.Call
		same := co.ranks(func(m member) bool { return sameCount(m) && m.latest.Call == c.Call })
		if len(same) > 0 && len(same) < len(mismatched) {
			mismatched, one, other = same, other, one
		}
		why := fmt.Sprintf("%s entered %v as the job's collective call %d, and others %v",
			RanksHave(mismatched, co.host), one, c.Entered, other)
		return record{Ranks: mismatched, Why: why}
	case c.Cause == causeWaited && silent != nil:
		why := fmt.Sprintf("%s stopped or gone silent, and rank %d gave up %s",
			RanksHave(silent, co.host), from, c.describeCall())
		if behind != nil {
			why += fmt.Sprintf(", which %s not entered", RanksHave(behind, co.host))
		}
		return record{Ranks: silent, Why: why}
	case c.Cause == causeWaited && behind != nil:
		why := fmt.Sprintf("%s not entered %s, which rank %d gave up", RanksHave(behind, co.host), c.describeCall(), from)
		return record{Ranks: behind, Why: why}
	}
	blamed := from
	if c.Cause != causeWaited && len(c.Ranks) > 0 {
		blamed = c.Ranks[0]
	}
	return co.rootCause(blamed, record{Ranks: []int{blamed}, Cause: c.Cause, Why: gaveUp(co.name(from), c)})
}

// gaveUp returns the text for a call error from the named rank.
func gaveUp(name string, callErr record) string {
	return fmt.Sprintf("%s gave up %s: %s", name, callErr.describeCall(), callErr.Why)
}

// publish sends the failure report to every rank, unless the job has one already. Rank 0 is told last, because
// its process may then exit, and a rank without the report would blame rank 0.
func (co *Coordinator) publish(report record) {
	co.poll = nil
	if co.report != nil {
		return
	}
	report.Kind = kindReport
	co.report = report.encode()
	delivered, timeout := make(chan struct{}, len(co.members)), time.After(deliveryTimeout)
	for due := sendToAll(co.members[1:], outgoing{co.report, delivered}); due > 0; due-- {
		select {
		case <-delivered:
		case <-timeout:
			due = 0
		}
	}
	sendToAll(co.members[:1], outgoing{bytes: co.report})
}

// lossOf returns the text for a rank whose control connection has ended with err.
func lossOf(name string, err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return fmt.Sprintf("%s was lost: %v", name, err)
}
