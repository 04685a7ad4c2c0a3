package cluster

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
)

// A relay spreads the news of a failure from rank to rank, once rank 0 has closed or while it is
// stopped. Each notice is one record on a link of its own, which the receiver answers with a byte.
// It has no part in a job that does not fail.
type relay struct {
	line         *line
	own, program *peers

	// passed is closed when this rank has passed a verdict on, and failed by it.
	passed chan struct{}

	mu      sync.Mutex
	verdict *record
	excuse  *record // This stands in for any verdict but a deadline's, once a rank has lost a peer.
}

// audience lists the ranks that may notice this one's end: those that it has a link to, and those
// that a collective call would link it to. The second kind joins up the whole job.
func (r *relay) audience() []int {
	self, size := r.line.rank, r.line.size
	ranks := map[int]bool{}
	for distance := 1; distance < size; distance *= 2 {
		ranks[(self+distance)%size] = true
		ranks[(self-distance+size)%size] = true
	}
	for _, linked := range []map[route]link{r.own.linked(), r.program.linked()} {
		for to := range linked {
			ranks[to.rank] = true
		}
	}
	delete(ranks, self)
	return slices.Collect(maps.Keys(ranks))
}

// deliver reports whether a rank has taken a notice before ctx ended.
func (r *relay) deliver(ctx context.Context, rank int, notice record) bool {
	l, err := r.own.dial(ctx, rank)
	if err != nil {
		return false
	}
	defer l.Abort()
	defer context.AfterFunc(ctx, l.Abort)()
	_, err = l.Write(append(r.own.greeting(r.line.rank, rank, noticeLane), notice.encode()...))
	if err != nil {
		return false
	}
	var answer [1]byte
	_, err = io.ReadFull(l, answer[:])
	return err == nil && answer[0] == answerTaken
}

// deliverAll returns when each of the audience has taken a notice or is gone, or ctx has ended.
// It does not wait for the rank that an excuse blames.
func (r *relay) deliverAll(ctx context.Context, notice record) {
	var all sync.WaitGroup
	for _, rank := range r.audience() {
		if notice.Kind != kindExcuse || rank != notice.Ranks[0] {
			all.Go(func() { r.deliver(ctx, rank, notice) })
		}
	}
	all.Wait()
}

// hear takes another rank's notice. It returns within reportTimeout.
func (r *relay) hear(from int, notice record) {
	notice.Ranks = inJob(notice.Ranks, r.line.size)
	switch {
	case len(notice.Ranks) == 0: // A ping asks only for the answer.
	case notice.Kind == kindVerdict:
		r.adopt(notice)
	case notice.Kind == kindExcuse:
		ctx, cancel := context.WithTimeout(r.own.life, reportTimeout)
		defer cancel()
		r.shareExcuse(ctx, notice)
	case notice.Kind == kindComplaint:
		r.answerFor(from, notice)
	}
}

// suspect tells the job whom to blame if it now fails, unless the suspects all answer.
// It does not fail the job, since a suspect may have aborted its endpoint and then closed.
func (r *relay) suspect(ctx context.Context, ranks []int) {
	r.mu.Lock()
	excused := r.excuse != nil
	r.mu.Unlock()
	if excused {
		return // Only the first excuse counts.
	}
	brief, cancel := context.WithTimeout(ctx, reportTimeout/2)
	defer cancel()
	for _, rank := range ranks {
		if !r.deliver(brief, rank, record{Kind: kindPing}) {
			excuse := lostBefore(rank, r.line.rank, r.line.name)
			excuse.Kind = kindExcuse
			r.shareExcuse(ctx, excuse)
			return
		}
	}
}

// shareExcuse keeps the first excuse, and passes it on. Each rank does so before it answers, so
// the whole job has it when the first rank's call returns.
func (r *relay) shareExcuse(ctx context.Context, excuse record) {
	r.mu.Lock()
	first := r.excuse == nil
	if first {
		r.excuse = &excuse
	}
	r.mu.Unlock()
	if first {
		r.deliverAll(ctx, excuse)
	}
}

// pursue hands a complaint to the rank that this one waited for, which may itself be waiting.
// If that takes it, pursue waits for the verdict of the rank at the end of the chain.
func (r *relay) pursue(ctx context.Context, complaint record) {
	brief, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	if r.deliver(brief, complaint.Ranks[0], complaint) {
		select {
		case <-r.passed:
		case <-ctx.Done():
		}
	}
}

// answerFor takes the complaint of a rank that has waited for this one.
func (r *relay) answerFor(from int, complaint record) {
	ln := r.line
	verdict := record{Kind: kindVerdict, Cause: causeWaited}
	switch now := ln.progress(kindAnswer); {
	case now.Inside:
		ln.interrupt()
		return
	case now.Entered < complaint.Entered:
		verdict.Ranks = []int{ln.rank}
		verdict.Why = fmt.Sprintf("%s has not entered %s, which rank %d gave up",
			ln.name(ln.rank), complaint.what(), from)
	default:
		verdict.Ranks = []int{from}
		verdict.Why = gaveUp(ln.name(from), complaint)
	}
	r.adopt(verdict)
}

// pass is adopt that waits until the job has failed, or this rank closes.
func (r *relay) pass(verdict record) {
	r.adopt(verdict)
	select {
	case <-r.passed:
	case <-r.own.life.Done():
	}
	r.line.fail(verdict.failure()) // This counts only if the rank is closing.
}

// adopt makes a verdict the job's, unless the relay has one. This rank's calls fail only when the
// audience knows, since its program may then exit. A stopped rank is told when it runs again.
func (r *relay) adopt(verdict record) {
	r.mu.Lock()
	if r.excuse != nil && verdict.Cause != causeWaited {
		verdict = *r.excuse
		verdict.Kind = kindVerdict
	}
	first := r.verdict == nil
	if first {
		r.verdict = &verdict
	}
	r.mu.Unlock()
	if first {
		r.own.spawn(func() { r.spread(verdict) })
	}
}

func (r *relay) spread(verdict record) {
	r.line.send(verdict) // A hub that was only stopped must come to the same.
	brief, cancel := context.WithTimeout(r.own.life, verdictTimeout)
	defer cancel()
	context.AfterFunc(brief, func() {
		r.line.fail(verdict.failure())
		close(r.passed)
	})
	r.deliverAll(r.own.life, verdict)
	cancel()
	<-r.passed
	r.own.sever()
}
