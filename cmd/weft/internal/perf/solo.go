package perf

import (
	"context"
	"math"
	"net"

	"github.com/weftcomm/weft"
)

// soloBytes is the longest write to a stream that is sure to need no reader yet.
const soloBytes = 1 << 20

// solo reports whether one goroutine plays both sides, as one thread does in
// ucx_perftest's loopback. Two goroutines that share a P would measure how long
// each takes to sleep and to wake the other.
func (c Case) solo(t Test) bool {
	return c.Loopback && (t.family == ofTags || t.family == ofBytes && c.Size <= soloBytes || t.region && t.pingPong)
}

// pairUp gives each thread a node that has dialled itself at host, with a lane on each end.
func (c *crew) pairUp(ctx context.Context, p plan, host string) error {
	for thread := range p.Threads {
		node, err := c.open(p.config())
		if err != nil {
			return err
		}
		dialled, accepted, err := dialSelf(ctx, node, host)
		if err != nil {
			return err
		}
		near := newLane(p, node, dialled, thread, true)
		near.partner = newLane(p, node, accepted, thread, false)
		c.lanes = append(c.lanes, near)
		pair := crew{lanes: []*lane{near, near.partner}}
		if err := pair.each(ctx, func(ctx context.Context, _ int, l *lane) error { return l.prepare(ctx) }); err != nil {
			return err
		}
		near.loop = soloLoop{near.loop, near}
	}
	return nil
}

func dialSelf(ctx context.Context, node *weft.Node, host string) (dialled, accepted *weft.Endpoint, err error) {
	listener, err := node.Listen(net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	dialled, err = node.Dial(ctx, listener.Addr().String())
	if err != nil {
		return nil, nil, err
	}
	for {
		accepted, err = listener.Accept(ctx)
		if err != nil || accepted.RemoteAddr().String() == dialled.LocalAddr().String() {
			return dialled, accepted, err
		}
		accepted.Abort()
	}
}

// soloLoop runs both ends of a loop, a message at a time.
type soloLoop struct {
	loop
	near *lane
}

func (s soloLoop) round(ctx context.Context, m *meter) error {
	far := s.near.partner
	var there, back func(context.Context) error
	switch near := s.loop.(type) {
	case *pong:
		other := far.loop.(*pong)
		there, back = inTurn(near.send, other.await), inTurn(other.send, near.await)
	case *byteStream:
		other := far.loop.(*byteStream)
		defer near.heed(ctx)()
		defer other.heed(ctx)()
		there, back = near.passTo(other), other.passTo(near)
	default:
		a, b := stepwise{tagged{s.near}}, stepwise{tagged{far}}
		there, back = a.passTo(b), b.passTo(a)
	}
	if s.near.test.pingPong {
		return bounce(ctx, m, there, back)
	}
	return s.near.flow(ctx, m, math.MaxInt64, func(ctx context.Context, _ *weft.Request, _ int) error { return there(ctx) })
}

func inTurn(first, second func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		if err := first(ctx); err != nil {
			return err
		}
		return second(ctx)
	}
}

func (s *byteStream) passTo(to *byteStream) func(context.Context) error {
	return inTurn(func(ctx context.Context) error { return s.write(ctx, nil, 0) }, func(context.Context) error { return to.read() })
}

// passTo does not wait for its send before the receive, which a large or synchronous one needs.
func (l stepwise) passTo(to stepwise) func(context.Context) error {
	return func(ctx context.Context) error {
		err := l.startSend(&l.requests[0], l.bufs[0])
		if err == nil {
			err = to.receive(ctx)
		}
		if err == nil {
			_, err = l.await(ctx, &l.requests[0])
		}
		return err
	}
}
