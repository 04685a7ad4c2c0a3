package wefttest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/weftcomm/weft"
)

const callID = 0

var errNilHandler = errors.New("wefttest: call: the handler is nil")

// Call runs h for one call, between two nodes of its own, and returns the reply and the error as Endpoint.CallAlloc
// gives them. Header and payload may be reused when Call has returned.
//
// It waits for the reply, and for h to return, so the test may then look at what h has done. If the context ends
// first, h's context ends too, and Call still waits for h.
func Call(ctx context.Context, h weft.ConcurrentHandler, header, payload []byte) (weft.Reply, error) {
	if h == nil {
		return weft.Reply{}, errNilHandler
	}
	return call(ctx, header, payload, func(server *weft.Node, r *handlerRun) error {
		return server.Serve(callID, 1, func(ctx context.Context, in *weft.Incoming) (err error) {
			r.do(func() { err = h(ctx, in) })
			return err
		})
	})
}

// CallOrdered is Call for a handler of Node.Handle.
func CallOrdered(ctx context.Context, h weft.Handler, header, payload []byte) (weft.Reply, error) {
	if h == nil {
		return weft.Reply{}, errNilHandler
	}
	return call(ctx, header, payload, func(server *weft.Node, r *handlerRun) error {
		return server.Handle(callID, func(ctx context.Context, m weft.Message) {
			r.do(func() { h(ctx, m) })
		})
	})
}

// call makes one call to a node on which handle has set a handler for callID. That handler works inside r.do.
func call(
	ctx context.Context, header, payload []byte, handle func(server *weft.Node, r *handlerRun) error,
) (weft.Reply, error) {
	run := &handlerRun{over: make(chan struct{})}
	defer run.forbidOrAwait()
	network := newNetwork()
	defer network.killAll()
	ep, err := network.serve(ctx, func(server *weft.Node) error { return handle(server, run) })
	if err != nil {
		return weft.Reply{}, fmt.Errorf("wefttest: call: %w", err)
	}
	reply, err := ep.CallAlloc(ctx, callID, header, weft.Bytes(payload))
	if err != nil {
		return reply, err
	}
	select {
	case <-run.over:
	case <-ctx.Done():
	}
	return reply, nil
}

// serve opens a server, sets it up, and returns a new client's endpoint to it.
func (n *Network) serve(ctx context.Context, setUp func(server *weft.Node) error) (*weft.Endpoint, error) {
	server, err := n.open(weft.Config{})
	if err != nil {
		return nil, err
	}
	if err := setUp(server); err != nil {
		return nil, err
	}
	client, err := n.open(weft.Config{})
	if err != nil {
		return nil, err
	}
	ep, _, err := connect(ctx, client, server)
	return ep, err
}

// handlerRun is the one run of a handler, which must not outlast the call that caused it.
type handlerRun struct {
	taken atomic.Bool   // The run has begun, or is forbidden.
	over  chan struct{} // It is closed when a run has ended.
}

// do runs the handler, unless that is forbidden.
func (r *handlerRun) do(handler func()) {
	if r.taken.Swap(true) {
		return
	}
	defer close(r.over)
	handler()
}

// forbidOrAwait returns when the handler is not running, and never will.
func (r *handlerRun) forbidOrAwait() {
	if r.taken.Swap(true) {
		<-r.over
	}
}
