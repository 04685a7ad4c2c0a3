package cuda

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is a stream's queue. One goroutine, which lives while there are steps,
// waits for the GPU to reach each and then makes ordinary calls of package weft. So
// an operation takes nothing from its endpoint until it begins.

// step is one call: it has ops or work, or is a Sync.
type step struct {
	ctx     context.Context
	ops     []Op
	work    func() error
	outcome chan error
	failed  error // to place a Sync

	since   time.Duration // when it was added
	reached atomic.Bool   // its operations may begin

	mark  uint64    // where the step has its place in the stream, if it needs one
	chunk mem.Chunk // holds its small sources by then

	// lease ends before the stream is released early. Its operations may then be
	// unable to take their node's lock, and must still send no later contents.
	lease mem.Lease
	cause error // of that; under the lock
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
		// A Sync must wait for the operations ahead of it even so.
		st.failed = s.place(st)
		if st.failed != nil && st.outcome == nil {
			return st.failed
		}
	}
	st.since = sys.Now()
	s.mu.Lock()
	s.steps = append(s.steps, st)
	if !s.working {
		s.working = true
		s.worker.Go(s.work)
	}
	s.mu.Unlock()
	if s.parks && st.ops != nil {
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
			src.Allocation().Device != s.device || src.Allocation().Verify() != nil {
			if s.parks && src.IsCUDA() {
				op.buf = weft.Buffer(src.Alias(&st.lease))
			}
			continue
		}
		if st.chunk.Host == nil {
			st.chunk, err = s.device.Chunk()
			if err != nil {
				return err
			}
		}
		moves = append(moves, mem.Move{Dst: st.chunk.Address + uintptr(used), Src: src.Address(), Len: n})
		op.buf, used = weft.Bytes(st.chunk.Host[used:][:n]), used+n
	}
	st.mark, err = s.gpu.Mark(moves)
	if err != nil {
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
		s.mu.Lock()
		if err != nil {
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
		roomy := s.room()
		s.mu.Unlock()
		retry, err := s.gpu.Park(st.mark, func() { s.abandon(gpu.ErrStalled) })
		if err != nil {
			s.abandon(err)
		}
		if retry == nil {
			return err
		}
		select {
		case <-retry:
		case <-roomy:
		case <-ctx.Done():
			err := fmt.Errorf("it may not park, so the call waited for its operations (see WrapStream): %w", ctx.Err())
			s.abandon(err)
			return err
		}
	}
}

// abandon fails a stream whose later work may not wait for its operations.
func (s *Stream) abandon(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = cmp.Or(s.err, cause)
	s.end(cause)
	for _, st := range s.steps {
		st.cause = cause
		st.lease.End()
	}
}

func (s *Stream) give(st *step) error {
	if !s.parks {
		s.dirty = true
	}
	return st.work()
}

func (s *Stream) work() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.steps) > 0 {
		st := s.steps[0]
		if st.outcome != nil && !s.closed && s.life.Err() != nil {
			s.life, s.end = context.WithCancelCause(context.Background())
		}
		if st.outcome == nil { // a Sync ahead of it has taken the stream's error
			s.err = cmp.Or(s.err, st.cause)
		}
		life, failed := s.life, s.err
		s.mu.Unlock()
		err := s.take(life, st, failed != nil)
		s.mu.Lock()
		if st.outcome == nil {
			s.err = cmp.Or(s.err, err)
		} else if st.ctx.Err() == nil {
			st.outcome <- cmp.Or(s.err, st.failed, err)
			s.err = nil
		}
		// Waking the caller costs as much as a step, so that waits for a good deal of room.
		s.steps[0], s.steps = nil, s.steps[1:]
		if len(s.steps) <= s.limit/2 {
			s.makeRoom()
		}
	}
	s.joint.free()
	s.working = false
}

// take does a step, or after a failure only lets the stream past it.
func (s *Stream) take(life context.Context, st *step, failed bool) (err error) {
	switch {
	case st.outcome != nil:
		// Up to the first Enqueue and after Sync, the caller of AdoptStream may give work directly.
		s.dirty = true
		err = s.run(life, st)
		s.dirty = true
	case failed || life.Err() != nil:
		err = context.Cause(life)
	case st.work != nil:
		err = s.give(st)
	default:
		err = s.run(life, st)
	}
	if s.parks && st.ops != nil {
		s.gpu.Release(st.mark)
	}
	s.freeChunk(st)
	return err
}

// awaitOutcome waits for a Sync's step. One that is given up leaves the queue.
func (s *Stream) awaitOutcome(st *step) error {
	select {
	case err := <-st.outcome:
		s.mu.Lock() // the worker lets go of this once it has ended or gone on
		defer s.mu.Unlock()
		return err
	case <-st.ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(st.outcome) > 0 {
		return <-st.outcome
	}
	if i := slices.Index(s.steps, st); i > 0 {
		s.steps = slices.Delete(s.steps, i, i+1)
		s.makeRoom()
	}
	return st.ctx.Err()
}

// run waits for the stream to reach st, and performs its operations.
func (s *Stream) run(life context.Context, st *step) error {
	ctx := s.joint.of(st.ctx, life)
	err := s.reach(ctx, st)
	if err == nil {
		st.reached.Store(true)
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
