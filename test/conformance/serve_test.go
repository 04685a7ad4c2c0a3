package conformance

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestServeRunsUpToItsLimitAtOnce(t *testing.T) {
	const limit, calls = 5, 12
	served(t, func(x *rig.Access) {
		var running atomic.Int32
		release, kept := make(chan struct{}), make(chan *weft.Incoming, calls)
		x.OK(x.Owner.Serve(7, limit, func(ctx context.Context, in *weft.Incoming) error {
			if n := running.Add(1); n > limit {
				x.Errorf("%d handlers run", n)
			}
			defer running.Add(-1)
			<-release
			_, err := in.Payload(ctx)
			kept <- in
			return errors.Join(err, in.Reply(ctx, weft.Buffer{}))
		}))
		requests := make([]*weft.Request, calls)
		for id := range requests {
			requests[id] = new(weft.Request)
			x.OK(x.A.StartCallAlloc(x.Ctx, requests[id], 7, []byte{byte(id)}, weft.Bytes(rig.Payload(id, id*9000))))
		}
		x.Eventually("the limit is reached", func() bool {
			return running.Load() == limit && handlerStats(x.Owner, 7).Queued == calls-limit
		})
		x.Says(x.Owner, "handler for id 7", "5 are running, of at most 5, and 7 more wait")
		close(release)
		x.Wait(requests...)
		for range calls { // Each is still the handler's own.
			in := <-kept
			payload, err := in.Payload(x.Ctx)
			x.OK(err)
			x.Same("a payload that was kept", payload, rig.Payload(int(in.Header[0]), int(in.Header[0])*9000))
			if in.Peer != x.B || in.ID != 7 || !in.IsCall() {
				x.Errorf("a call is described as %+v", in)
			}
		}
	})
}

func TestServersThatCallEachOtherFromTheirHandlersGoOn(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		x, y, a, b := r.Nodes(weft.Config{})
		forward := func(ctx context.Context, in *weft.Incoming) error {
			if hops := in.Header; len(hops) > 0 {
				if _, err := in.Peer.CallAlloc(ctx, 0, hops[1:], weft.Buffer{}); err != nil {
					return err
				}
			}
			return in.Reply(ctx, weft.Buffer{})
		}
		r.OK(errors.Join(x.Serve(0, 0, forward), y.Serve(0, 0, forward)))
		var callers sync.WaitGroup
		for i := range 16 {
			callers.Go(func() {
				if _, err := []*weft.Endpoint{a, b}[i%2].CallAlloc(r.Ctx, 0, make([]byte, 6), weft.Buffer{}); err != nil {
					r.Error(err)
				}
			})
		}
		callers.Wait()
	})
}

func TestClientThatTakesNoReplyHoldsUpNoOther(t *testing.T) {
	const limit = 2
	served(t, func(x *rig.Access) {
		x.OK(x.Owner.Serve(0, limit, func(ctx context.Context, in *weft.Incoming) error {
			return in.Reply(ctx, weft.Bytes(rig.Payload(0, 100_000)))
		}))
		var stuck atomic.Int32
		var callers sync.WaitGroup
		release := make(chan struct{})
		for range 3 * limit {
			callers.Go(func() {
				_, err := x.A.CallFunc(x.Ctx, 0, nil, weft.Buffer{}, func(size int) (weft.Buffer, error) {
					stuck.Add(1)
					<-release
					return weft.Bytes(make([]byte, size)), nil
				})
				if err != nil {
					x.Error(err)
				}
			})
		}
		x.Eventually("the limit is used up", func() bool { return stuck.Load() == limit })
		other, _ := x.Join(x.Open(weft.Config{}), x.Owner)
		_, err := other.CallAlloc(x.Ctx, 0, nil, weft.Buffer{})
		if n := stuck.Load(); err != nil || n != limit {
			x.Errorf("the other client got %v, and the first has %d handlers", err, n)
		}
		close(release)
		callers.Wait()
	})
}

func TestPeersOfAServiceTakeTurns(t *testing.T) {
	served(t, func(x *rig.Access) {
		release, order := make(chan struct{}), make(chan byte, 20)
		x.OK(x.Owner.Serve(0, 1, func(_ context.Context, in *weft.Incoming) error {
			<-release
			order <- in.Header[0]
			return nil
		}))
		other, _ := x.Join(x.Open(weft.Config{}), x.Owner)
		for i, ep := range []*weft.Endpoint{x.A, other} {
			for range 5 {
				x.OK(ep.SendActive(x.Ctx, 0, []byte{'a' + byte(i)}, weft.Buffer{}))
			}
			x.OK(ep.Flush(x.Ctx))
			x.Eventually("one is running", func() bool { return handlerStats(x.Owner, 0).Running == 1 })
		}
		close(release)
		got := make([]byte, 10)
		for i := range got {
			got[i] = <-order
		}
		x.Same("the order", got, []byte("ababababab"))
	})
}

// logLines is a writer that passes on each record of a log.
type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func (l logLines) await(r *rig.Rig, words ...string) {
	r.Helper()
	for {
		select {
		case line := <-l:
			if !strings.Contains(line, words[0]) {
				continue
			}
			for _, word := range words {
				if !strings.Contains(line, word) {
					r.Errorf("%q lacks %q", line, word)
				}
			}
			return
		case <-r.Ctx.Done():
			r.Fatalf("%q was not logged", words)
		}
	}
}

func TestHandlerThatGivesNoReplyFailsOnlyItsCall(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		log := make(logLines, 100)
		_, y, a, _ := r.Nodes(weft.Config{Logger: slog.New(slog.NewTextHandler(log, nil))})
		r.OK(y.Serve(0, 1, func(ctx context.Context, in *weft.Incoming) error {
			switch string(in.Header) {
			case "panic":
				panic("a private matter")
			case "nil pointer":
				return (*weft.CallError)(nil)
			case "exit":
				runtime.Goexit()
			case "twice":
				return errors.Join(in.Reply(ctx, weft.Buffer{}), in.Reply(ctx, weft.Buffer{}))
			case "message":
				return errors.New("the disk is full")
			}
			return nil
		}))
		for header, want := range map[string]string{
			"panic": "panicked", "nil pointer": "panicked", "exit": "without a reply", "return": "without a reply",
		} {
			_, err := a.CallAlloc(r.Ctx, 0, []byte(header), weft.Buffer{})
			r.Is(err, weft.ErrMayHaveTakenEffect, want)
			if strings.Contains(err.Error(), "private") {
				r.Errorf("the caller learns %q", err)
			}
		}
		log.await(r, "a private matter", "level=ERROR", "id=0", "serve_test.go")
		_, err := a.CallAlloc(r.Ctx, 0, []byte("twice"), weft.Buffer{})
		r.OK(err)
		log.await(r, "answered already", "level=WARN")
		r.OK(a.SendActive(r.Ctx, 0, []byte("message"), weft.Buffer{}))
		log.await(r, "the disk is full", "level=WARN")
		if s := handlerStats(y, 0); s.Failed != 6 || s.Latency.Count != 6 {
			r.Errorf("the counts are %+v", s)
		}
	})
}

func TestHandlerOfEitherKindReplacesTheOther(t *testing.T) {
	served(t, func(x *rig.Access) {
		concurrent := func(ctx context.Context, in *weft.Incoming) error { return in.Reply(ctx, weft.Bytes([]byte("serve"))) }
		ordered := func(ctx context.Context, m weft.Message) { _ = m.Reply(ctx, weft.Bytes([]byte("handle"))) }
		answers := func(want string) {
			reply, err := x.A.CallAlloc(x.Ctx, 3, nil, weft.Buffer{})
			x.OK(err)
			x.Same("the reply", reply.Payload, []byte(want))
		}
		x.Is(x.Owner.Serve(3, -1, concurrent), weft.ErrLimit, "-1")
		x.Is(x.Owner.Serve(1024, 0, concurrent), weft.ErrLimit, "1024")
		for range 2 {
			x.OK(x.Owner.Serve(3, 0, concurrent))
			answers("serve")
			if err := x.Owner.Handle(3, ordered); !strings.Contains(fmt.Sprint(err), "has a handler already") {
				x.Fatalf("a second handler gave %v", err)
			}
			x.OK(x.Owner.Serve(3, 0, nil))
			notStarted(x.Rig, ask(x.Ctx, x.A, 3), weft.ErrNoHandler)
			x.OK(x.Owner.Handle(3, ordered))
			answers("handle")
			x.OK(x.Owner.Handle(3, nil))
		}
	})
}
