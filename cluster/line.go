package cluster

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// patience is how long a rank that has complained waits for the verdict. One of its own then takes
// up to verdictTimeout to pass on.
const patience = pollTimeout + verdictTimeout + time.Second

// leaveTimeout is how long a rank waits for the hub to take its last record.
const leaveTimeout = time.Second

// A line is a rank's connection to the hub, and what it knows of the job's health.
type line struct {
	link    link
	rank    int
	size    int
	writing sync.Mutex

	// job and table are set before seated is closed.
	job    string
	table  table
	seated chan struct{}

	// health ends with a *RankError when the job fails, or with net.ErrClosed.
	health context.Context
	fail   context.CancelCauseFunc

	// calling ends with health, or by interrupt, which has the collective call under way given up.
	calling   context.Context
	interrupt context.CancelFunc

	judged chan struct{} // closed when the line has brought a verdict, or rank 0 is lost
	ended  chan struct{}

	heard  atomic.Bool // the hub has sent something
	inside atomic.Bool // the latest call has not returned

	// unanswered is set from a report that has timed out until the hub next sends anything.
	unanswered atomic.Bool

	mu      sync.Mutex
	entered uint64
	call    call
	hubLeft *record
	cleared map[int]chan struct{} // by the rank that a report is about
}

func startLine(l link, hello record) *line {
	ln := &line{
		link: l, rank: hello.Rank, size: hello.Size, cleared: map[int]chan struct{}{},
		seated: make(chan struct{}), judged: make(chan struct{}), ended: make(chan struct{}),
	}
	ln.health, ln.fail = context.WithCancelCause(context.Background())
	ln.calling, ln.interrupt = context.WithCancel(ln.health)
	ln.send(hello)
	go ln.read()
	return ln
}

// send leaves any error for read to meet. A rank writes little, so it does not wait.
func (ln *line) send(r record) {
	ln.writing.Lock()
	defer ln.writing.Unlock()
	_, _ = ln.link.Write(r.encode())
}

// progress returns a record that says how far this rank has come.
func (ln *line) progress(kind string) record {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return record{Kind: kind, Entered: ln.entered, Call: ln.call, Inside: ln.inside.Load()}
}

func (ln *line) read() {
	defer close(ln.ended)
	var excuse record // the verdict if rank 0 is lost, when that would only follow another loss
	for {
		r, err := readRecord(ln.link, maxFromHub)
		if err == nil {
			ln.heard.Store(true)
			ln.unanswered.Store(false)
		}
		if err == nil && r.Kind == kindTable && ln.table.starts == nil {
			ln.table, err = unpackTable(r.Table, ln.size)
			if err == nil {
				ln.job = r.Job
				close(ln.seated)
			}
		}
		switch {
		case err != nil && len(excuse.Ranks) > 0:
			ln.judge(excuse)
			return
		case err != nil:
			ln.judge(record{Ranks: []int{0}, Cause: causeLost, Why: lossOf(ln.name(0), err)})
			return
		case r.Kind == kindPoll:
			ln.send(ln.progress(kindAnswer))
		case r.Kind == kindPing:
			ln.send(record{Kind: kindPong})
		case r.Kind == kindCleared:
			ln.clear(r.Rank)
		case r.Kind == kindExcuse:
			excuse = r
		case r.Kind == kindVerdict:
			ln.judge(r)
		case r.Kind == kindLeave:
			ln.mu.Lock()
			defer ln.mu.Unlock()
			if !closed(ln.judged) {
				ln.hubLeft = &r
			}
			ln.review()
			return
		}
	}
}

// judge fails the job by a verdict that every rank's line brings. It is for the reader, or under mu.
func (ln *line) judge(verdict record) {
	verdict.Ranks = inJob(verdict.Ranks, ln.size)
	ln.fail(verdict.failure())
	if !closed(ln.judged) {
		close(ln.judged)
	}
}

// report sends a record about some ranks, and waits until the hub has cleared them all or
// passed a verdict, the line has ended, or ctx has. It does not wait for a hub that has left the
// last report unanswered, or a rank that has lost many peers would wait once for each.
func (ln *line) report(ctx context.Context, r record, about ...int) {
	var replies []chan struct{}
	ln.mu.Lock()
	for _, rank := range about {
		if ln.cleared[rank] == nil {
			ln.cleared[rank] = make(chan struct{})
		}
		replies = append(replies, ln.cleared[rank])
	}
	ln.mu.Unlock()
	ln.send(r)
	if ln.unanswered.Load() {
		return
	}
	for _, reply := range replies {
		select {
		case <-reply:
		case <-ln.judged:
		case <-ln.ended:
		case <-ctx.Done():
			ln.unanswered.Store(true)
		}
	}
}

// suspect reports a rank whose link is lost to the hub alone. It returns within reportTimeout.
func (ln *line) suspect(rank int) {
	if ln.health.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ln.health, reportTimeout)
	defer cancel()
	ln.report(ctx, record{Kind: kindSuspect, Ranks: []int{rank}}, rank)
}

func (ln *line) clear(rank int) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	reply := ln.cleared[rank]
	if reply != nil {
		close(reply)
		delete(ln.cleared, rank)
	}
}

// withoutHub reports whether rank 0 has closed before the job had a verdict.
func (ln *line) withoutHub() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.hubLeft != nil
}

// name is for the reader, and for others once the line is seated.
func (ln *line) name(rank int) string { return nameRanks([]int{rank}, ln.table.host) }

// review draws what follows from rank 0's having left, under mu.
func (ln *line) review() {
	if ln.hubLeft != nil && (ln.entered > ln.hubLeft.Entered || ln.table.starts == nil) {
		ln.judge(*ln.hubLeft)
	}
}

// enter counts a collective call, unless the job has failed.
func (ln *line) enter(c call) error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.health.Err() == nil {
		ln.entered, ln.call = ln.entered+1, c
		ln.inside.Store(true)
		ln.review()
	}
	return ln.failure(nil)
}

// failure returns why the job has failed, or nil. mine is the error of the caller's context.
func (ln *line) failure(mine error) error {
	if ln.health.Err() == nil {
		return nil
	}
	if e, ok := errors.AsType[*RankError](context.Cause(ln.health)); ok {
		return e.with(mine)
	}
	return net.ErrClosed
}

// awaitTable returns when the line has the table, has ended or has failed, or after patience.
func (ln *line) awaitTable() {
	limit := time.NewTimer(patience)
	defer limit.Stop()
	select {
	case <-ln.health.Done():
	case <-ln.ended:
	case <-ln.seated:
	case <-limit.C:
	}
}

// either returns a context that ends with the caller's or with the job's.
func either(caller, job context.Context) (_ context.Context, stop func()) {
	if caller.Done() == nil {
		return job, func() {}
	}
	both, cancel := context.WithCancel(caller)
	unhook := context.AfterFunc(job, cancel)
	return both, func() { unhook(); cancel() }
}
