package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft"
)

// patience is how long a rank that has complained waits for the verdict.
const patience = pollTimeout + verdictTimeout + 3*time.Second/2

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

	// stranded is closed if this rank has given a call up and no verdict will tell the others.
	stranded chan struct{}
	ended    chan struct{}

	heard  atomic.Bool // the hub has sent something
	inside atomic.Bool // the latest call has not returned

	mu       sync.Mutex
	entered  uint64
	call     call
	hubLeft  *record
	gaveUp   bool
	noAppeal bool // the line has ended with no verdict
}

func startLine(l link, hello record) *line {
	ln := &line{link: l, rank: hello.Rank, size: hello.Size, seated: make(chan struct{}), stranded: make(chan struct{}), ended: make(chan struct{})}
	ln.health, ln.fail = context.WithCancelCause(context.Background())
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
	for judged := false; ; {
		r, err := readRecord(ln.link, maxFromHub)
		if err == nil {
			ln.heard.Store(true)
		}
		if err == nil && r.Kind == kindTable && ln.table.starts == nil {
			if ln.table, err = unpackTable(r.Table, ln.size); err == nil {
				ln.job = r.Job
				close(ln.seated)
			}
		}
		switch {
		case err != nil:
			ln.fail(record{Ranks: []int{0}, Cause: causeLost, Why: lossOf(ln.name(0), err)}.failure())
			return
		case r.Kind == kindPoll:
			ln.answer()
		case r.Kind == kindVerdict:
			judged = true
			r.Ranks = slices.DeleteFunc(r.Ranks, func(rank int) bool { return rank < 0 || rank >= ln.size })
			slices.Sort(r.Ranks)
			ln.fail(r.failure())
		case r.Kind == kindLeave:
			ln.mu.Lock()
			defer ln.mu.Unlock()
			ln.hubLeft, ln.noAppeal = &r, !judged
			ln.review()
			return
		}
	}
}

// answer replies to a poll. A rank that is closing ends its links before it takes leave, which may
// be what the complaint is about. So it lets its leave be the answer, unless that is slow to come.
func (ln *line) answer() {
	if context.Cause(ln.health) != net.ErrClosed { //nolint:errorlint // a *RankError may wrap it
		ln.send(ln.progress(kindAnswer))
		return
	}
	go func() {
		select {
		case <-ln.ended:
		case <-time.After(pollTimeout / 2):
			ln.send(ln.progress(kindAnswer))
		}
	}()
}

// name is for the reader, and for others once the line is seated.
func (ln *line) name(rank int) string { return nameRanks([]int{rank}, ln.table.host) }

// review draws what follows from rank 0's having left, under mu.
func (ln *line) review() {
	if ln.hubLeft != nil && (ln.entered > ln.hubLeft.Entered || ln.table.starts == nil) {
		why := fmt.Sprintf("%s has left without entering the job's collective call %d", ln.name(0), ln.hubLeft.Entered+1)
		ln.fail(record{Ranks: []int{0}, Cause: causeLeft, Why: why}.failure())
	} else if ln.gaveUp && ln.noAppeal {
		ln.noAppeal = false
		close(ln.stranded)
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

// giveUp fails the job for a call that met the error e, and returns the verdict. If none comes, or
// the caller has cancelled and so wants no wait, that is e. One that cancels is itself to blame.
func (ln *line) giveUp(ctx context.Context, e *RankError) error {
	mine := ctx.Err()
	if ln.health.Err() != nil {
		return ln.failure(mine)
	}
	r := ln.progress(kindComplaint)
	r.Ranks, r.Why = e.Ranks, e.text
	switch {
	case errors.Is(mine, context.Canceled):
		r.Ranks, e = nil, &RankError{Ranks: []int{ln.rank}, text: e.text, causes: e.causes}
	case mine != nil:
		r.Cause = causeWaited
	case errors.Is(e, weft.ErrPeerLost):
		r.Cause = causeLost
	case errors.Is(e, io.EOF):
		r.Cause = causeLeft
	}
	if ln.send(r); !errors.Is(mine, context.Canceled) && !ln.await(nil) {
		e = &RankError{Ranks: e.Ranks, text: e.text + "; " + ln.name(0) + " does not answer, and may be stopped", causes: e.causes}
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.gaveUp = ln.health.Err() == nil
	ln.fail(e)
	ln.review()
	return ln.failure(mine)
}

// await reports whether the job fails, the line ends or other is closed, within patience.
func (ln *line) await(other <-chan struct{}) bool {
	limit := time.NewTimer(patience)
	defer limit.Stop()
	select {
	case <-ln.health.Done():
	case <-ln.ended:
	case <-other:
	case <-limit.C:
		return false
	}
	return true
}

// watch returns a context that also ends when the job fails.
func (ln *line) watch(ctx context.Context) (_ context.Context, stop func()) {
	if ctx.Done() == nil {
		return ln.health, func() {}
	}
	both, cancel := context.WithCancel(ctx)
	unhook := context.AfterFunc(ln.health, cancel)
	return both, func() { unhook(); cancel() }
}
