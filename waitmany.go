package weft

import (
	"context"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

var (
	errNoRequests = errors.New("weft: wait: no request was started")
	errTwoNodes   = errors.New("weft: wait: the requests belong to different nodes")
)

// WaitAll waits for every request, and returns the first error among them;
// each request's own Wait gives its outcome. It skips those that are nil or
// were never started. If the context ends first, the rest go on.
func WaitAll(ctx context.Context, requests ...*Request) error {
	var first error
	for _, r := range requests {
		if r == nil {
			continue
		}
		switch _, err := r.Wait(ctx); {
		case err == nil, errors.Is(err, errNotStarted):
		case ctx.Err() != nil && !r.Done():
			return err
		case first == nil:
			first = err
		}
	}
	return first
}

// WaitAny waits until one of the requests has completed, and returns the
// lowest index of one that has; its Wait gives the outcome. Start it again or
// set its entry to nil before the next call. WaitAny skips requests that are
// nil or were never started, and the rest must be of one node.
//
// Each call looks at every request. For many, use a CompletionQueue.
func WaitAny(ctx context.Context, requests ...*Request) (int, error) {
	first := slices.IndexFunc(requests, (*Request).begun)
	if first < 0 {
		return -1, errNoRequests
	}
	n := requests[first].node.Load()
	for i, r := range requests {
		switch {
		case !r.begun():
		case r.node.Load() != n:
			return -1, errTwoNodes
		case !r.op.Running():
			return i, nil
		}
	}
	if i := n.waitForOne(ctx, requests); i >= 0 {
		return i, nil
	}
	return -1, errs.Wrap("weft: wait", requests[first].explain(errs.Context(ctx)))
}

// waitForOne returns the index of the first of the node's requests that has completed, or -1 if the context
// ends before any has.
func (n *Node) waitForOne(ctx context.Context, requests []*Request) int {
	completed := -1
	found := func() bool {
		completed = slices.IndexFunc(requests, func(r *Request) bool { return r.begun() && !r.op.Running() })
		return completed >= 0
	}
	w := n.driver.NewWaiter()
	defer w.Free()
	w.Spin(ctx, nil, nil, found)
	if found() || ctx.Err() != nil {
		return completed
	}
	w.Prepare()
	subscribed := slices.IndexFunc(requests, func(r *Request) bool { return r.begun() && !r.subscribe(w) })
	if subscribed >= 0 {
		w.Wake()
	} else {
		subscribed = len(requests)
	}
	w.Sleep(ctx)
	for _, r := range requests[:subscribed] {
		if r.begun() {
			r.unsubscribe(w)
		}
	}
	found()
	return completed
}

// subscribe has w woken when the operation completes, and reports true, unless it has completed.
func (r *Request) subscribe(w proto.Waiter) bool {
	ep := r.home.Load()
	if ep == nil {
		return r.node.Load().engine.Subscribe(&r.op, w)
	}
	ep.member.Lock()
	defer ep.member.Unlock()
	return ep.conn.Subscribe(&r.op, w)
}

func (r *Request) unsubscribe(w proto.Waiter) {
	ep := r.home.Load()
	if ep == nil {
		r.node.Load().engine.Unsubscribe(&r.op, w)
		return
	}
	ep.member.Lock()
	defer ep.member.Unlock()
	ep.conn.Unsubscribe(&r.op, w)
}

// explain adds what the operation waits for to the error of a deadline.
func (r *Request) explain(cause error) error {
	ep := r.home.Load()
	if ep == nil {
		return r.node.Load().explain(cause, &r.op)
	}
	ep.member.Lock()
	defer ep.member.Unlock()
	return ep.explain(cause, &r.op)
}
