package loops

import (
	"context"
	"math"
	"net"

	"github.com/weftcomm/weft"
)

// PairUp gives each thread a node that has dialled itself at host, with a worker on each end. It
// takes the place of Add and Prepare if the plan is Solo.
func (g *Group) PairUp(ctx context.Context, host string) error {
	for thread := range g.Plan.Threads {
		node, err := g.nextNode()
		if err != nil {
			return err
		}
		dialled, accepted, err := dialSelf(ctx, node, host)
		if err != nil {
			return err
		}
		near := newWorker(g.Plan, node, dialled, thread, true)
		near.partner = newWorker(g.Plan, node, accepted, thread, false)
		g.workers = append(g.workers, near)
		pair := Group{workers: []*worker{near, near.partner}}
		if err := pair.each(ctx, func(ctx context.Context, w *worker) error { return w.prepare(ctx) }); err != nil {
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
	near *worker
}

func (s soloLoop) round(ctx context.Context, m *meter) error {
	far := s.near.partner
	var there, back func(context.Context) error
	switch near := s.loop.(type) {
	case *putPong:
		other := far.loop.(*putPong)
		there, back = inTurn(near.send, other.await), inTurn(other.send, near.await)
	case *byteStream:
		other := far.loop.(*byteStream)
		defer near.interruptOn(ctx)()
		defer other.interruptOn(ctx)()
		there, back = near.passTo(other), other.passTo(near)
	default:
		a, b := stepwise{tagged{s.near}}, stepwise{tagged{far}}
		there, back = a.passTo(b), b.passTo(a)
	}
	if s.near.Spec.PingPong {
		return pingLoop(ctx, m, there, back)
	}
	op := func(ctx context.Context, _ *weft.Request, _ int) error { return there(ctx) }
	return s.near.runWindow(ctx, m, math.MaxInt64, op)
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
	write := func(ctx context.Context) error { return s.write(ctx, nil, 0) }
	return inTurn(write, func(context.Context) error { return to.read() })
}

// passTo returns a function that moves one message to the other side. It waits for the send only after
// the receive, since a large or synchronous send cannot complete before that.
func (w stepwise) passTo(to stepwise) func(context.Context) error {
	return func(ctx context.Context) error {
		err := w.startSend(&w.requests[0], w.bufs[0])
		if err == nil {
			err = to.receive(ctx)
		}
		if err == nil {
			_, err = w.await(ctx, &w.requests[0])
		}
		return err
	}
}
