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
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// This file holds a Stream's queue of steps. A worker goroutine, which runs while there are steps, waits for the
// GPU to reach each step and then makes ordinary calls of package weft. So an operation uses none of its
// endpoint's resources until it begins.

// step is one call on a Stream. Exactly one of ops, work and syncResult is set.
type step struct {
	ctx        context.Context
	ops        []Op         // Enqueue sets this.
	work       func() error // Do and Launch set this.
	syncResult chan error   // Sync sets this, and receives its result here.
	markErr    error        // This is why the step's mark could not be placed. Only a Sync is queued in spite of that.

	since   time.Duration // This is when the step was added, by sys.Now.
	reached atomic.Bool   // The GPU has reached the step, so its operations may begin.

	mark  uint64    // The GPU writes this number when it reaches the step. Not every step needs one.
	chunk mem.Chunk // The GPU copies the step's small source buffers here before it writes mark.

	// The watchdog ends lease before it releases a parked stream early. The step's operations may then be unable
	// to take their endpoint's lock to be cancelled, and must still not send what later kernels write.
	lease mem.Lease
	cause error // This is why the lease ended. Stream.mu guards it.
}

// add queues st. Work for the GPU is submitted at once if the queue is empty, or if parking keeps it in order.
func (s *Stream) add(ctx context.Context, st *step) error {
	if err := errs.Context(ctx); err != nil {
		return err
	}
	select {
	case s.submitLock <- struct{}{}:
		defer func() { <-s.submitLock }()
	case <-ctx.Done():
		return errs.Context(ctx)
	}
	idle, err := s.awaitRoom(ctx, st)
	switch {
	case err != nil:
		return err
	case st.work != nil && (idle || s.parks):
		err = s.submitWork(st)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.err = cmp.Or(s.err, err)
		return err
	case s.parks:
		// Even if its mark cannot be placed, a Sync must wait for the operations ahead of it.
		st.markErr = s.placeMark(st)
		if st.markErr != nil && st.syncResult == nil {
			return st.markErr
		}
	}
	st.since = sys.Now()
	s.mu.Lock()
	s.steps = append(s.steps, st)
	if !s.working {
		s.working = true
		s.worker.Go(s.runWorker)
	}
	s.mu.Unlock()
	if s.parks && st.ops != nil {
		return s.park(ctx, st)
	}
	return nil
}

// placeMark enqueues st's mark on the CUDA stream. Just before the mark, the stream copies st's small source
// buffers to pinned host memory, which saves their operations a second round trip to the GPU.
func (s *Stream) placeMark(st *step) (err error) {
	var moves []mem.Move
	used := 0
	for i := range st.ops {
		op := &st.ops[i]
		src, n := mem.Buffer(op.buf), op.buf.Len()
		if !op.reads || !src.OnDevice() || n > min(wire.MaxEager, mem.ChunkSize-used) ||
			src.Allocation().Device != s.device || src.Allocation().Verify() != nil || src.CheckMapped(0, n) != nil {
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
		op.buf = weft.Bytes(st.chunk.Host[used:][:n])
		used += n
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

// awaitRoom waits until the queue has room for st, and reports whether the stream has no worker.
func (s *Stream) awaitRoom(ctx context.Context, st *step) (idle bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case s.closed:
			return false, net.ErrClosed
		case s.err != nil && st.syncResult == nil:
			return false, fmt.Errorf("it has failed, and Sync has yet to say so: %w", s.err)
		case len(s.steps) < s.limit:
			return !s.working, nil
		}
		hasRoom := s.roomSignal()
		s.mu.Unlock()
		select {
		case <-hasRoom:
		case <-ctx.Done():
			err = fmt.Errorf("it holds %d calls already: %w", s.limit, errs.Context(ctx))
		}
		s.mu.Lock()
		if err != nil {
			return false, err
		}
	}
}

// roomSignal returns a channel that the next signalRoom closes. The caller of either holds s.mu.
func (s *Stream) roomSignal() <-chan struct{} {
	if s.hasRoom == nil {
		s.hasRoom = make(chan struct{})
	}
	return s.hasRoom
}

func (s *Stream) signalRoom() {
	if s.hasRoom != nil {
		close(s.hasRoom)
		s.hasRoom = nil
	}
}

// park makes the CUDA stream wait for st, the last step. If the stream may not park yet, it blocks until it may
// or until st has finished. Either way, work that the caller submits afterwards runs after st.
func (s *Stream) park(ctx context.Context, st *step) error {
	for {
		s.mu.Lock()
		hasRoom := s.roomSignal()
		s.mu.Unlock()
		retry, err := s.gpu.Park(st.mark, func() { s.fail(gpu.ErrStalled) })
		if err != nil {
			s.fail(err)
		}
		if retry == nil {
			return err
		}
		select {
		case <-retry:
		case <-hasRoom:
		case <-ctx.Done():
			err := fmt.Errorf("it may not park, so the call waited for its operations (see WrapStream): %w",
				errs.Context(ctx))
			s.fail(err)
			return err
		}
	}
}

// fail fails the stream and ends the leases of its steps, because the CUDA stream's later work may now run
// without waiting for their operations.
func (s *Stream) fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = cmp.Or(s.err, cause)
	s.cancel(cause)
	for _, st := range s.steps {
		st.cause = cause
		st.lease.End()
	}
}

// submitWork runs the function of a Do or a Launch, which submits work to the CUDA stream.
func (s *Stream) submitWork(st *step) error {
	if !s.parks {
		s.dirty = true
	}
	return st.work()
}

// runWorker is the worker goroutine. It processes steps until the queue is empty.
func (s *Stream) runWorker() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.steps) > 0 {
		st := s.steps[0]
		if st.syncResult != nil && !s.closed && s.lifetime.Err() != nil {
			s.lifetime, s.cancel = context.WithCancelCause(context.Background())
		}
		if st.syncResult == nil {
			// A Sync ahead of this step may have cleared the error that ended the step's lease.
			s.err = cmp.Or(s.err, st.cause)
		}
		life, failed := s.lifetime, s.err
		s.mu.Unlock()
		err := s.process(life, st, failed != nil)
		s.mu.Lock()
		if st.syncResult == nil {
			s.err = cmp.Or(s.err, err)
		} else if st.ctx.Err() == nil {
			st.syncResult <- cmp.Or(s.err, st.markErr, err)
			s.err = nil
		}
		// Waking a caller that waits for room costs as much as a step, so wait until the queue is half empty.
		s.steps[0], s.steps = nil, s.steps[1:]
		if len(s.steps) <= s.limit/2 {
			s.signalRoom()
		}
	}
	s.stepContext.free()
	s.working = false
}

// process runs a step. After a failure it skips the step, and only releases the CUDA stream past its mark.
func (s *Stream) process(life context.Context, st *step, failed bool) (err error) {
	switch {
	case st.syncResult != nil:
		// Before the first Enqueue and after a Sync, the caller of AdoptStream may submit work directly, so the
		// stream counts as dirty on both sides of a Sync.
		s.dirty = true
		err = s.run(life, st)
		s.dirty = true
	case failed || life.Err() != nil:
		err = context.Cause(life)
	case st.work != nil:
		err = s.submitWork(st)
	default:
		err = s.run(life, st)
	}
	if s.parks && st.ops != nil {
		s.gpu.Release(st.mark)
	}
	s.freeChunk(st)
	return err
}

// awaitSync waits for the result of a Sync. If its context ends first, a step that has not begun is removed.
func (s *Stream) awaitSync(st *step) error {
	select {
	case err := <-st.syncResult:
		s.mu.Lock() // Wait until the worker has either exited or moved on to the next step.
		defer s.mu.Unlock()
		return err
	case <-st.ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(st.syncResult) > 0 {
		return <-st.syncResult
	}
	if i := slices.Index(s.steps, st); i > 0 {
		s.steps = slices.Delete(s.steps, i, i+1)
		s.signalRoom()
	}
	return errs.Context(st.ctx)
}

// run waits for the stream to reach st, and performs its operations.
func (s *Stream) run(life context.Context, st *step) error {
	ctx := s.stepContext.of(st.ctx, life)
	err := s.awaitMark(ctx, st)
	if err == nil {
		st.reached.Store(true)
		err = runOps(ctx, st.ops)
	}
	if err != nil && life.Err() != nil {
		return context.Cause(life)
	}
	return err
}

// mergedContext caches a context that ends with either a step's context or the stream's lifetime. Consecutive
// steps mostly have the same context, and merging the two takes a twentieth of a step's time.
type mergedContext struct {
	ctx          context.Context
	step, life   <-chan struct{} // These are the Done channels of the two contexts, and the cache's key.
	cancel       context.CancelFunc
	stopWatching func() bool // This undoes the context.AfterFunc on the stream's lifetime.
}

func (m *mergedContext) of(step, life context.Context) context.Context {
	if m.ctx == nil || m.step != step.Done() || m.life != life.Done() {
		m.free()
		m.ctx, m.cancel = context.WithCancel(step)
		m.step, m.life = step.Done(), life.Done()
		m.stopWatching = context.AfterFunc(life, m.cancel)
	}
	return m.ctx
}

func (m *mergedContext) free() {
	if m.ctx != nil {
		m.stopWatching()
		m.cancel()
	}
	*m = mergedContext{}
}

// awaitMark waits until the GPU has finished the work that was submitted before st. A stream that does not park
// places its mark only now, and needs none if it has had no work since the last one.
func (s *Stream) awaitMark(ctx context.Context, st *step) (err error) {
	if !s.parks {
		if !s.dirty {
			return errs.Context(ctx)
		}
		if err = s.placeMark(st); err != nil {
			return err
		}
	}
	if err = s.gpu.Await(ctx, st.mark); err != nil {
		return fmt.Errorf("its earlier work has not finished: %w", err)
	}
	s.dirty = false
	return errs.Context(ctx)
}
