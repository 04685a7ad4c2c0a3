package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// answerer is what the two kinds of handler have in common.
type answerer interface {
	Len() int
	Fetch(context.Context, weft.Buffer) error
	Reply(context.Context, weft.Buffer) error
	ReplyWith(context.Context, []byte, weft.Buffer) error
}

// bothKinds runs a test with Handle, and with Serve at a limit of 1. The test sets a handler with set.
func bothKinds(t *testing.T, test func(x *rig.Access, set func(id int, h func(context.Context, answerer) error))) {
	t.Helper()
	t.Run("Handle", func(t *testing.T) {
		served(t, func(x *rig.Access) {
			test(x, func(id int, h func(context.Context, answerer) error) {
				x.OK(x.Owner.Handle(id, func(ctx context.Context, m weft.Message) {
					if err := h(ctx, m); err != nil {
						_ = m.ReplyError(err) // The caller sees a failure.
					}
				}))
			})
		})
	})
	t.Run("Serve", func(t *testing.T) {
		served(t, func(x *rig.Access) {
			test(x, func(id int, h func(context.Context, answerer) error) {
				x.OK(x.Owner.Serve(id, 1, func(ctx context.Context, in *weft.Incoming) error { return h(ctx, in) }))
			})
		})
	})
}

// echo replies with the payload, and with its size as the header.
func echo(ctx context.Context, a answerer) error {
	payload := make([]byte, a.Len())
	if err := a.Fetch(ctx, weft.Bytes(payload)); err != nil {
		return err
	}
	return a.ReplyWith(ctx, fmt.Append(nil, len(payload)), weft.Bytes(payload))
}

func ask(ctx context.Context, ep *weft.Endpoint, id int) error {
	_, err := ep.Call(ctx, id, nil, weft.Buffer{}, weft.Buffer{})
	return err
}

func handlerStats(n *weft.Node, id int) weft.HandlerStats {
	all := n.Stats().Handlers
	return all[slices.IndexFunc(all, func(h weft.HandlerStats) bool { return h.ID == id })]
}

func notStarted(r *rig.Rig, err, target error) {
	r.Helper()
	r.Is(err, target)
	if errors.Is(err, weft.ErrMayHaveTakenEffect) {
		r.Fatalf("a call that was not started is in doubt: %v", err)
	}
}

func TestEachFormOfCallGetsItsReplyAtAnySize(t *testing.T) {
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		set(0, echo)
		var r weft.Request
		await := func(started error) (weft.Reply, error) {
			x.OK(started)
			st, err := r.Wait(x.Ctx)
			if st.Len != r.Reply().Len || st.Peer != x.A {
				x.Errorf("a call has the status %+v, and a reply of %d bytes", st, r.Reply().Len)
			}
			return r.Reply(), err
		}
		forms := map[string]func(out weft.Buffer) (weft.Reply, error){
			"CallAlloc": func(out weft.Buffer) (weft.Reply, error) { return x.A.CallAlloc(x.Ctx, 0, nil, out) },
			"CallFunc": func(out weft.Buffer) (weft.Reply, error) {
				var memory []byte
				reply, err := x.A.CallFunc(x.Ctx, 0, nil, out, func(size int) (weft.Buffer, error) {
					memory = make([]byte, size)
					return weft.Vector(memory[:size/2], memory[size/2:]), x.A.Flush(x.Ctx)
				})
				reply.Payload = memory
				return reply, err
			},
			"StartCall": func(out weft.Buffer) (weft.Reply, error) {
				memory := make([]byte, out.Len())
				reply, err := await(x.A.StartCall(x.Ctx, &r, 0, nil, out, weft.Bytes(memory)))
				reply.Payload = memory
				return reply, err
			},
			"StartCallAlloc": func(out weft.Buffer) (weft.Reply, error) {
				return await(x.A.StartCallAlloc(x.Ctx, &r, 0, nil, out))
			},
		}
		for name, call := range forms {
			for id, size := range []int{0, 100, rig.Eager - 5, rig.Eager - 4, 300_000} {
				reply, err := call(weft.Bytes(rig.Payload(id, size)))
				x.OK(err)
				x.Same(name+"'s payload", reply.Payload, rig.Payload(id, size))
				x.Same(name+"'s header", reply.Header, fmt.Append(nil, reply.Len))
			}
		}
	})
}

func TestLargeReplyMayComeBeforeTheRequestIsFetched(t *testing.T) {
	const size = 200_000
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		fetched := make(chan []byte, 1)
		set(0, func(ctx context.Context, a answerer) error {
			payload := make([]byte, a.Len())
			err := errors.Join(a.Reply(ctx, weft.Bytes(rig.Payload(1, size))), a.Fetch(ctx, weft.Bytes(payload)))
			fetched <- payload
			return err
		})
		request := rig.Payload(2, size)
		reply, err := x.A.CallAlloc(x.Ctx, 0, nil, weft.Bytes(request))
		x.OK(err)
		clear(request)
		x.Same("the reply", reply.Payload, rig.Payload(1, size))
		x.Same("the request", <-fetched, rig.Payload(2, size))
	})
}

func TestReplyThatGetsNoMemoryIsDropped(t *testing.T) {
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		replied, piece := make(chan error, 1), make([]byte, 1<<20)
		set(0, func(ctx context.Context, a answerer) error {
			replied <- a.Reply(ctx, weft.Vector(slices.Repeat([][]byte{piece}, 1025)...))
			return nil
		})
		set(1, echo)
		_, err := x.A.CallAlloc(x.Ctx, 0, nil, weft.Buffer{})
		x.Is(err, weft.ErrLimit, "1 GiB")
		x.Is(err, weft.ErrMayHaveTakenEffect)
		x.Is(<-replied, weft.ErrAbandoned)

		var r weft.Request
		x.OK(x.A.StartCallAlloc(x.Ctx, &r, 0, nil, weft.Buffer{}))
		x.Fails(&r, weft.ErrLimit)
		x.Is(<-replied, weft.ErrAbandoned)

		full := errors.New("the pool is empty")
		refuse := func(int) (weft.Buffer, error) { return weft.Buffer{}, full }
		_, err = x.A.CallFunc(x.Ctx, 1, nil, weft.Bytes(piece[:9]), refuse)
		x.Is(err, full)

		func() {
			defer func() { x.Is(recover().(error), full) }()
			_, _ = x.A.CallFunc(x.Ctx, 0, nil, weft.Buffer{}, func(int) (weft.Buffer, error) { panic(full) })
		}()
		x.Is(<-replied, weft.ErrAbandoned)
	})
}

func TestHandlersErrorReachesItsCaller(t *testing.T) {
	notFound := &weft.CallError{Code: 4, Message: "no such key"}
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		failures := []struct {
			returned error
			code     uint32
			text     string
		}{
			{notFound, 4, "no such key"},
			{fmt.Errorf("shard 2:\n%w", notFound), 4, "shard 2:\nno such key"},
			{weft.ErrShutdown, 0, weft.ErrShutdown.Error()},
			{errors.New("x" + strings.Repeat("é", 3000)), 0, "x" + strings.Repeat("é", 2047)},
		}
		for id, f := range failures {
			set(id, func(context.Context, answerer) error { return f.returned })
			for _, size := range []int{0, 100_000} {
				_, err := x.A.CallAlloc(x.Ctx, id, nil, weft.Bytes(make([]byte, size)))
				x.Is(err, weft.ErrMayHaveTakenEffect)
				got, ok := errors.AsType[*weft.CallError](err)
				if !ok || got.Code != f.code || got.Message != f.text || strings.Contains(err.Error(), "\n") ||
					errors.Is(err, notFound) != (f.code == 4) || errors.Is(err, weft.ErrShutdown) {
					x.Errorf("the handler's %q came as %q", f.returned, err)
				}
			}
			if n := handlerStats(x.Owner, id).Failed; n != 2 {
				x.Errorf("%d failures were counted", n)
			}
		}
	})
}

func TestDeadlineReachesTheHandler(t *testing.T) {
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		deadlines, ended := make(chan time.Time, 1), make(chan [3]error, 1)
		set(0, func(ctx context.Context, a answerer) error {
			deadline, _ := ctx.Deadline()
			deadlines <- deadline
			return a.Reply(ctx, weft.Buffer{})
		})
		x.OK(ask(context.WithoutCancel(x.Ctx), x.A, 0))
		if got := <-deadlines; !got.IsZero() {
			x.Errorf("a call with no deadline has %v", got)
		}
		began := time.Now()
		want, _ := x.Ctx.Deadline()
		x.OK(ask(x.Ctx, x.A, 0))
		if got := <-deadlines; got.Before(want) || got.Sub(want) > time.Since(began)+time.Microsecond {
			x.Errorf("the handler's deadline is %v after the caller's", got.Sub(want))
		}

		set(1, func(ctx context.Context, a answerer) error {
			derived, cancel := context.WithCancel(ctx)
			defer cancel()
			<-derived.Done()
			ended <- [...]error{derived.Err(), context.Cause(ctx), a.Reply(ctx, weft.Buffer{})}
			return ctx.Err()
		})
		x.Eventually("a call starts in time", func() bool {
			x.Is(ask(x.Soon(), x.A, 1), context.DeadlineExceeded)
			select {
			case got := <-ended:
				x.Is(got[0], context.DeadlineExceeded)
				x.Is(got[1], weft.ErrAbandoned)
				x.Is(got[2], weft.ErrAbandoned)
				return true
			case <-time.After(10 * rig.Moment):
				return false
			}
		})
	})
}

func TestHandlersContextEndsWhenItsCallerGoes(t *testing.T) {
	ways := map[string]func(x *rig.Access, cancel func(), r *weft.Request){
		"context": func(_ *rig.Access, cancel func(), _ *weft.Request) { cancel() },
		"request": func(_ *rig.Access, _ func(), r *weft.Request) { r.Cancel() },
		"close":   func(x *rig.Access, _ func(), _ *weft.Request) { x.OK(x.A.Close()) },
		"abort":   func(x *rig.Access, _ func(), _ *weft.Request) { x.A.Abort() },
	}
	for name, leave := range ways {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
				started, ended := make(chan struct{}), make(chan [3]error, 1)
				set(0, func(ctx context.Context, a answerer) error {
					close(started)
					<-ctx.Done()
					ended <- [...]error{ctx.Err(), context.Cause(ctx), a.Reply(x.Ctx, weft.Buffer{})}
					return nil
				})
				ctx, cancel := context.WithCancel(x.Ctx)
				defer cancel()
				var r weft.Request
				x.OK(x.A.StartCall(ctx, &r, 0, nil, weft.Buffer{}, weft.Buffer{}))
				<-started
				leave(x, cancel, &r)
				x.Fails(&r, weft.ErrMayHaveTakenEffect)
				got := <-ended
				x.Is(got[0], context.Canceled)
				x.Is(got[1], weft.ErrAbandoned)
				x.Is(got[2], weft.ErrAbandoned)
				x.Eventually("it is counted", func() bool { return handlerStats(x.Owner, 0).Abandoned == 1 })
			})
		})
	}
}

func TestCallThatIsGivenUpIsNotStarted(t *testing.T) {
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		var started atomic.Int32
		release := make(chan struct{})
		set(0, func(ctx context.Context, a answerer) error {
			started.Add(1)
			<-release
			return a.Reply(ctx, weft.Buffer{})
		})
		first := rig.Async(func() error { return ask(x.Ctx, x.A, 0) })
		x.Eventually("the first has started", func() bool { return started.Load() == 1 })
		for _, size := range []int{8, 100_000} {
			var r weft.Request
			x.OK(x.A.StartCallAlloc(x.Ctx, &r, 0, nil, weft.Bytes(make([]byte, size))))
			r.Cancel()
			x.Fails(&r, context.Canceled)
		}
		x.Eventually("a call leaves before its deadline", func() bool {
			err := ask(x.Soon(), x.A, 0)
			x.Is(err, context.DeadlineExceeded)
			return errors.Is(err, weft.ErrMayHaveTakenEffect)
		})
		x.OK(x.A.Flush(x.Ctx))
		if s := handlerStats(x.Owner, 0); s.Queued != 3 || s.Running != 1 {
			x.Errorf("%d are queued and %d running", s.Queued, s.Running)
		}
		close(release)
		x.OK(<-first)
		x.OK(ask(x.Ctx, x.A, 0))
		x.Eventually("both runs are timed", func() bool { return handlerStats(x.Owner, 0).Latency.Count == 2 })
		if s := handlerStats(x.Owner, 0); started.Load() != 2 || s.NotStarted != 3 || s.Latency.Sum < rig.Moment {
			x.Errorf("%d calls were started, and the counts are %+v", started.Load(), s)
		}
	})
}

func TestHandlerKeepsItsContextAfterItHasReplied(t *testing.T) {
	served(t, func(x *rig.Access) {
		contexts := make(chan context.Context, 2)
		x.OK(x.Owner.Handle(0, func(ctx context.Context, m weft.Message) {
			if bytes.Equal(m.Header(), []byte("watch")) {
				ctx.Done()
			}
			_ = m.Reply(ctx, weft.Buffer{}) // The caller sees a failure.
			contexts <- ctx
		}))
		for _, header := range []string{"watch", ""} {
			ctx, cancel := context.WithCancel(context.WithoutCancel(x.Ctx))
			_, err := x.A.Call(ctx, 0, []byte(header), weft.Buffer{}, weft.Buffer{})
			x.OK(err)
			cancel()
		}
		kept := []context.Context{<-contexts, <-contexts}
		x.OK(x.A.Close())
		runtime.GC()
		x.OK(errors.Join(kept[0].Err(), kept[1].Err()))
		watched := kept[0].Done()
		x.OK(x.Owner.Close())
		<-watched
		x.Is(kept[0].Err(), context.Canceled)
		x.Is(kept[1].Err(), context.Canceled)
	})
}
