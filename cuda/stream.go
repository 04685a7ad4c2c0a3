package cuda

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/diag/waits"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Stream orders Weft's operations with the work of a CUDA stream. An operation
// begins when the stream's earlier work is done, and later work sees its result.
// The calls do not wait for the GPU or the peer.
//
// After a failure, the operations and work that are still queued on the host are dropped, and further calls
// fail, until Sync has returned the error.
type Stream struct {
	device *gpu.Device
	gpu    *gpu.Stream
	parks  bool // The caller also submits work directly, so pending operations must park the CUDA stream.
	limit  int  // The queue holds at most this many steps.

	// submitLock is held while a step is added, so that steps, marks and work that is submitted at once have one
	// order. It is a channel so that a context can end the wait for it.
	submitLock chan struct{}

	mu       sync.Mutex
	steps    []*step // The first step is the one under way.
	worker   sync.WaitGroup
	hasRoom  chan struct{} // This is closed when the queue has shrunk. It is nil if nobody waits.
	err      error         // This is the first error since the last Sync.
	closed   bool
	lifetime context.Context // This ends on Close or on fail. A Sync renews it after fail.
	cancel   context.CancelCauseFunc
	working  bool // The worker goroutine is running.

	// dirty says that work has been submitted to the GPU since the last mark. The worker owns it while there is
	// one, and otherwise submitLock guards it.
	dirty bool

	stepContext mergedContext // Only the worker uses this.
}

// These limit what a stream queues. Each step of a stream that parks takes room in a hardware queue, and the
// driver blocks when that queue is full.
const (
	maxSteps       = 1024
	maxParkedSteps = 64
	maxOps         = 1024
)

// NewStream creates a CUDA stream. Submit work to it with Launch and Do. While one of its operations is pending,
// Weft holds later work back on the host, so the stream never blocks another. There may be any number of such
// streams.
func (d *Device) NewStream() (*Stream, error) {
	s, err := d.gpu.NewStream()
	if err != nil {
		return nil, fmt.Errorf("cuda: make a stream: %w", err)
	}
	return d.stream(s, false), nil
}

// AdoptStream is like NewStream, but uses the caller's CUstream or cudaStream_t. From the first Enqueue until
// Sync, submit work to it only with Launch and Do.
func (d *Device) AdoptStream(handle uintptr) (*Stream, error) { return d.wrap(handle, false) }

// WrapStream is like AdoptStream, but the caller may go on submitting work directly. Enqueue then parks the
// stream: it makes the stream wait on the GPU, with cuStreamWaitValue64, until the operations have completed.
// WrapStream itself may wait for the GPU.
//
// A parked stream can block others in the GPU's queues. So at most 3 are parked,
// and none parks while more than 4 Streams are open on the GPU, or while Weft is
// freeing memory anywhere. Enqueue then waits until it can park or its operations are
// over; if its context ends first, the stream fails and needs a Sync.
//
// Two things can deadlock with a parked stream: a call that waits for the whole
// GPU, such as cudaFree or the first launch of a kernel, and more than a few other
// busy streams. If that holds up Weft's own work for 10 s, Weft fails the stream and
// releases it; otherwise only the context ends it. AdoptStream has neither risk.
func (d *Device) WrapStream(handle uintptr) (*Stream, error) { return d.wrap(handle, true) }

func (d *Device) wrap(handle uintptr, parks bool) (*Stream, error) {
	s, err := d.gpu.WrapStream(handle)
	if err == nil && parks {
		s.AllowParking()
	}
	if err != nil {
		return nil, fmt.Errorf("cuda: use stream %#x: %w", handle, err)
	}
	return d.stream(s, parks), nil
}

func (d *Device) stream(g *gpu.Stream, parks bool) *Stream {
	s := &Stream{device: d.gpu, gpu: g, parks: parks, limit: maxSteps, submitLock: make(chan struct{}, 1), dirty: true}
	s.lifetime, s.cancel = context.WithCancelCause(context.Background())
	if parks {
		s.limit = maxParkedSteps
	}
	waits.Add((*waitSource)(s))
	return s
}

// Enqueue adds up to 1,024 operations to the stream. They begin together, in the
// order given, and later work waits for all of them. So two sides that each send
// a large message and then receive one must enqueue both in one call.
//
// The context bounds the operations, however long after the call they run. Their
// outcome comes from Sync, and their buffers are the stream's until then. If the
// stream already holds 1,024 calls, or 64 if it parks, Enqueue waits for room.
func (s *Stream) Enqueue(ctx context.Context, ops ...Op) error {
	var err error
	switch {
	case len(ops) > maxOps:
		err = fmt.Errorf("%w: there are %d operations, and the most is %d", weft.ErrLimit, len(ops), maxOps)
	case slices.ContainsFunc(ops, func(op Op) bool { return op.start == nil && op.wait == nil }):
		err = errZeroOp
	case len(ops) > 0:
		err = s.add(ctx, &step{ctx: ctx, ops: slices.Clone(ops)})
	}
	return failure("enqueue on", err)
}

// Do calls f to submit work to the stream through another CUDA library. It calls f at once, or, if operations
// are pending, on another goroutine when they have completed. f gets the stream's handle, and runs on one thread
// with the GPU's context current. It must not call the Stream's methods. Its error fails the stream. The context
// bounds only the wait for room in the stream's queue.
func (s *Stream) Do(ctx context.Context, f func(handle uintptr) error) error {
	submit := func() error { return f(uintptr(s.gpu.Handle)) }
	return failure("give work to", s.add(ctx, &step{work: func() error { return s.device.DoUser(submit) }}))
}

// Launch is like Do, but launches a kernel from LoadKernel. Each argument is a Memory's Pointer, an integer or
// the bits of a float, converted to uint64.
func (s *Stream) Launch(ctx context.Context, k *Kernel, blocks, threads int, args ...uint64) (err error) {
	switch {
	case k.device != s.device:
		err = errors.New("it was loaded for another GPU")
	case len(args) > libcuda.MaxArgs || k.gpu.Known && len(args) != len(k.gpu.Sizes):
		err = fmt.Errorf("it takes %d arguments, and got %d", len(k.gpu.Sizes), len(args))
	case blocks < 1 || threads < 1 || blocks>>31 != 0 || threads>>31 != 0:
		err = fmt.Errorf("there are %d blocks of %d threads", blocks, threads)
	default:
		args = slices.Clone(args)
		launch := func() error { return s.gpu.Handle.Launch(k.gpu.Kernel, blocks, threads, args...) }
		err = s.add(ctx, &step{work: func() error { return s.device.Enqueue(launch) }})
	}
	if err != nil {
		return failure("launch "+k.name+" on", err)
	}
	return nil
}

// Sync waits until all of the stream's operations and GPU work have completed, and returns the first error since
// the last Sync. If the context ends first, the work goes on.
func (s *Stream) Sync(ctx context.Context) error {
	st := &step{syncResult: make(chan error, 1), ctx: ctx}
	err := s.add(ctx, st)
	if err == nil {
		err = s.awaitSync(st)
	}
	return failure("wait for", err)
}

// Close cancels the stream's operations, drops the work that is queued on the host, and releases the stream if
// it is parked. When it returns, no operation writes its buffer, but work that was submitted to the GPU may
// still run. It returns any error that Sync has not reported, or net.ErrClosed if it cut something short. A CUDA
// stream that the caller supplied stays open.
func (s *Stream) Close() error {
	s.mu.Lock()
	again := s.closed
	s.closed = true
	s.cancel(net.ErrClosed)
	s.signalRoom()
	s.mu.Unlock()
	if again {
		return failure("close", net.ErrClosed)
	}
	s.submitLock <- struct{}{}
	defer func() { <-s.submitLock }()
	s.worker.Wait()
	waits.Remove((*waitSource)(s))
	err := s.gpu.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	return failure("close", errors.Join(s.err, err))
}

func failure(verb string, err error) error {
	if err != nil {
		return errs.Wrap("cuda: "+verb+" a stream", err)
	}
	return nil
}
