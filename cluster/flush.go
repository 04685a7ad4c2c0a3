package cluster

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
)

// A writeTracker knows at which ranks this rank's writes to symmetric regions may not have landed yet, so that
// a flush or a fence involves only those ranks.
type writeTracker struct {
	mu     sync.Mutex
	byRank map[int]*peerWrites
	list   atomic.Pointer[[]*peerWrites] // The values of byRank, for readers without the lock. It only grows.
}

// peerWrites counts this rank's writes to one rank.
type peerWrites struct {
	rank int
	ep   *weft.Endpoint

	// writes counts the writes whose calls have returned, and flushed counts those that are known to have
	// landed.
	writes, flushed atomic.Uint64

	// untracked is set once the program has a weft.Remote for the rank, since writes through it are not
	// counted.
	untracked atomic.Bool
}

// forRank returns the counts for a rank, and creates them at the first use.
func (t *writeTracker) forRank(rank int, ep *weft.Endpoint) *peerWrites {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := t.byRank[rank]
	if w == nil {
		if t.byRank == nil {
			t.byRank = map[int]*peerWrites{}
		}
		w = &peerWrites{rank: rank, ep: ep}
		all := append(t.all(), w)
		t.byRank[rank] = w
		t.list.Store(&all)
	}
	return w
}

func (t *writeTracker) all() []*peerWrites {
	if all := t.list.Load(); all != nil {
		return *all
	}
	return nil
}

// pending reports whether a write to the rank may still be under way.
func (w *peerWrites) pending() bool { return w.untracked.Load() || w.writes.Load() > w.flushed.Load() }

func (w *peerWrites) flush(ctx context.Context) error {
	writes := w.writes.Load()
	if err := w.ep.Flush(ctx); err != nil {
		return err
	}
	w.flushed.Store(writes) // A slower flush may lower the count again, which only costs an extra flush.
	return nil
}

// maxFlushes is how many endpoints are flushed at once.
const maxFlushes = 64

// flush flushes every rank with pending writes. If some fail, it returns the first of them and its error.
func (t *writeTracker) flush(ctx context.Context) (rank int, err error) {
	var pending []*peerWrites
	for _, w := range t.all() {
		if w.pending() {
			pending = append(pending, w)
		}
	}
	if len(pending) == 0 {
		return 0, nil
	}
	return flushAll(ctx, pending)
}

// flushAll flushes the last rank on the caller's goroutine, so that a flush of one rank starts no goroutine.
func flushAll(ctx context.Context, pending []*peerWrites) (rank int, err error) {
	errs := make([]error, len(pending))
	last := len(pending) - 1
	var group errgroup.Group
	group.SetLimit(maxFlushes - 1)
	for i, w := range pending[:last] {
		group.Go(func() error {
			errs[i] = w.flush(ctx)
			return errs[i]
		})
	}
	errs[last] = pending[last].flush(ctx)
	_ = group.Wait() // The error to return is the first by position, and not by time.
	for i, err := range errs {
		if err != nil {
			return pending[i].rank, err
		}
	}
	return 0, nil
}

// Fence is weft.Endpoint.Fence for the symmetric regions of every rank: at each, the
// operations whose calls have returned take effect before any that begins later.
func (j *Job) Fence(ctx context.Context) error {
	for _, w := range j.written.all() {
		if !w.pending() {
			continue
		}
		if err := w.ep.Fence(ctx); err != nil {
			return failed("fence", j.explain(w.rank, err))
		}
	}
	return nil
}

// Flush returns when every operation on a symmetric region whose call had returned has taken
// effect. Only this orders them with operations on another rank, or with the program's messages.
func (j *Job) Flush(ctx context.Context) error {
	if rank, err := j.written.flush(ctx); err != nil {
		return failed("flush", j.explain(rank, err))
	}
	return nil
}
