package conformance

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/rig"
)

type intQueue = weft.CompletionQueue[int]

func newIntQueue(r *rig.Rig, n *weft.Node, size int) *intQueue {
	r.Helper()
	q, err := weft.NewCompletionQueue[int](n, size)
	r.OK(err)
	r.Cleanup(q.Close)
	return q
}

// waysToTake has each way to get a queue's next completion.
var waysToTake = [...]func(context.Context, *intQueue) (weft.Completion[int], error){
	func(ctx context.Context, q *intQueue) (weft.Completion[int], error) { return q.Wait(ctx) },
	func(ctx context.Context, q *intQueue) (c weft.Completion[int], err error) {
		select {
		case c, open := <-q.Chan():
			if !open {
				return c, net.ErrClosed
			}
			return c, nil
		case <-ctx.Done():
			return c, ctx.Err()
		}
	},
	func(ctx context.Context, q *intQueue) (c weft.Completion[int], err error) {
		for found := false; !found && err == nil; runtime.Gosched() {
			c, found = q.Poll()
			err = ctx.Err()
		}
		return c, err
	},
}

func completes(r *rig.Rig, c weft.Completion[int], err error, want *weft.Request, value int) {
	r.Helper()
	r.OK(err)
	if c.Request != want || c.Value != value || !want.Done() {
		r.Fatalf("got the completion with value %d, want that with %d", c.Value, value)
	}
}

func TestCompletionQueueHandsOutRequestsOfAnyKindAsTheyComplete(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{})
		c, d := r.Join(x, y)
		region := r.Region(x, false, 64, rig.AllRights)
		remote := r.Attach(d, region.Key())
		for _, take := range waysToTake {
			q := newIntQueue(r, y, 4)
			own, anyPeer := r.StartRecv(b, weft.Match{Tag: 1}, 8), r.StartRecv(y, weft.Match{Tag: 2}, rig.Large)
			send, get := r.StartSend(d, 3, 3, rig.Large), new(weft.Request)
			r.OK(remote.StartGet(get, 0, weft.Bytes(make([]byte, 64))))
			requests := []*weft.Request{&own.Request, &anyPeer.Request, send, get}
			for i, request := range requests {
				r.OK(q.Add(request, i))
			}
			next := func(i int) {
				got, err := take(r.Ctx, q)
				completes(r, got, err, requests[i], i)
			}
			next(3)
			if got, found := q.Poll(); found {
				r.Fatalf("request %d was handed out early", got.Value)
			}
			r.Send(c, 2, 2, rig.Large)
			next(1)
			r.Recv(c, 3, 3, rig.Large)
			next(2)
			r.Send(a, 1, 1, 8)
			next(0)
			r.Got(own, 1, 8)
			r.Got(anyPeer, 2, rig.Large)
		}
	})
}

func TestCompletionQueueGivesEachCompletionToOneOfManyGoroutines(t *testing.T) {
	const pending, messages, goroutines = 16, 600, 6
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, y, a, b := r.Nodes(weft.Config{})
		q := newIntQueue(r, y, pending)
		var requests [pending]weft.Request
		start := func(i int, from rig.Receiver) error {
			if err := from.StartRecv(&requests[i], rig.AnyTag, weft.Buffer{}); err != nil {
				return err
			}
			return q.Add(&requests[i], i)
		}
		for i := range requests {
			r.OK(start(i, b))
		}
		var seen [messages]atomic.Bool
		var taken atomic.Int32
		serve := func(g int) error {
			for {
				c, err := waysToTake[g%2](r.Ctx, q)
				if err != nil {
					return err
				}
				st, err := c.Request.Wait(r.Ctx)
				if err != nil || seen[st.Tag].Swap(true) {
					return fmt.Errorf("got %+v again, or with the error %w", st, err)
				}
				switch n := taken.Add(1); {
				case n == messages:
					q.Close()
				case n <= messages-pending:
					err = start(c.Value, [...]rig.Receiver{b, y}[st.Tag%2])
				}
				if err != nil {
					return err
				}
			}
		}
		var results []<-chan error
		for g := range goroutines {
			results = append(results, rig.Async(func() error { return serve(g) }))
		}
		for tag := range weft.Tag(messages) {
			r.Send(a, tag, 0, 0)
		}
		for _, result := range results {
			r.Is(<-result, net.ErrClosed)
		}
		if n := taken.Load(); n != messages {
			r.Fatalf("%d completions were taken, want %d", n, messages)
		}
	})
}

func TestCompletionQueueRefusesWhatItCannotHold(t *testing.T) {
	r := rig.New(t, "")
	_, y, a, b := r.Nodes(weft.Config{})
	for _, size := range []int{-1, 0, 1<<20 + 1} {
		_, err := weft.NewCompletionQueue[int](y, size)
		r.Is(err, weft.ErrLimit, "from 1 to 1048576")
	}
	q := newIntQueue(r, y, 2)
	r.Is(q.Add(nil, 0), nil, "never started")
	r.Is(q.Add(new(weft.Request), 0), nil, "never started")
	r.Is(q.Add(r.StartSend(a, 9, 0, 8), 0), nil, "another node")

	done, waiting, extra := r.StartSend(b, 9, 0, 8), r.StartRecv(b, weft.Match{Tag: 7}, 8), r.StartSend(b, 9, 0, 8)
	r.Wait(done)
	r.OK(q.Add(done, 0))
	r.OK(q.Add(&waiting.Request, 1))
	r.Is(q.Add(extra, 2), weft.ErrLimit, "holds 2 requests")
	c, err := q.Wait(r.Ctx)
	completes(r, c, err, done, 0)
	_, err = q.Wait(r.Soon())
	r.Is(err, context.DeadlineExceeded, "wait for a completion", "receive for tag 7")
	r.OK(q.Add(extra, 2))
}

func TestCompletionQueueEndsWithItsCloseOrItsNodes(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		for _, want := range []error{context.Canceled, net.ErrClosed} {
			_, y, _, b := r.Nodes(weft.Config{})
			q, empty := newIntQueue(r, y, 2), newIntQueue(r, y, 1)
			receives := []*rig.Receive{r.StartRecv(b, rig.AnyTag, 8), r.StartRecv(y, rig.AnyTag, 8)}
			for i, rx := range receives {
				r.OK(q.Add(&rx.Request, i))
			}
			waited := rig.Async(func() error { _, err := empty.Wait(r.Ctx); return err })
			if errors.Is(want, net.ErrClosed) {
				r.OK(y.Close())
			} else {
				q.Close()
				empty.Close()
			}
			r.Is(<-waited, net.ErrClosed)
			r.Is(q.Add(&receives[0].Request, 0), net.ErrClosed)
			for range receives {
				c, err := q.Wait(r.Ctx)
				r.OK(err)
				r.Fails(c.Request, want)
			}
			for _, take := range waysToTake[:2] {
				_, err := take(r.Ctx, q)
				r.Is(err, net.ErrClosed)
			}
		}
	})
}

func TestCompletionQueueDoesNotAllocate(t *testing.T) {
	if sys.Race {
		t.Skip("the race detector makes pools drop things")
	}
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		_, y, a, b := r.Nodes(weft.Config{})
		var rx weft.Request
		for way, take := range waysToTake {
			q := newIntQueue(r, y, 1)
			allocations := rig.Allocations(100, func() {
				r.OK(b.StartRecv(&rx, rig.AnyTag, weft.Buffer{}))
				r.OK(q.Add(&rx, 0))
				r.OK(a.Send(r.Ctx, 1, weft.Buffer{}))
				_, err := take(r.Ctx, q)
				r.OK(err)
			})
			if allocations > 0 {
				r.Errorf("way %d: %v allocations for each completion", way, allocations)
			}
		}
	})
}
