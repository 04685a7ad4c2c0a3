package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// One failure causes others: a rank that sees an error aborts or exits, and its peers lose it too.
// The hub reads each rank's line on its own, so the order in which lines end says nothing. Instead,
// a rank makes the cause known before it shows its program an error, and before it ends a link:
//
//   - If a collective call fails, the rank complains and waits for the verdict.
//   - If a link is lost, it reports the peer as a suspect, and waits for the verdict or to hear
//     that the peer lives. A program may abort an endpoint, so that alone does not fail the job.
//   - If it closes, it says so first.
//
// When no hub answers, the ranks tell each other through the relay.

// maxSuspects is how many ranks one record reports.
const maxSuspects = 8

// suspect reports ranks whose links are lost. It returns within reportTimeout.
func (j *Job) suspect(ranks ...int) {
	ln := j.line
	if len(ranks) == 0 || ln.health.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ln.health, reportTimeout)
	defer cancel()
	ranks = ranks[:min(len(ranks), maxSuspects)]
	ln.report(ctx, record{Kind: kindSuspect, Ranks: ranks}, ranks...)
	if ln.withoutHub() {
		j.relay.suspect(ctx, ranks)
	}
}

// suspectLostPeers is for a rank that is about to fail or leave, perhaps because it has lost a peer.
func (j *Job) suspectLostPeers() {
	lost := append(j.program.lost(), j.own.lost()...)
	slices.Sort(lost)
	j.suspect(slices.Compact(lost)...)
}

// watchPeriod is how often a rank looks at its links once rank 0 has closed.
const watchPeriod = time.Second / 2

// watchWithoutHub finds a lost rank once rank 0 has closed, or WaitUntil would wait for it for ever.
// It looks only at the job's own links, which no program can abort.
func (j *Job) watchWithoutHub() {
	ln := j.line
	select {
	case <-ln.ended:
	case <-ln.health.Done():
	}
	for ln.withoutHub() {
		select {
		case <-time.After(watchPeriod):
		case <-ln.health.Done():
			return
		}
		lost := j.own.lost()
		if len(lost) > 0 {
			rank := slices.Min(lost)
			why := fmt.Sprintf("%s was lost: its connection to rank %d broke", ln.name(rank), j.rank)
			j.relay.adopt(record{Kind: kindVerdict, Ranks: []int{rank}, Cause: causeLost, Why: why})
			return
		}
	}
}

// giveUp fails the job for a call that met the error e, and returns the verdict. A caller that
// has cancelled wants no wait, and is itself to blame.
func (j *Job) giveUp(ctx context.Context, e *RankError) error {
	ln, mine := j.line, ctx.Err()
	cancelled := errors.Is(mine, context.Canceled)
	if cancelled {
		j.suspectLostPeers()
	}
	if ln.health.Err() != nil {
		return ln.failure(mine)
	}
	complaint := ln.progress(kindComplaint)
	complaint.Ranks, complaint.Cause, complaint.Why = e.Ranks, e.verdict().Cause, e.text
	switch {
	case cancelled:
		complaint.Ranks, complaint.Cause = nil, ""
	case mine != nil || errors.Is(e, context.Canceled): // The second is line.interrupt.
		complaint.Cause = causeWaited
	}
	ln.send(complaint)
	if cancelled {
		ln.fail(&RankError{Ranks: []int{j.rank}, text: e.text, causes: e.causes})
		j.own.spawn(func() { j.awaitVerdict(complaint) })
	} else {
		j.awaitVerdict(complaint)
	}
	return ln.failure(mine)
}

// awaitVerdict returns when the job has a verdict on this rank's complaint, or this rank closes.
// If none comes within patience, it passes one itself.
func (j *Job) awaitVerdict(complaint record) {
	ln := j.line
	ctx, cancel := context.WithTimeout(j.own.life, patience)
	defer cancel()
	select {
	case <-ln.judged:
	case <-ln.ended:
	case <-j.relay.passed:
	case <-ctx.Done():
	}
	if closed(ln.judged) || j.own.life.Err() != nil {
		return
	}
	verdict := record{Kind: kindVerdict, Ranks: complaint.Ranks, Cause: complaint.Cause}
	verdict.Why = gaveUp(ln.name(j.rank), complaint)
	switch waited := complaint.Cause == causeWaited; {
	case len(complaint.Ranks) == 0:
		verdict.Ranks = []int{j.rank}
	case waited && !ln.withoutHub():
		verdict.Ranks = []int{0}
		verdict.Why = ln.name(0) + " does not answer, and may be stopped; " + verdict.Why
	case waited:
		j.relay.pursue(ctx, complaint)
	}
	j.relay.pass(verdict)
}

// warnOfClose is called before Close ends any link.
func (j *Job) warnOfClose() {
	j.suspectLostPeers()
	ctx, cancel := context.WithTimeout(context.Background(), reportTimeout)
	defer cancel()
	j.line.report(ctx, j.line.progress(kindClosing), j.rank)
}

// warnOfAbort is called before Abort ends any link. The hub needs no word of the abort itself.
func (j *Job) warnOfAbort() {
	j.suspectLostPeers()
	if !j.line.withoutHub() {
		return
	}
	verdict := record{Kind: kindVerdict, Ranks: []int{j.rank}, Cause: causeLost}
	verdict.Why = j.line.name(j.rank) + " was lost: it aborted"
	earlier, failed := errors.AsType[*RankError](j.line.failure(nil))
	if failed {
		verdict = earlier.verdict()
	}
	j.relay.pass(verdict)
}

// reportTimeout bounds the wait for the hub's reply to a report. It is long enough for a verdict
// to reach rank 0, and leaves an endpoint's error within a second of its peer's death.
const reportTimeout = lossPollTimeout + verdictTimeout + 100*time.Millisecond
