package conformance

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestShutdownFinishesWhatHasArrivedAndRefusesTheRest(t *testing.T) {
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		release := make(chan struct{})
		set(0, func(ctx context.Context, a answerer) error {
			<-release
			return echo(ctx, a)
		})
		set(1, func(context.Context, answerer) error { return nil })
		l := x.Listen(x.Owner)
		var calls [3]weft.Request
		for i := range calls {
			x.OK(x.A.StartCallAlloc(x.Ctx, &calls[i], 0, nil, weft.Bytes(rig.Payload(i, i*100_000))))
		}
		x.Eventually("all have arrived", func() bool {
			s := handlerStats(x.Owner, 0)
			return s.Queued+s.Running == len(calls)
		})

		stopped := rig.Async(func() error { return x.Owner.Shutdown(x.Ctx) })
		x.Eventually("the peer is told", func() bool {
			return errors.Is(x.A.SendActive(x.Ctx, 1, nil, weft.Buffer{}), weft.ErrShutdown)
		})
		notStarted(x.Rig, ask(x.Ctx, x.A, 1), weft.ErrShutdown)
		_, err := net.Dial("tcp", l.Addr().String())
		x.Is(err, syscall.ECONNREFUSED)
		close(release)
		for i := range calls {
			x.Wait(&calls[i])
			x.Same("a reply", calls[i].Reply().Payload, rig.Payload(i, i*100_000))
		}
		x.OK(<-stopped)
		<-x.A.Done()
		x.Is(x.Owner.Shutdown(x.Ctx), net.ErrClosed)
	})
}

func TestShutdownThatRunsOutOfTimeLeavesStartedCallsInDoubt(t *testing.T) {
	served(t, func(x *rig.Access) {
		started, ended := make(chan struct{}), make(chan struct{})
		x.OK(x.Owner.Serve(0, 1, func(ctx context.Context, _ *weft.Incoming) error {
			close(started)
			<-ctx.Done()
			close(ended)
			return ctx.Err()
		}))
		called := rig.Async(func() error { return ask(x.Ctx, x.A, 0) })
		<-started
		x.Is(x.Owner.Shutdown(x.Soon()), context.DeadlineExceeded, "calls without an answer: 1")
		x.Is(<-called, weft.ErrMayHaveTakenEffect)
		<-ended
	})
}

func TestShutdownWaitsForAReplyThatComesAfterItsHandlerHasReturned(t *testing.T) {
	served(t, func(x *rig.Access) {
		held := make(chan weft.Message, 1)
		x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) { held <- m }))
		called := rig.Async(func() error { return ask(x.Ctx, x.A, 0) })
		m := <-held
		stopped := rig.Async(func() error { return x.Owner.Shutdown(x.Ctx) })
		time.Sleep(rig.Moment)
		x.OK(m.Reply(x.Ctx, weft.Buffer{}))
		x.OK(<-called)
		x.OK(<-stopped)
	})
}

// countingServer listens, and counts the calls that it starts.
func countingServer(r *rig.Rig, started *atomic.Int64) (*weft.Node, string) {
	n := r.Open(weft.Config{})
	r.OK(n.Serve(0, 4, func(ctx context.Context, in *weft.Incoming) error {
		started.Add(1)
		return echo(ctx, in)
	}))
	return n, r.Listen(n).Addr().String()
}

func newClient(r *rig.Rig, addresses ...string) *weft.Client {
	c, err := r.Open(weft.Config{}).NewClient(weft.ClientConfig{}, addresses...)
	r.OK(err)
	return c
}

func TestClientLosesNoCallAndRepeatsNoneWhileServersShutDown(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		var started, answered atomic.Int64
		var servers [3]*weft.Node
		var addresses [3]string
		for i := range servers {
			servers[i], addresses[i] = countingServer(r, &started)
		}
		c := newClient(r, addresses[:]...)
		var stop atomic.Bool
		var callers sync.WaitGroup
		for i := range 8 {
			callers.Go(func() {
				for payload := make([]byte, i%2*70_000); !stop.Load(); answered.Add(1) {
					if _, err := c.CallAlloc(r.Ctx, 0, nil, weft.Bytes(payload)); err != nil {
						r.Error(err)
						return
					}
				}
			})
		}
		for i, server := range servers {
			r.Eventually("the next server is called", func() bool { return handlerStats(server, 0).Latency.Count > 20 })
			if i < len(servers)-1 {
				r.OK(server.Shutdown(r.Ctx))
			}
		}
		stop.Store(true)
		callers.Wait()
		if started.Load() != answered.Load() {
			r.Errorf("%d calls were started, and %d answered", started.Load(), answered.Load())
		}
		r.OK(c.Close())
		r.Is(c.Close(), net.ErrClosed)
		_, err := c.CallAlloc(r.Ctx, 0, nil, weft.Buffer{})
		notStarted(r, err, net.ErrClosed)
	})
}

func TestClientDoesNotRepeatACallWhoseServerWasLost(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		var started atomic.Int64
		server, address := countingServer(r, &started)
		r.OK(server.Serve(1, 0, func(_ context.Context, in *weft.Incoming) error {
			started.Add(1)
			in.Peer.Abort()
			return nil
		}))
		c := newClient(r, address)
		_, err := c.Call(r.Ctx, 1, nil, weft.Buffer{}, weft.Buffer{})
		r.Is(err, weft.ErrPeerLost)
		r.Is(err, weft.ErrMayHaveTakenEffect)
		ep, err := c.Endpoint(r.Ctx)
		r.OK(err)
		r.OK(ask(r.Ctx, ep, 0))
		_, err = c.Call(r.Ctx, 2, nil, weft.Buffer{}, weft.Buffer{})
		notStarted(r, err, weft.ErrNoHandler)
		if started.Load() != 2 {
			r.Errorf("%d calls were started", started.Load())
		}
	})
}

func TestShutdownWaitsForLargeTransfersThatOutliveTheirHandler(t *testing.T) {
	const size = 200_000
	served(t, func(x *rig.Access) {
		replied := make(chan error, 1)
		x.OK(x.Owner.Handle(0, func(ctx context.Context, m weft.Message) {
			go func() { replied <- m.Reply(ctx, weft.Bytes(rig.Payload(0, size))) }()
		}))
		var stopped <-chan error
		got := make([]byte, size)
		_, err := x.A.CallFunc(x.Ctx, 0, nil, weft.Buffer{}, func(int) (weft.Buffer, error) {
			stopped = rig.Async(func() error { return x.Owner.Shutdown(x.Ctx) })
			time.Sleep(rig.Moment)
			return weft.Bytes(got), nil
		})
		x.OK(errors.Join(err, <-replied, <-stopped))
		x.Same("the reply", got, rig.Payload(0, size))
	})
	served(t, func(x *rig.Access) {
		var fetch weft.Request
		got, stopped := make([]byte, rig.Large), make(chan error, 1)
		x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) {
			err := m.StartFetch(&fetch, weft.Bytes(got))
			go func() { stopped <- errors.Join(err, x.Owner.Shutdown(x.Ctx)) }()
		}))
		x.OK(x.A.SendActive(x.Ctx, 0, nil, weft.Bytes(rig.Payload(0, rig.Large))))
		x.OK(<-stopped)
		x.Wait(&fetch)
		x.Same("the payload", got, rig.Payload(0, rig.Large))
	})
}

func TestShutdownWaitsForTheMessagesOfAClosedEndpoint(t *testing.T) {
	bothKinds(t, func(x *rig.Access, set func(int, func(context.Context, answerer) error)) {
		release, live := make(chan struct{}), new(atomic.Int32)
		set(0, func(ctx context.Context, _ answerer) error {
			<-release
			if ctx.Err() == nil {
				live.Add(1)
			}
			return nil
		})
		for range 10 {
			x.OK(x.A.SendActive(x.Ctx, 0, nil, weft.Buffer{}))
		}
		x.OK(errors.Join(x.A.Close(), x.B.Close()))
		time.AfterFunc(rig.Moment, func() { close(release) })
		x.OK(x.Owner.Shutdown(x.Ctx))
		if live.Load() != 10 {
			x.Errorf("%d of 10 messages were handled before the node closed", live.Load())
		}
	})
}

func TestShutdownClosesAnEndpointThatWasNeverAccepted(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		server, address := countingServer(r, new(atomic.Int64))
		ep := r.Dial(r.Open(weft.Config{}), address)
		r.OK(ep.Flush(r.Ctx))
		r.OK(server.Shutdown(r.Ctx))
		<-ep.Done()
		r.Is(ep.Err(), io.EOF)
	})
}
