package conformance

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests use one node from many goroutines at once, on many endpoints.

// crowdSize returns a number of clients that is well over that of the Ps.
func crowdSize() int { return max(12, 3*runtime.GOMAXPROCS(0)) }

// crowd is two nodes with many connections between them.
type crowd struct {
	*rig.Rig
	client, server *weft.Node
	near, far      []*weft.Endpoint
}

func newCrowd(r *rig.Rig, size int) *crowd {
	c := &crowd{Rig: r, client: r.Open(weft.Config{}), server: r.Open(weft.Config{})}
	for range size {
		near, far := r.Join(c.client, c.server)
		c.near, c.far = append(c.near, near), append(c.far, far)
	}
	return c
}

// requestSize is mostly small, and now and then over the eager limit.
func requestSize(round int) int {
	return [...]int{8, 64, 1000, 41, 64, 8, 70 << 10}[round%7]
}

// A way sends a request from near, and receives its echo into reply.
type way func(ctx context.Context, near *weft.Endpoint, request, reply []byte) error

const (
	echoTag, anyPeerTag = 1, 2
	echoID              = 3
)

func byTag(tag weft.Tag) way {
	return func(ctx context.Context, near *weft.Endpoint, request, reply []byte) error {
		err := near.Send(ctx, tag, weft.Bytes(request))
		if err == nil {
			_, err = near.Recv(ctx, tag, weft.Bytes(reply))
		}
		return err
	}
}

func byWaitAny(ctx context.Context, near *weft.Endpoint, request, reply []byte) error {
	requests := []*weft.Request{{}, {}}
	err := errors.Join(
		near.StartRecv(requests[0], weft.Match{Tag: echoTag}, weft.Bytes(reply)),
		near.StartSend(requests[1], echoTag, weft.Bytes(request)))
	for left := len(requests); left > 0 && err == nil; left-- {
		var i int
		i, err = weft.WaitAny(ctx, requests...)
		if err == nil {
			_, err = requests[i].Wait(ctx)
			requests[i] = nil
		}
	}
	return err
}

func byCall(ctx context.Context, near *weft.Endpoint, request, reply []byte) error {
	_, err := near.Call(ctx, echoID, nil, weft.Bytes(request), weft.Bytes(reply))
	return err
}

func byStream(_ context.Context, near *weft.Endpoint, request, reply []byte) error {
	_, err := near.Conn().Write(request)
	if err == nil {
		_, err = io.ReadFull(near.Conn(), reply)
	}
	return err
}

// serveEchoes echoes every way until the test ends.
func (c *crowd) serveEchoes() {
	var servers errgroup.Group
	echoTags := func(from interface {
		Recv(context.Context, weft.Match, weft.Buffer) (weft.Status, error)
	}, tag weft.Tag,
	) func() error {
		return func() error {
			for buf := make([]byte, 70<<10); ; {
				st, err := from.Recv(c.Ctx, weft.Match{Tag: tag}, weft.Bytes(buf))
				if err == nil {
					err = st.Peer.Send(c.Ctx, tag, weft.Bytes(buf[:st.Len]))
				}
				if err != nil {
					return err
				}
			}
		}
	}
	for _, far := range c.far {
		servers.Go(echoTags(matchOn{far}, echoTag))
		servers.Go(func() error { _, err := io.Copy(far.Conn(), far.Conn()); return err })
	}
	for range 3 {
		servers.Go(echoTags(c.server, anyPeerTag))
	}
	c.OK(c.server.Handle(echoID, func(ctx context.Context, m weft.Message) {
		_ = m.Reply(ctx, weft.Bytes(m.Payload())) // The caller sees any failure.
	}))
	c.Cleanup(func() {
		for _, far := range c.far {
			far.Abort()
		}
		_ = servers.Wait() // They end with the test's context, or with their endpoints.
	})
}

type matchOn struct{ *weft.Endpoint }

func (m matchOn) Recv(ctx context.Context, match weft.Match, buf weft.Buffer) (weft.Status, error) {
	return m.RecvMatch(ctx, match, buf)
}

// request has every client make requests, by each way in turn, for as long as goOn says. It checks the replies.
func (c *crowd) request(goOn func(round int) bool) {
	ways := []way{byTag(echoTag), byStream, byCall, byTag(anyPeerTag), byWaitAny}
	clients, ctx := errgroup.WithContext(c.Ctx)
	for i, near := range c.near {
		clients.Go(func() error {
			for round := 0; goOn(round); round++ {
				request := rig.Payload(i+round, requestSize(i+round))
				reply := make([]byte, len(request))
				if err := ways[round%len(ways)](ctx, near, request, reply); err != nil {
					return err
				}
				if !bytes.Equal(reply, request) {
					return fmt.Errorf("client %d got a wrong reply in round %d", i, round)
				}
			}
			return nil
		})
	}
	c.OK(clients.Wait())
}

// No client stops until the slowest has had its rounds, so one that starved would hang the test.
func TestCrowdOfClientsGetsEveryReplyAndNoneStarves(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		c := newCrowd(r, crowdSize())
		c.serveEchoes()
		var behind atomic.Int64
		behind.Store(int64(len(c.near)))
		c.request(func(round int) bool {
			if round == 35 {
				behind.Add(-1)
			}
			return behind.Load() > 0
		})
	})
}

func TestCrowdIsServedBesideGoroutinesThatKeepEveryPBusy(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths()[:1], func(r *rig.Rig) {
		c := newCrowd(r, crowdSize())
		c.serveEchoes()
		var stop atomic.Bool
		defer stop.Store(true)
		for range runtime.GOMAXPROCS(0) {
			go func() {
				for !stop.Load() {
					continue
				}
			}()
		}
		c.request(func(round int) bool { return round < 5 })
	})
}

// Guarantees 1 and 2. Receives for any peer race with each endpoint's own, and all of them keep giving up.
func TestRacingReceivesTakeEachMessageOnceAndInOrder(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		const senders, messages = 6, 400
		c := newCrowd(r, senders)
		var times [senders][messages]atomic.Int32
		var received atomic.Int32
		tasks, ctx := errgroup.WithContext(r.Ctx)
		receive := func(recv func(context.Context, weft.Match, weft.Buffer) (weft.Status, error)) error {
			var next [senders]uint32
			for buf := make([]byte, 8); received.Load() < senders*messages && ctx.Err() == nil; {
				brief, cancel := context.WithTimeout(ctx, 300*time.Microsecond)
				_, err := recv(brief, rig.AnyTag, weft.Bytes(buf))
				cancel()
				if errors.Is(err, context.DeadlineExceeded) {
					continue
				}
				from, n := binary.LittleEndian.Uint32(buf), binary.LittleEndian.Uint32(buf[4:])
				if err != nil || n < next[from] || times[from][n].Add(1) != 1 {
					return errors.Join(err, fmt.Errorf("message %d of sender %d came twice or out of order", n, from))
				}
				next[from] = n + 1
				received.Add(1)
			}
			return ctx.Err()
		}
		for i := range senders {
			tasks.Go(func() error { return receive(c.far[i].RecvMatch) })
			tasks.Go(func() error { return receive(c.server.Recv) })
			tasks.Go(func() (err error) {
				for n := 0; n < messages && err == nil; n++ {
					err = c.near[i].Send(ctx, weft.Tag(n%3), rig.Word(uint64(i)|uint64(n)<<32))
				}
				return err
			})
		}
		r.OK(tasks.Wait())
	})
}

// Guarantee 4. Each wait polls for the whole node, and always finds another endpoint's traffic.
func TestDeadlinesHoldWhileOtherTrafficFlows(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		c := newCrowd(r, 2)
		region := r.Region(c.server, false, 16, weft.CanWrite)
		remote := r.Attach(c.near[0], region.Key())
		var stop atomic.Bool
		flood := rig.Async(func() (err error) {
			for !stop.Load() && err == nil {
				err = remote.Put(r.Ctx, 0, rig.Word(1))
			}
			return err
		})
		quiet, never := r.StartRecv(c.far[1], weft.Match{Tag: 9}, 0), weft.Condition{Is: weft.Equal, Value: 1}
		for _, wait := range []func(context.Context) error{
			func(ctx context.Context) error { _, err := c.server.Recv(ctx, rig.AnyTag, weft.Buffer{}); return err },
			func(ctx context.Context) error { _, err := c.far[1].Recv(ctx, 1, weft.Buffer{}); return err },
			func(ctx context.Context) error { _, err := weft.WaitAny(ctx, &quiet.Request); return err },
			func(ctx context.Context) error { _, err := region.WaitUntil(ctx, 8, never); return err },
		} {
			ctx, cancel := context.WithTimeout(r.Ctx, 2*time.Millisecond)
			r.Is(wait(ctx), context.DeadlineExceeded)
			cancel()
		}
		stop.Store(true)
		r.OK(<-flood)
	})
}

func TestRequestMovesAmongEndpointsAndTheNode(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		c := newCrowd(r, 3)
		var request weft.Request
		for id := range 60 {
			i, buf := id%len(c.far), make([]byte, requestSize(id))
			from := []rig.Receiver{c.far[i], c.server}[id%2]
			r.OK(from.StartRecv(&request, rig.AnyTag, weft.Bytes(buf)))
			for _, elsewhere := range []rig.Receiver{c.far[(i+1)%len(c.far)], c.server} {
				if err := elsewhere.StartRecv(&request, rig.AnyTag, weft.Buffer{}); err == nil {
					r.Fatal("a request that is in use was started again")
				}
			}
			r.Send(c.near[i], 1, id, len(buf))
			st, err := request.Wait(r.Ctx)
			r.OK(err)
			r.Holds(st, buf, id, len(buf))
		}
	})
}

// Guarantee 4. The endpoints of two nodes may share the means by which they wake each other.
func TestClientsGoOnWhileTheirNeighboursComeAndGo(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		c := newCrowd(r, 1)
		first, firstFar := c.near[0], c.far[0]
		c.near, c.far = nil, nil
		for range 4 {
			near, far := r.Join(c.client, c.server)
			c.near, c.far = append(c.near, near), append(c.far, far)
		}
		c.serveEchoes()
		for near, far, turn := first, firstFar, 0; turn < 6; turn++ {
			time.Sleep(3 * time.Millisecond) // Both nodes fall asleep.
			[]*weft.Endpoint{near, far}[turn%2].Abort()
			_ = []*weft.Endpoint{far, near}[turn%2].Send(r.Ctx, 1, weft.Buffer{}) // It may know of the abort.
			c.request(func(round int) bool { return round < 2 })
			near, far = r.Join(c.client, c.server)
		}
	})
}
