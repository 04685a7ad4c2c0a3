package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// One failure causes others: a rank that sees an error aborts or exits, and its peers lose it too.
// The coordinator reads each control connection independently, so the order in which they end does not show
// which rank failed first. Instead, a rank makes the cause known before it shows its program an error, and
// before it ends a connection:
//
//   - If a collective call fails, the rank sends a call error and waits for the failure report.
//   - If a connection is lost, the rank names the peer as a suspect, and waits for the failure report or to
//     hear that the peer is alive. A program may abort an endpoint, so a suspect alone does not fail the job.
//   - If the rank is about to close, it announces that first.
//
// When no coordinator answers, the ranks tell each other through the relay.

// maxSuspects is the most suspects that one record names.
const maxSuspects = 8

// suspect reports that the connections to these ranks are lost. It returns within replyTimeout.
func (j *Job) suspect(ranks ...int) { j.control.suspect(j.relay, ranks...) }

// suspectLostPeers names every peer whose connection is lost as a suspect. A rank calls it before it fails or
// leaves, since such a loss may be the reason.
func (j *Job) suspectLostPeers() {
	lost := append(j.program.lost(), j.internal.lost()...)
	slices.Sort(lost)
	j.suspect(slices.Compact(lost)...)
}

// watchPeriod is how often a rank checks its connections once rank 0 has closed.
const watchPeriod = time.Second / 2

// watchWithoutCoordinator detects a lost rank once rank 0 has closed. Without it, WaitUntil would wait for
// that rank for ever. It checks only the internal node's connections, which no program can abort.
func (j *Job) watchWithoutCoordinator() {
	ctl := j.control
	select {
	case <-ctl.ended:
	case <-ctl.health.Done():
	}
	for ctl.withoutCoordinator() {
		select {
		case <-time.After(watchPeriod):
		case <-ctl.health.Done():
			return
		}
		lost := j.internal.lost()
		if len(lost) > 0 {
			rank := slices.Min(lost)
			why := fmt.Sprintf("%s was lost: its connection to rank %d broke", ctl.name(rank), j.rank)
			j.relay.adopt(record{Kind: kindReport, Ranks: []int{rank}, Cause: causeLost, Why: why})
			return
		}
	}
}

// failCall fails the job because a collective call met the error e, and returns the job's error. If the caller
// has cancelled ctx, this rank is to blame, and failCall does not wait for the failure report.
func (j *Job) failCall(ctx context.Context, e *RankError) error {
	ctl, ctxErr := j.control, ctx.Err()
	cancelled := errors.Is(ctxErr, context.Canceled)
	if cancelled {
		j.suspectLostPeers()
	}
	if ctl.health.Err() != nil {
		return ctl.failure(ctxErr)
	}
	callErr := ctl.status(kindCallError)
	callErr.Ranks, callErr.Cause, callErr.Why = e.Ranks, e.asReport().Cause, e.text
	switch {
	case cancelled:
		callErr.Ranks, callErr.Cause = nil, ""
	case ctxErr != nil || errors.Is(e, context.Canceled): // The second case comes from controlConn.interrupt.
		callErr.Cause = causeWaited
	}
	ctl.send(callErr)
	if cancelled {
		ctl.fail(&RankError{Ranks: []int{j.rank}, text: e.text, causes: e.causes})
		j.internal.spawn(func() { j.awaitReport(callErr) })
	} else {
		j.awaitReport(callErr)
	}
	return ctl.failure(ctxErr)
}

// awaitReport returns when a failure report has followed this rank's call error, or this rank closes. If none
// comes within decisionTimeout, it makes the report itself and sends it through the relay.
func (j *Job) awaitReport(callErr record) {
	ctl := j.control
	ctx, cancel := context.WithTimeout(j.internal.ctx, decisionTimeout)
	defer cancel()
	select {
	case <-ctl.reported:
	case <-ctl.ended:
	case <-j.relay.forwarded:
	case <-ctx.Done():
	}
	if closed(ctl.reported) || j.internal.ctx.Err() != nil {
		return
	}
	report := record{Kind: kindReport, Ranks: callErr.Ranks, Cause: callErr.Cause}
	report.Why = gaveUp(ctl.name(j.rank), callErr)
	waited := callErr.Cause == causeWaited
	switch {
	case len(callErr.Ranks) == 0:
		report.Ranks = []int{j.rank}
	case waited && !ctl.withoutCoordinator():
		report.Ranks = []int{0}
		report.Why = ctl.name(0) + " does not answer, and may be stopped; " + report.Why
	case waited:
		j.relay.forwardCallError(ctx, callErr)
	}
	j.relay.publish(report)
}

// announceClose tells the coordinator that this rank is closing. It must run before Close ends any connection.
func (j *Job) announceClose() {
	j.suspectLostPeers()
	ctx, cancel := context.WithTimeout(context.Background(), replyTimeout)
	defer cancel()
	j.control.request(ctx, j.control.status(kindClosing), j.rank)
}

// announceAbort must run before Abort ends any connection. A coordinator sees the abort as the end of the
// control connection, so the abort itself is announced only once rank 0 has closed.
func (j *Job) announceAbort() {
	j.suspectLostPeers()
	if !j.control.withoutCoordinator() {
		return
	}
	report := record{Kind: kindReport, Ranks: []int{j.rank}, Cause: causeLost}
	report.Why = j.control.name(j.rank) + " was lost: it aborted"
	earlier, failed := errors.AsType[*RankError](j.control.failure(nil))
	if failed {
		report = earlier.asReport()
	}
	j.relay.publish(report)
}

// replyTimeout bounds the wait for the coordinator's reply to a request. It is long enough for a failure
// report to reach rank 0, and still lets an endpoint return its error within a second of its peer's death.
const replyTimeout = lossPollTimeout + deliveryTimeout + 100*time.Millisecond
