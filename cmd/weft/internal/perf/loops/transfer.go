package loops

import (
	"cmp"
	"context"
	"math"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// transfers runs the streams of puts and gets, with a passive server.
//
// To verify, each slot of the window has a place of its own in the region, and
// the two sides meet once a window: the server checks what was put, or writes
// what is to be got.
type transfers struct {
	oneSided
	op     operation
	places []int          // These are the offsets of an iteration's blocks in this side's buffer or slot.
	blocks [][]weft.Block // These are the blocks of each slot.
}

// signalSpace keeps the signal's word off the cache lines of the data.
const signalSpace = 4096

func openTransfers(ctx context.Context, w *worker) (loop, error) {
	t := &transfers{oneSided: oneSided{w}, places: w.scatter(regionPlaces)}
	// The operations stay in this function. If a helper that returned them were inlined, the compiler
	// would not inline their calls to Weft.
	switch w.Spec.Family {
	case perf.Get:
		t.op = func(ctx context.Context, r *weft.Request, slot int) error {
			switch blocks := t.blocks[slot]; {
			case w.Spec.Batch && r == nil:
				return w.remote.GetBatch(ctx, blocks)
			case w.Spec.Batch:
				return w.remote.StartGetBatch(r, blocks)
			case r == nil:
				return w.remote.Get(ctx, blocks[0].Offset, blocks[0].Buffer)
			default:
				return w.remote.StartGet(r, blocks[0].Offset, blocks[0].Buffer)
			}
		}
	case perf.Signal:
		t.op = func(ctx context.Context, r *weft.Request, slot int) error {
			b, count := t.blocks[slot][0], weft.Signal{Value: 1, Add: true}
			if r == nil {
				return w.remote.PutSignal(ctx, b.Offset, b.Buffer, count)
			}
			return w.remote.StartPutSignal(r, b.Offset, b.Buffer, count)
		}
	default:
		t.op = func(ctx context.Context, r *weft.Request, slot int) error {
			switch blocks := t.blocks[slot]; {
			case w.Spec.Batch && r == nil:
				return w.remote.PutBatch(ctx, blocks)
			case w.Spec.Batch:
				return w.remote.StartPutBatch(r, blocks)
			case r == nil:
				return w.remote.Put(ctx, blocks[0].Offset, blocks[0].Buffer)
			default:
				return w.remote.StartPut(r, blocks[0].Offset, blocks[0].Buffer)
			}
		}
	}
	if w.client {
		theirs := t.places
		t.places = w.scatter(localPlaces)
		for slot, buf := range w.bufs {
			if slot >= w.Buffers() {
				t.blocks = append(t.blocks, t.blocks[0])
				continue
			}
			blocks := make([]weft.Block, w.Blocks)
			for i, at := range t.places {
				blocks[i] = weft.Block{Offset: t.offset(slot) + theirs[i], Buffer: buf.slice(at, at+w.Size)}
			}
			t.blocks = append(t.blocks, blocks)
		}
	}
	return t, w.shareRegion(ctx, t.offset(w.Buffers()))
}

func (t *transfers) offset(slot int) int { return signalSpace + slot*t.Span() }

func (t *transfers) round(ctx context.Context, m *meter) error {
	if !t.Verify {
		if err := t.runWindow(ctx, m, math.MaxInt64, t.op); err != nil {
			return err
		}
		return t.remote.Flush(ctx)
	}
	for m.more() {
		if err := t.verifyWindow(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

func (t *transfers) verifyWindow(ctx context.Context, m *meter) (err error) {
	first, before := m.iterations, t.out
	planned := min(int64(t.Window), m.limit-first)
	if t.Spec.Family == perf.Get {
		err = t.confirm(ctx, planned)
	} else {
		for _, buf := range t.bufs[:planned] {
			err = cmp.Or(err, t.fillBlocks(buf, 0))
		}
	}
	if err == nil {
		err = t.runWindow(ctx, m, first+planned, t.op)
	}
	if err != nil {
		return err
	}
	made := m.iterations - first // This is fewer than planned if the time ran out.
	if t.Spec.Family == perf.Get {
		for _, buf := range t.bufs[:made] {
			if err := t.checkBlocks(buf, 0); err != nil {
				return err
			}
		}
		t.in.skip((planned - made) * int64(t.Blocks))
		return nil
	}
	t.out = before
	t.out.skip(made * int64(t.Blocks))
	if t.Spec.Family != perf.Signal {
		if err := t.remote.Flush(ctx); err != nil {
			return err
		}
	}
	return t.confirm(ctx, made)
}

// fillBlocks and checkBlocks write and verify the blocks of one iteration, whose span begins at start
// in buf.
func (t *transfers) fillBlocks(buf *buffer, start int) error {
	for _, at := range t.places {
		t.out.fill(buf.host[start+at:][:t.Size])
	}
	return buf.store(start, start+t.Span())
}

func (t *transfers) checkBlocks(buf *buffer, start int) error {
	err := buf.load(start, start+t.Span())
	for i := 0; i < len(t.places) && err == nil; i++ {
		err = t.in.check(buf.host[start+t.places[i]:][:t.Size])
	}
	return err
}

func (t *transfers) serve(ctx context.Context) error {
	if !t.Verify {
		return passive(ctx)
	}
	signalled := weft.Condition{Is: weft.GreaterOrEqual, From: t.ep}
	return t.serveConfirms(ctx, func(count int64) (int64, error) {
		count = min(max(count, 0), int64(t.Window))
		signalled.Value += uint64(count)
		if t.Spec.Family == perf.Signal {
			if _, err := t.region.WaitUntil(ctx, 0, signalled); err != nil {
				return 0, err
			}
		}
		visit := t.checkBlocks
		if t.Spec.Family == perf.Get {
			visit = t.fillBlocks
		}
		for slot := range int(count) {
			if err := visit(t.target, t.offset(slot)); err != nil {
				return 0, err
			}
		}
		return count, nil
	})
}
