package service

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/wefttest"
)

// world is a network in a bubble.
type world struct {
	*testing.T
	*wefttest.Network
}

func inBubble(t *testing.T, test func(world)) {
	synctest.Test(t, func(t *testing.T) { test(world{t, wefttest.NewNetwork(t)}) })
}

func (w world) ok(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w world) node() *weft.Node { return w.Open(weft.Config{Logger: slog.New(slog.DiscardHandler)}) }

// server replies with its address, after the duration that is in the header.
func (w world) server(address string) *weft.Node {
	n := w.node()
	w.ok(n.Serve(0, 0, func(ctx context.Context, in *weft.Incoming) error {
		work, _ := time.ParseDuration(string(in.Header)) // An empty header is no time.
		select {
		case <-time.After(work):
		case <-ctx.Done():
		}
		return in.Reply(ctx, weft.Bytes([]byte(address)))
	}))
	_, err := n.Listen(address)
	w.ok(err)
	return n
}

func (w world) client(cfg weft.ClientConfig, addresses ...string) *weft.Client {
	c, err := w.node().NewClient(cfg, addresses...)
	w.ok(err)
	return c
}

// outcome is what has become of a call.
type outcome struct {
	server string
	took   time.Duration
	err    error
}

func (w world) call(c *weft.Client, work string, limit time.Duration) outcome {
	ctx, cancel := context.WithTimeout(w.Context(), limit)
	defer cancel()
	began := time.Now()
	reply, err := c.CallAlloc(ctx, 0, []byte(work), weft.Buffer{})
	return outcome{string(reply.Payload), time.Since(began), err}
}

func (o outcome) safeToRepeat(cause error) bool {
	return errors.Is(o.err, cause) && !errors.Is(o.err, weft.ErrMayHaveTakenEffect)
}

func TestClientWaitsForItsServerWithPausesThatGrowToASecond(t *testing.T) {
	for _, absence := range []time.Duration{50 * time.Millisecond, time.Minute} {
		inBubble(t, func(w world) {
			c := w.client(weft.ClientConfig{}, "a:1")
			time.AfterFunc(absence, func() { w.server("a:1") })
			if got := w.call(c, "", time.Hour); got.err != nil || got.took > absence+min(2*absence, time.Second) {
				w.Errorf("a server that came after %v gave %+v", absence, got)
			}
		})
	}
}

func TestClientBacksOffFromAServerThatDropsEachConnection(t *testing.T) {
	inBubble(t, func(w world) {
		l, err := w.node().Listen("a:1")
		w.ok(err)
		w.client(weft.ClientConfig{}, "a:1")
		ctx, cancel := context.WithTimeout(w.Context(), time.Minute)
		defer cancel()
		dials := 0
		for ep, err := l.Accept(ctx); err == nil; ep, err = l.Accept(ctx) {
			dials++
			ep.Abort()
		}
		if dials < 60 || dials > 90 {
			w.Errorf("the client dialled %d times in a minute", dials)
		}
	})
}

func TestCallWithNoServerSaysWhy(t *testing.T) {
	inBubble(t, func(w world) {
		got := w.call(w.client(weft.ClientConfig{}, "a:1", "b:2"), "", time.Second)
		if !got.safeToRepeat(context.DeadlineExceeded) || !strings.Contains(got.err.Error(), "b:2: connect") {
			w.Errorf("a client that waits gave %+v", got)
		}
		got = w.call(w.client(weft.ClientConfig{FailFast: true}, "a:1"), "", time.Second)
		if !got.safeToRepeat(syscall.ECONNREFUSED) || got.took != 0 {
			w.Errorf("a client that fails fast gave %+v", got)
		}
		if got := w.call(w.client(weft.ClientConfig{}, "no port"), "", time.Second); got.err == nil || got.took != 0 {
			w.Errorf("a malformed address gave %+v", got)
		}
		for want, cfg := range map[string]weft.ClientConfig{"needs an address": {}, "Ping is -1s": {Ping: -time.Second}} {
			addresses := []string{"a:1"}[:min(1, -cfg.Ping)]
			if _, err := w.node().NewClient(cfg, addresses...); !strings.Contains(fmt.Sprint(err), want) {
				w.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

func TestPingGivesUpAStuckPeerAndNotABusyOne(t *testing.T) {
	inBubble(t, func(w world) {
		first := w.server("a:1")
		w.server("b:1")
		c := w.client(weft.ClientConfig{Ping: time.Second}, "a:1", "b:1")
		if got := w.call(c, "1m", time.Hour); got != (outcome{"a:1", time.Minute, nil}) {
			w.Errorf("a slow handler gave %+v", got)
		}
		w.Stall(first)
		got := w.call(c, "", time.Hour)
		if !errors.Is(got.err, weft.ErrPeerLost) || !strings.Contains(got.err.Error(), "ping") ||
			got.safeToRepeat(weft.ErrPeerLost) || got.took < time.Second || got.took > 2*time.Second {
			w.Errorf("a stuck peer gave %+v", got)
		}
		if got := w.call(c, "", time.Hour); got != (outcome{server: "b:1"}) {
			w.Errorf("the next call gave %+v", got)
		}
		fresh := w.client(weft.ClientConfig{Ping: time.Second}, "a:1", "b:1")
		if got := w.call(fresh, "", time.Hour); got != (outcome{"b:1", 2 * time.Second, nil}) {
			w.Errorf("a new client gave %+v", got)
		}
	})
}

func TestClientGivesASlowHandshakeMoreTimeThanItsPing(t *testing.T) {
	inBubble(t, func(w world) {
		w.server("a:1")
		w.SetDelay(time.Second)
		_, err := w.client(weft.ClientConfig{Ping: 100 * time.Millisecond}, "a:1").Endpoint(w.Context())
		w.ok(err)
	})
}

func TestCallThatCrossesAShutdownIsRepeatedElsewhere(t *testing.T) {
	// The call meets a server that is draining if that has other work, and else one that has closed.
	for _, work := range []string{"", "1m"} {
		inBubble(t, func(w world) {
			first := w.server("a:1")
			w.server("b:1")
			c := w.client(weft.ClientConfig{}, "a:1", "b:1")
			var tasks sync.WaitGroup
			defer tasks.Wait()
			tasks.Go(func() {
				if got := w.call(c, work, time.Hour); got.err != nil || got.server != "a:1" {
					w.Errorf("the earlier call gave %+v", got)
				}
			})
			time.Sleep(time.Second)
			w.SetDelay(time.Second)
			tasks.Go(func() {
				time.Sleep(time.Second / 2)
				if err := first.Shutdown(w.Context()); err != nil {
					w.Error(err)
				}
			})
			if got := w.call(c, "", time.Hour); got.err != nil || got.server != "b:1" {
				w.Errorf("the call that crossed gave %+v", got)
			}
		})
	}
}

func TestOverloadedHandlerGoesOnAnswering(t *testing.T) {
	const callers, deadline = 64, 50 * time.Millisecond
	kinds := map[string]func(n *weft.Node, work time.Duration) error{
		"Handle": func(n *weft.Node, work time.Duration) error {
			return n.Handle(0, func(ctx context.Context, m weft.Message) {
				time.Sleep(work)
				_ = m.Reply(ctx, weft.Buffer{}) // The callers count the failures.
			})
		},
		"Serve": func(n *weft.Node, work time.Duration) error {
			return n.Serve(0, 1, func(ctx context.Context, in *weft.Incoming) error {
				time.Sleep(work)
				return in.Reply(ctx, weft.Buffer{})
			})
		},
	}
	for kind, set := range kinds {
		for _, work := range []time.Duration{time.Millisecond, 15 * time.Millisecond} {
			inBubble(t, func(w world) {
				server := w.node()
				w.ok(set(server, work))
				ep, _ := w.Connect(w.node(), server)
				w.SetDelay(100 * time.Microsecond)
				var successes atomic.Int64
				var all sync.WaitGroup
				began := time.Now()
				for range callers {
					all.Go(func() {
						for time.Since(began) < time.Second {
							ctx, cancel := context.WithTimeout(w.Context(), deadline)
							_, err := ep.Call(ctx, 0, nil, weft.Buffer{}, weft.Buffer{})
							cancel()
							switch at := time.Since(began); {
							case err == nil && at > time.Second/2 && at <= time.Second:
								successes.Add(1)
							case err != nil && !errors.Is(err, context.DeadlineExceeded):
								w.Error(err)
							}
						}
					})
				}
				all.Wait()
				time.Sleep(time.Second)
				if got, capacity := successes.Load(), int64(time.Second/2/work); got < capacity*9/10 {
					w.Errorf("%s with %v of work answered %d calls, and could answer %d", kind, work, got, capacity)
				}
			})
		}
	}
}

func TestOneLongRunTurnsNoFreshCallAway(t *testing.T) {
	inBubble(t, func(w world) {
		w.server("a:1")
		c := w.client(weft.ClientConfig{}, "a:1")
		w.ok(w.call(c, "1h", 2*time.Hour).err)
		w.ok(w.call(c, "1ms", 2*time.Millisecond).err)
	})
}

// slowWriter takes a second for each record of a log.
type slowWriter struct{}

func (slowWriter) Write(p []byte) (int, error) {
	time.Sleep(time.Second)
	return len(p), nil
}

func TestSlowLoggerDoesNotHoldShutdownPastItsDeadline(t *testing.T) {
	inBubble(t, func(w world) {
		server := w.Open(weft.Config{Logger: slog.New(slog.NewTextHandler(slowWriter{}, nil))})
		for range 10 {
			ep, _ := w.Connect(w.node(), server)
			ep.Abort()
		}
		synctest.Wait()
		ctx, cancel := context.WithTimeout(w.Context(), 3*time.Second)
		defer cancel()
		began := time.Now()
		err := server.Shutdown(ctx)
		if took := time.Since(began); took != 3*time.Second || !errors.Is(err, context.DeadlineExceeded) {
			w.Errorf("Shutdown gave %v after %v", err, took)
		}
		time.Sleep(time.Second)
	})
}

func TestClientThatHasLeftIsKeptWhileItsMessageIsClaimed(t *testing.T) {
	inBubble(t, func(w world) {
		server := w.server("a:1")
		ep, err := w.node().Dial(w.Context(), "a:1")
		w.ok(err)
		w.ok(ep.Send(w.Context(), 1, weft.Buffer{}))
		_, err = server.Claim(w.Context(), weft.Match{Tag: 1})
		w.ok(errors.Join(err, ep.Close()))
		synctest.Wait()
		if n := server.Stats().Paths[0].Endpoints; n != 1 {
			w.Errorf("the node has %d endpoints", n)
		}
	})
}

func TestReplyThatItsCallerDropsIsNoWarning(t *testing.T) {
	inBubble(t, func(w world) {
		var log strings.Builder
		server := w.Open(weft.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		w.ok(server.Serve(0, 0, func(ctx context.Context, in *weft.Incoming) error {
			return in.Reply(ctx, weft.Bytes(make([]byte, 100_000)))
		}))
		ep, _ := w.Connect(w.node(), server)
		_, _ = ep.CallFunc(w.Context(), 0, nil, weft.Buffer{}, func(int) (weft.Buffer, error) {
			return weft.Buffer{}, errors.New("no room")
		})
		w.ok(server.Shutdown(w.Context()))
		if failed := server.Stats().Handlers[0].Failed; log.Len() > 0 || failed != 1 {
			w.Errorf("%d handlers failed, and the log has %q", failed, log.String())
		}
	})
}

func TestSendsOfAClosingQueueShareOneWaitForAStuckPeer(t *testing.T) {
	inBubble(t, func(w world) {
		sender, receiver := w.node(), w.node()
		a, b := w.Connect(sender, receiver)
		queue, err := weft.NewCompletionQueue[int](sender, 10)
		w.ok(err)
		w.SetDelay(time.Second)
		var sends [10]weft.Request
		for i := range sends {
			w.ok(b.StartRecv(new(weft.Request), weft.Match{}, weft.Bytes(make([]byte, 100_000))))
			w.ok(a.StartSendSync(&sends[i], 0, weft.Bytes(make([]byte, 100_000))))
			w.ok(queue.Add(&sends[i], i))
		}
		time.Sleep(2500 * time.Millisecond) // The bytes are on their way.
		w.Stall(receiver)
		began := time.Now()
		queue.Close()
		_, err = sends[0].Wait(w.Context())
		if took := time.Since(began); took != 100*time.Millisecond || !errors.Is(err, weft.ErrMayHaveTakenEffect) {
			w.Errorf("Close took %v, and a send gave %v", took, err)
		}
	})
}

func TestNodeFollowsOnlyTheLatestContextsThatHandlersHaveDropped(t *testing.T) {
	const kept = 4096
	inBubble(t, func(w world) {
		server, channels := w.node(), make(chan (<-chan struct{}), 1)
		w.ok(server.Handle(0, func(ctx context.Context, m weft.Message) {
			channels <- ctx.Done()
			_ = m.Reply(ctx, weft.Buffer{}) // The caller sees a failure.
		}))
		ep, _ := w.Connect(w.node(), server)
		ctx, cancel := context.WithTimeout(w.Context(), time.Hour)
		defer cancel()
		call := func(times int) (done <-chan struct{}) {
			for range times {
				_, err := ep.Call(ctx, 0, nil, weft.Buffer{}, weft.Buffer{})
				w.ok(err)
				done = <-channels
			}
			return done
		}
		ended := func(done <-chan struct{}) bool {
			select {
			case <-done:
				return true
			default:
				return false
			}
		}
		old, recent := call(1), call(kept)
		for i := 0; i < 100 && !ended(old); i++ {
			call(40)
			runtime.GC()
		}
		if !ended(old) || ended(recent) {
			w.Errorf("the old context has ended: %v; the recent one has: %v", ended(old), ended(recent))
		}
		w.ok(server.Close())
		<-recent
	})
}

func TestReplyAfterTheDeadlineFailsBeforeTheCallerHasSaidSo(t *testing.T) {
	inBubble(t, func(w world) {
		server, replied := w.node(), make(chan error, 1)
		w.ok(server.Serve(0, 0, func(ctx context.Context, in *weft.Incoming) error {
			w.SetDelay(time.Hour)
			time.Sleep(2 * time.Second)
			replied <- in.Reply(context.WithoutCancel(ctx), weft.Buffer{})
			return nil
		}))
		ep, _ := w.Connect(w.node(), server)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		_, _ = ep.CallAlloc(ctx, 0, nil, weft.Buffer{}) // Its deadline passes.
		if err := <-replied; !errors.Is(err, weft.ErrAbandoned) {
			w.Errorf("the reply gave %v", err)
		}
	})
}

func TestLateReplyEndsItsCallThoughTheCallerIsSilent(t *testing.T) {
	inBubble(t, func(w world) {
		server := w.node()
		w.ok(server.Handle(0, func(ctx context.Context, m weft.Message) {
			w.SetDelay(time.Hour)
			time.Sleep(2 * time.Second)
			_ = m.Reply(ctx, weft.Buffer{}) // It is too late.
		}))
		ep, _ := w.Connect(w.node(), server)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		_, _ = ep.CallAlloc(ctx, 0, nil, weft.Buffer{}) // Its deadline passes.
		began := time.Now()
		_ = server.Shutdown(w.Context()) // The close cannot reach the caller in time.
		if took := time.Since(began); took > time.Minute {
			w.Errorf("Shutdown took %v", took)
		}
	})
}
