package weft

import (
	"context"
	"math"
	"runtime"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/retry"
)

// clock times calls and handlers. It implements proto.Clock.
type clock struct{ epoch time.Time }

func (c *clock) Now() time.Duration { return time.Since(c.epoch) }

func (c *clock) At(deadline time.Time) time.Duration {
	// A deadline may lack a monotonic reading, and the wall clock may have been set since epoch.
	if deadline == deadline.Round(0) { //nolint:staticcheck // Equal would ignore just what is being asked.
		return c.Now() + min(time.Until(deadline), math.MaxInt64/2)
	}
	return deadline.Sub(c.epoch)
}

// awaitCheck waits until a late call knows whether its caller still waits, which takes a round trip and is rare.
// It reports false if the context ends first.
func (ep *Endpoint) awaitCheck(ctx context.Context, d *proto.Delivery) (over bool) {
	for range retry.Attempts(ctx, 50*time.Microsecond, 5*time.Millisecond) {
		ep.withLock(func() {
			if ep.conn.Active.AwaitsCheck(d) {
				ep.member.Poll()
			}
			over = !ep.conn.Active.AwaitsCheck(d)
		})
		if over {
			break
		}
	}
	return over
}

// callContext is the context of a handler for one message. A context of the standard library costs more than a
// small call does, so one is made only if Done is called or the context has ended. It takes no endpoint's lock.
type callContext proto.IncomingCall

func (c *callContext) call() *proto.IncomingCall { return (*proto.IncomingCall)(c) }
func (c *callContext) node() *Node               { return endpointOf(c.Conn).node }

func (c *callContext) Deadline() (time.Time, bool) {
	if c.Expiry == 0 {
		return time.Time{}, false
	}
	return c.node().clock.epoch.Add(c.Expiry), true
}

func (c *callContext) Done() <-chan struct{} { return c.standard().Done() }

func (c *callContext) Err() error {
	if c.Watch.Load() == nil && c.cause() == nil && !c.call().Expired() {
		return nil
	}
	return c.standard().Err()
}

// Value lets package context find the standard context, for Cause and for the contexts that derive from c.
func (c *callContext) Value(key any) any {
	if c.Watch.Load() == nil && c.Err() == nil {
		return nil
	}
	return c.standard().Value(key)
}

// String keeps package fmt from reading the call's fields, which the endpoint's lock guards.
func (c *callContext) String() string { return "the context of a handler for " + c.Conn.Owner.String() }

// cause says why the context is cancelled, or is nil. A deadline is left to the standard context's timer.
func (c *callContext) cause() error {
	if why := c.call().Ended(); why != nil && why != proto.ErrCallExpired { //nolint:errorlint // It is never wrapped.
		return why
	}
	return c.node().life.Err()
}

// standard returns the standard context, which has ended if c has.
func (c *callContext) standard() context.Context {
	w := c.Watch.Load()
	if w == nil {
		w = c.newWatch()
		if !c.Watch.CompareAndSwap(nil, w) {
			w.Cancel(nil)
			w = c.Watch.Load()
		}
	}
	if why := c.cause(); why != nil {
		w.Cancel(why)
	}
	return w.Context
}

func (c *callContext) newWatch() *proto.CallWatch {
	n := c.node()
	ctx, cancel := context.WithCancelCause(context.Background())
	stop := context.AfterFunc(n.life, func() { cancel(nil) })
	stopTimer := func() {}
	deadline, timed := c.Deadline()
	if timed {
		ctx, stopTimer = context.WithDeadlineCause(ctx, deadline, proto.ErrCallExpired)
	}
	w := &proto.CallWatch{Context: ctx, Cancel: func(cause error) {
		stop()
		cancel(cause)
		stopTimer()
	}}
	switch {
	case c.Concurrent: // It ends when its handler returns.
	case timed:
		n.contexts.keep(w)
		runtime.AddCleanup(w, n.contexts.dropped.add, w.Cancel)
	default:
		n.contexts.keep(w)
		runtime.AddCleanup(w, func(stop func() bool) { stop() }, stop)
	}
	return w
}

// keptContexts is how many standard contexts a node keeps whether or not the program does.
const keptContexts = 4096

// handlerContexts bounds the memory of the standard contexts that Handlers have been given. A Handler may use its
// context after it has replied and returned, so the node and the timer hold on to one for as long as the program
// does. A goroutine that waits for Done may hold only the channel, so the latest are kept for such goroutines.
type handlerContexts struct {
	mu      sync.Mutex
	latest  container.FIFO[*proto.CallWatch]
	dropped droppedContexts
}

// keep notes a new context, and cancels those that have been dropped.
func (h *handlerContexts) keep(w *proto.CallWatch) {
	h.dropped.cancelAll()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.latest.Len() == keptContexts {
		h.latest.Pop()
	}
	h.latest.Push(w)
}

// release follows the end of the node's context, which ends them all.
func (h *handlerContexts) release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.latest = container.FIFO[*proto.CallWatch]{}
}

// droppedContexts has the contexts with timers that nothing holds any more. A cleanup does not cancel them
// itself, since it runs outside the bubble of a test that uses testing/synctest.
type droppedContexts struct {
	mu      sync.Mutex
	cancels []context.CancelCauseFunc
}

func (d *droppedContexts) add(cancel context.CancelCauseFunc) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cancels = append(d.cancels, cancel)
}

func (d *droppedContexts) cancelAll() {
	d.mu.Lock()
	cancels := d.cancels
	d.cancels = nil
	d.mu.Unlock()
	for _, cancel := range cancels {
		cancel(nil)
	}
}
