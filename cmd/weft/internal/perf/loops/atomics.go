package loops

import (
	"context"
	"fmt"
	"math"

	"github.com/weftcomm/weft"
)

// atomics runs the tests of atomic operations. Each operation leaves the number of operations so far
// in the target word, so every fetched value, and the final one, can be verified.
type atomics struct {
	oneSided
	made    uint64
	mask    uint64
	results []uint64 // Each slot of the window has a place for its fetched value.
}

func openAtomics(ctx context.Context, w *worker) (loop, error) {
	a := &atomics{oneSided: oneSided{w}, mask: math.MaxUint64 >> (64 - 8*w.Size), results: make([]uint64, w.Window)}
	return a, w.shareRegion(ctx, w.Size)
}

func (a *atomics) operate(ctx context.Context, r *weft.Request, slot int) error {
	want := a.made & a.mask
	a.made++
	op := weft.Atomic{Op: a.Spec.Atomic, Size: a.Size, Value: a.made & a.mask, Compare: want}
	if op.Op == weft.AtomicAdd {
		op.Value = 1
	}
	switch {
	case r != nil && a.Spec.Fetches:
		return a.remote.StartAtomic(r, 0, op, &a.results[slot])
	case r != nil:
		return a.remote.StartAtomic(r, 0, op, nil)
	case !a.Spec.Fetches:
		return a.remote.Atomic(ctx, 0, op)
	}
	old, err := a.remote.FetchAtomic(ctx, 0, op)
	if a.Verify && err == nil && old != want {
		return fmt.Errorf("verification failed: operation %d fetched %d, not %d", a.made, old, want)
	}
	return err
}

func (a *atomics) round(ctx context.Context, m *meter) error {
	if err := a.runWindow(ctx, m, math.MaxInt64, a.operate); err != nil {
		return err
	}
	if err := a.remote.Flush(ctx); err != nil || !a.Verify {
		return err
	}
	return a.confirm(ctx, int64(a.made&a.mask))
}

func (a *atomics) serve(ctx context.Context) error {
	if !a.Verify {
		return passive(ctx)
	}
	return a.serveConfirms(ctx, func(int64) (int64, error) {
		word, err := a.region.Atomic(0, weft.Atomic{Op: weft.AtomicOr, Size: a.Size})
		return int64(word), err
	})
}
