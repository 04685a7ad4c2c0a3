package cuda

import (
	"cmp"
	"context"
	"fmt"
	"net"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is a stream's queue. One goroutine, which lives while there are steps,
// waits for the GPU to reach each and then makes ordinary calls of package weft. So
// an operation takes nothing from its endpoint until it begins.

// step is one call: it has ops, work or an outcome.
type step struct {
	ctx     context.Context
	ops     []Op
	work    func() error // in the GPU's context
	outcome chan error   // for Sync

	mark  uint64    // where the step has its place in the stream, if it needs one
	chunk mem.Chunk // holds its small sources by then
	parks bool      // the stream's later work has to wait for it
}

func (s *Stream) add(ctx context.Context, st *step) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	idle, err := s.awaitRoom(ctx, st)
	switch {
	case err != nil:
		return err
	case st.work != nil && (idle || s.parks):
		err = s.give(st)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.err = cmp.Or(s.err, err)
		return err
	case s.parks:
		if err := s.place(st); err != nil {
			return err
		}
	}
	s.mu.Lock()
	if s.steps = append(s.steps, st); !s.working {
		s.working = true
		s.worker.Go(s.work)
	}
	if s.mu.Unlock(); st.parks {
		return s.park(ctx, st)
	}
	return nil
}

// place gives st its mark. The stream itself copies st's small sources to the
// host just before, which saves their operations a second trip to the GPU.
func (s *Stream) place(st *step) (err error) {
	var moves []mem.Move
	used := 0
	for i := range st.ops {
		op := &st.ops[i]
		src, n := mem.Buffer(op.buf), op.buf.Len()
		if !op.reads || !src.OnDevice() || n > min(wire.MaxEager, mem.ChunkSize-used) ||
			src.Allocation().Device != s.device || src.Allocation().Freed.Load() {
			continue
		}
		if st.chunk.Host == nil {
			if st.chunk, err = s.device.Chunk(); err != nil {
				return err
			}
		}
		moves = append(moves, mem.Move{Dst: st.chunk.Address + uintptr(used), Src: src.Address(), Len: n})
		op.buf, used = weft.Bytes(st.chunk.Host[used:][:n]), used+n
	}
	// Such a source is free again at the mark, so later work has nothing to wait for.
	st.parks = s.parks && len(moves) < len(st.ops)
	if st.mark, err = s.gpu.Mark(moves); err != nil {
		s.freeChunk(st)
	}
	return err
}

func (s *Stream) freeChunk(st *step) {
	if st.chunk.Host != nil {
		s.gpu.FreeChunk(st.chunk, st.mark)
		st.chunk = mem.Chunk{}
	}
}

// awaitRoom reports whether the stream has no worker.
func (s *Stream) awaitRoom(ctx context.Context, st *step) (idle bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case s.closed:
			return false, net.ErrClosed
		case s.err != nil && st.outcome == nil:
			return false, fmt.Errorf("it has failed, and Sync has yet to say so: %w", s.err)
		case len(s.steps) < s.limit:
			return !s.working, nil
		}
		roomy := s.room()
		s.mu.Unlock()
		select {
		case <-roomy:
		case <-ctx.Done():
			err = fmt.Errorf("it holds %d calls already: %w", s.limit, ctx.Err())
		}
		if s.mu.Lock(); err != nil {
			return false, err
		}
	}
}

func (s *Stream) room() <-chan struct{} {
	if s.roomy == nil {
		s.roomy = make(chan struct{})
	}
	return s.roomy
}

func (s *Stream) makeRoom() {
	if s.roomy != nil {
		close(s.roomy)
		s.roomy = nil
	}
}

// park returns when the caller's later work is sure to follow st, the last step.
func (s *Stream) park(ctx context.Context, st *step) error {
	for {
		s.mu.Lock()
		roomy, end := s.room(), s.end
		s.mu.Unlock()
		retry, err := s.gpu.Park(st.mark, func() { end(gpu.ErrStalled) })
		if err != nil {
			end(err)
		}
		if retry == nil {
			return err
		}
		select {
		case <-retry:
		case <-roomy:
		case <-ctx.Done():
			return fmt.Errorf("it may not park, so the call waited for its operations (see WrapStream): %w", ctx.Err())
		}
	}
}

func (s *Stream) give(st *step) error {
	if !s.parks {
		s.dirty = true
	}
	return s.device.Do(st.work)
}

func (s *Stream) work() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.steps) > 0 {
		st, life, failed := s.steps[0], s.life, s.err
		s.mu.Unlock()
		if failed == nil {
			failed = context.Cause(life)
		}
		switch {
		case st.outcome != nil:
			s.report(life, st)
			failed = nil
		case failed != nil:
		case st.work != nil:
			failed = s.give(st)
		default:
			failed = s.run(life, st)
		}
		if s.mu.Lock(); st.parks {
			s.gpu.Release(st.mark)
		}
		s.freeChunk(st)
		s.err, s.steps[0], s.steps = cmp.Or(s.err, failed), nil, s.steps[1:]
		// Waking the caller costs as much as a step, so that waits for a good deal of room.
		if len(s.steps) <= s.limit/2 {
			s.makeRoom()
		}
	}
	s.joint.free()
	s.working = false
}

// run waits for the stream to reach st, and performs its operations.
func (s *Stream) run(life context.Context, st *step) error {
	ctx := s.joint.of(st.ctx, life)
	err := s.reach(ctx, st)
	if err == nil {
		err = perform(ctx, st.ops)
	}
	if err != nil && life.Err() != nil {
		return context.Cause(life)
	}
	return err
}

// joint is a context that ends with either of two. Steps in a row mostly have the
// same one, and making it takes a twentieth of a step's time.
type joint struct {
	ctx        context.Context
	step, life <-chan struct{} // their Done
	cancel     context.CancelFunc
	forget     func() bool
}

func (j *joint) of(step, life context.Context) context.Context {
	if j.ctx == nil || j.step != step.Done() || j.life != life.Done() {
		j.free()
		j.ctx, j.cancel = context.WithCancel(step)
		j.step, j.life, j.forget = step.Done(), life.Done(), context.AfterFunc(life, j.cancel)
	}
	return j.ctx
}

func (j *joint) free() {
	if j.ctx != nil {
		j.forget()
		j.cancel()
	}
	*j = joint{}
}

func (s *Stream) reach(ctx context.Context, st *step) (err error) {
	if !s.parks {
		if !s.dirty {
			return ctx.Err()
		}
		if err = s.place(st); err != nil {
			return err
		}
	}
	if err = s.gpu.Await(ctx, st.mark); err != nil {
		return fmt.Errorf("its earlier work has not finished: %w", err)
	}
	s.dirty = false
	return ctx.Err()
}

// report gives Sync the stream's error once the GPU is done, unless Sync has gone.
func (s *Stream) report(life context.Context, st *step) {
	s.mu.Lock()
	if !s.closed && life.Err() != nil {
		s.err = cmp.Or(s.err, context.Cause(life))
		s.life, s.end = context.WithCancelCause(context.Background())
		life = s.life
	}
	s.mu.Unlock()
	// After Sync, and so before it too, the caller of AdoptStream may give work directly.
	s.dirty = true
	waitErr := s.run(life, st)
	s.dirty = true

	s.mu.Lock()
	failed := s.err
	s.err = nil
	s.mu.Unlock()
	if st.ctx.Err() == nil {
		select {
		case st.outcome <- cmp.Or(failed, waitErr):
			return
		case <-st.ctx.Done():
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = cmp.Or(failed, s.err)
}
