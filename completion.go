package weft

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/progress"
)

// maxQueueSize is the largest size of a CompletionQueue.
const maxQueueSize = 1 << 20

// Completion is a request that has completed, with the value that it was added with. The
// request's Wait gives the outcome at once, and the request and its buffer are free to use again.
type Completion[T any] struct {
	Request *Request
	Value   T
}

// CompletionQueue hands out requests as they complete, at a cost for each that does not
// depend on how many are pending. It takes requests of any kind, on one node and all of its
// endpoints. Any number of goroutines may use it, and each completion goes to one of them,
// through Wait, Poll or Chan.
//
// It ends when it or its node has closed, and the last completion has been taken.
type CompletionQueue[T any] struct {
	node         *Node
	stopWatching func() bool // This stops the node's close from closing the queue.

	// completions has room for every pending request, so a send on it never blocks. Sends are made under mu.
	completions chan Completion[T]
	finished    atomic.Bool // It is set, under mu, once completions is closed.

	// mu guards the rest. It is taken after an endpoint's lock and the engine's.
	mu       sync.Mutex
	pending  container.List[queuedRequest[T]]
	spare    container.FreeList[queuedRequest[T]]
	sleepers []*progress.Waiter // These goroutines have parked in Wait.
	closed   bool               // The queue takes no more requests.
	usesChan bool               // Chan has been called.
	counted  bool               // The driver counts the channel as a waiter.
}

// queuedRequest is a pending request of a queue. It implements proto.Waiter.
type queuedRequest[T any] struct {
	queue      *CompletionQueue[T]
	completion Completion[T]
	mark       uint32 // This tells the operation from later ones of the same request.
	place      container.Node[queuedRequest[T]]
}

var errQueueEnded = errs.Wrap("weft: wait for a completion", net.ErrClosed)

// NewCompletionQueue returns a queue for n's requests, each with a value of type T. It holds up
// to size of them, from their Add until they are taken. The size is from 1 to 1,048,576, and the
// error for any other is ErrLimit. Close the queue or the node to free it.
func NewCompletionQueue[T any](n *Node, size int) (*CompletionQueue[T], error) {
	if size < 1 || size > maxQueueSize {
		return nil, fmt.Errorf("weft: new completion queue: %w: the size is %d, and must be from 1 to %d",
			ErrLimit, size, maxQueueSize)
	}
	q := &CompletionQueue[T]{node: n, completions: make(chan Completion[T], size)}
	q.stopWatching = context.AfterFunc(n.life, q.stopAdding)
	return q, nil
}

// Add has the queue hand out r, with value, when the operation that r was last started with
// has completed. It may have already. Do not start r again until the queue has handed it out.
// To end it early, cancel it.
//
// Add fails with ErrLimit if the queue is full, with net.ErrClosed if the queue or the node has
// closed, and if r is another node's or was never started. The operation then goes on, and keeps
// its buffer.
func (q *CompletionQueue[T]) Add(r *Request, value T) error {
	entry, usesChan, err := q.admit(r, value)
	if err != nil {
		return errs.Wrap("weft: add to a completion queue", err)
	}
	if !r.op.Running() || !r.subscribe(entry) {
		entry.Wake()
	} else if usesChan {
		q.node.driver.HandOverToChannel()
	}
	return nil
}

var errNeverStarted = errors.New("the request was never started")

// admit makes r one of the pending requests.
func (q *CompletionQueue[T]) admit(r *Request, value T) (entry *queuedRequest[T], usesChan bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch size := cap(q.completions); {
	case !r.begun():
		return nil, false, errNeverStarted
	case r.node.Load() != q.node:
		return nil, false, errOtherNode
	case q.closed || q.node.life.Err() != nil:
		return nil, false, net.ErrClosed
	case q.pending.Len+len(q.completions) >= size:
		return nil, false, fmt.Errorf("%w: the queue holds %d requests, which is its size", ErrLimit, size)
	}
	entry = q.spare.Get()
	entry.queue, entry.completion, entry.mark, entry.place.Item = q, Completion[T]{r, value}, r.op.Mark(), entry
	q.pending.Push(&entry.place)
	q.tellDriver()
	return entry, q.usesChan, nil
}

// Wake moves the request, which has completed, to the channel.
func (entry *queuedRequest[T]) Wake() {
	q := entry.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pending.Remove(&entry.place)
	q.tellDriver()
	q.completions <- entry.completion
	if q.usesChan {
		q.node.driver.NoteChannelSend()
	}
	entry.completion = Completion[T]{}
	q.spare.Put(entry, cap(q.completions))
	q.wakeOne()
	q.finishIfDone()
}

// tellDriver has the driver poll for as long as a goroutine may wait on the channel for a pending request.
// The caller holds mu, as it does for wakeOne and finishIfDone.
func (q *CompletionQueue[T]) tellDriver() {
	switch needed := q.usesChan && !q.pending.Empty(); {
	case needed && !q.counted:
		q.counted = true
		q.node.driver.AddChannelWaiter(1)
	case !needed && q.counted:
		q.counted = false
		q.node.driver.AddChannelWaiter(-1)
	}
}

// wakeOne wakes the goroutine that parked last, if any has.
func (q *CompletionQueue[T]) wakeOne() {
	if last := len(q.sleepers) - 1; last >= 0 {
		q.sleepers[last].Wake()
		q.sleepers = slices.Delete(q.sleepers, last, last+1)
	}
}

// finishIfDone closes the channel once nothing more can be sent on it.
func (q *CompletionQueue[T]) finishIfDone() {
	if !q.closed || !q.pending.Empty() || q.finished.Load() {
		return
	}
	close(q.completions)
	q.finished.Store(true)
	q.spare = container.FreeList[queuedRequest[T]]{}
	for len(q.sleepers) > 0 {
		q.wakeOne()
	}
}

// Wait returns the oldest completion. If there is none it waits, also for requests that are yet to be
// added. It fails with net.ErrClosed once the queue has ended, and else only with the context's
// error, after which the requests go on.
func (q *CompletionQueue[T]) Wait(ctx context.Context) (Completion[T], error) {
	for {
		select {
		case c, open := <-q.completions:
			if !open {
				return c, errQueueEnded
			}
			return c, nil
		default:
		}
		if ctx.Err() != nil {
			return Completion[T]{}, errs.Wrap("weft: wait for a completion", q.explain(errs.Context(ctx)))
		}
		q.await(ctx)
	}
}

// ready reports whether a receive from the channel would not have blocked just now.
func (q *CompletionQueue[T]) ready() bool { return len(q.completions) > 0 || q.finished.Load() }

// await polls and then parks, until the queue is ready or the context ends.
func (q *CompletionQueue[T]) await(ctx context.Context) {
	w := q.node.driver.NewWaiter()
	defer w.Free()
	w.Spin(ctx, nil, nil, q.ready)
	if ctx.Err() == nil && q.addSleeper(w) {
		w.Sleep(ctx)
		q.removeSleeper(w)
	}
}

// addSleeper has the next completion wake w, and reports true, unless the queue is ready.
func (q *CompletionQueue[T]) addSleeper(w *progress.Waiter) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ready() {
		return false
	}
	w.Prepare()
	q.sleepers = append(q.sleepers, w)
	return true
}

func (q *CompletionQueue[T]) removeSleeper(w *progress.Waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if i := slices.Index(q.sleepers, w); i >= 0 {
		q.sleepers = slices.Delete(q.sleepers, i, i+1)
	}
}

// explain adds what the oldest pending request waits for to the error of a deadline.
func (q *CompletionQueue[T]) explain(cause error) error {
	r := q.oldestPending()
	if r == nil {
		return cause
	}
	// Another goroutine may have taken r by now, and be starting it elsewhere.
	if !r.moving.TryLock() {
		return cause
	}
	defer r.moving.Unlock()
	return r.explain(cause)
}

func (q *CompletionQueue[T]) oldestPending() *Request {
	q.mu.Lock()
	defer q.mu.Unlock()
	if entry := q.pending.First(); entry != nil {
		return entry.completion.Request
	}
	return nil
}

// Poll is Wait that does not wait. If there is no completion, it looks once for what has arrived.
func (q *CompletionQueue[T]) Poll() (c Completion[T], found bool) {
	if !q.ready() {
		q.node.driver.Poll()
	}
	select {
	case c, found = <-q.completions:
	default:
	}
	return c, found
}

// Chan returns the channel of completions, for a select or a range. It is always the same one,
// and is closed when the queue ends. The node polls in the background for it, so it needs no other
// call, but a completion then costs a switch of goroutines, which Wait spares.
//
// Call Chan in the select itself, as with a context's Done. It looks once for what has arrived, and
// tells the node that the goroutine has stopped polling. After a run of blocking calls, the node
// could otherwise take 2 ms to notice that.
func (q *CompletionQueue[T]) Chan() <-chan Completion[T] {
	hasPending := q.useChan()
	if hasPending && !q.ready() {
		q.node.driver.Poll()
	}
	if hasPending && !q.ready() {
		q.node.driver.HandOverToChannel()
	}
	return q.completions
}

// useChan notes that goroutines may wait on the channel, and reports whether any request is pending.
func (q *CompletionQueue[T]) useChan() (hasPending bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.usesChan = true
	q.tellDriver()
	return q.counted
}

// closeGrace is the time that the sends of a closing queue share, to learn whether they were received.
const closeGrace = 100 * time.Millisecond

// Close refuses further requests, and cancels those that are pending as Request.Cancel does. So when
// it returns, Weft uses none of their buffers. Their completions can still be taken, and then the
// queue ends. It may be called more than once.
func (q *CompletionQueue[T]) Close() {
	q.stopWatching()
	q.stopAdding()
	began := time.Now()
	// The newest goes first, so that a cancelled receive does not pass its message to the next.
	for _, entry := range slices.Backward(q.listPending()) {
		entry.completion.Request.cancel(entry.mark, time.Since(began) >= closeGrace)
	}
}

func (q *CompletionQueue[T]) stopAdding() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.finishIfDone()
}

// listPending returns copies of the pending entries, oldest first.
func (q *CompletionQueue[T]) listPending() []queuedRequest[T] {
	q.mu.Lock()
	defer q.mu.Unlock()
	entries := make([]queuedRequest[T], 0, q.pending.Len)
	for entry := range q.pending.UpTo(q.pending.Len) {
		entries = append(entries, *entry)
	}
	return entries
}
