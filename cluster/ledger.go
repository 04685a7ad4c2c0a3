package cluster

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft"
)

// A ledger knows the ranks that may not yet have this one's writes, so that a flush asks only those.
type ledger struct {
	mu       sync.Mutex
	byRank   map[int]*account
	accounts atomic.Pointer[[]*account] // only ever appended to
}

type account struct {
	rank int
	ep   *weft.Endpoint

	// writes counts those whose calls have returned, and flushed those of them that have landed.
	writes, flushed atomic.Uint64

	// open is set once the program has a weft.Remote, whose writes nobody counts.
	open atomic.Bool
}

func (l *ledger) account(rank int, ep *weft.Endpoint) *account {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.byRank[rank]
	if a == nil {
		if l.byRank == nil {
			l.byRank = map[int]*account{}
		}
		a = &account{rank: rank, ep: ep}
		all := append(l.all(), a)
		l.byRank[rank] = a
		l.accounts.Store(&all)
	}
	return a
}

func (l *ledger) all() []*account {
	if all := l.accounts.Load(); all != nil {
		return *all
	}
	return nil
}

func (a *account) due() bool { return a.open.Load() || a.writes.Load() > a.flushed.Load() }

func (a *account) flush(ctx context.Context) error {
	writes := a.writes.Load()
	if err := a.ep.Flush(ctx); err != nil {
		return err
	}
	a.flushed.Store(writes) // a slower flush may set it back, which only costs another
	return nil
}

// maxFlushes is how many round trips of a flush overlap.
const maxFlushes = 64

// flush returns the first rank that fails.
func (l *ledger) flush(ctx context.Context) (rank int, err error) {
	var due []*account
	for _, a := range l.all() {
		if a.due() {
			due = append(due, a)
		}
	}
	if len(due) == 0 {
		return 0, nil
	}
	return flushAll(ctx, due)
}

func flushAll(ctx context.Context, due []*account) (rank int, err error) {
	errs := make([]error, len(due))
	var next atomic.Int64
	work := func() {
		for i := int(next.Add(1)) - 1; i < len(due); i = int(next.Add(1)) - 1 {
			errs[i] = due[i].flush(ctx)
		}
	}
	var helpers sync.WaitGroup
	for range min(len(due), maxFlushes) - 1 {
		helpers.Go(work)
	}
	work()
	helpers.Wait()
	for i, err := range errs {
		if err != nil {
			return due[i].rank, err
		}
	}
	return 0, nil
}

// Fence is weft.Endpoint.Fence for the symmetric regions of every rank: at each, the
// operations whose calls have returned take effect before any that begins later.
func (j *Job) Fence(ctx context.Context) error {
	for _, a := range j.written.all() {
		if !a.due() {
			continue
		}
		if err := a.ep.Fence(ctx); err != nil {
			return fmt.Errorf("cluster: fence: %w", j.explain(a.rank, err))
		}
	}
	return nil
}

// Flush returns when every operation on a symmetric region whose call had returned has taken
// effect. Only this orders them with operations on another rank, or with the program's messages.
func (j *Job) Flush(ctx context.Context) error {
	if rank, err := j.written.flush(ctx); err != nil {
		return fmt.Errorf("cluster: flush: %w", j.explain(rank, err))
	}
	return nil
}
