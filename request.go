package weft

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/proto"
)

// Request is an operation that runs while its caller does something else. The
// caller owns it: declare one, pass it to a Start method, and use it again
// once it has completed, so that no message allocates. It stays with the node
// on which it was first started, and must not be copied.
//
// Any number of goroutines may wait for it, but all must have returned before
// it is started again. One that is started and forgotten still runs to its end.
type Request struct {
	node atomic.Pointer[Node] // This node's lock guards op.
	op   proto.Op
}

var (
	errNotStarted = errors.New("weft: wait: the request was never started")
	errNoRequests = errors.New("weft: wait: no request was started")
	errTwoNodes   = errors.New("weft: wait: the requests belong to different nodes")
	errOtherNode  = errors.New("the request belongs to another node")
)

// Wait waits for the operation, and returns what its blocking form would have.
// It may be called again, with the same result.
//
// If the context ends first, Wait returns its error and the operation goes on:
// the buffer is still in use. Wait again, or Cancel.
func (r *Request) Wait(ctx context.Context) (Status, error) {
	if op := &r.op; op.Settled() {
		if c := op.Conn; c != nil {
			return status(op, c), nil
		}
	}
	return r.wait(ctx)
}

func (r *Request) wait(ctx context.Context) (Status, error) {
	n := r.lockNode()
	if n == nil {
		return Status{}, errNotStarted
	}
	defer n.unlock(r.op.Conn)
	if err := n.driver.Wait(ctx, &r.op); err != nil {
		err = n.explain(err, &r.op)
		if r.op.Kind.Acts() {
			err = proto.InDoubt(err)
		}
		return Status{}, failure(r.op.Kind, r.op.Conn, err)
	}
	return outcome(&r.op)
}

// Done reports whether the operation has completed, so that Wait would not wait.
func (r *Request) Done() bool {
	if r.op.Settled() {
		return true
	}
	n := r.lockNode()
	if n == nil {
		return false
	}
	defer n.unlock(r.op.Conn)
	if r.op.Pending() {
		n.driver.Poll(r.op.Conn)
	}
	return r.op.Done()
}

// Cancel completes the operation, as the cancellation of its context would end the
// blocking form, and as promptly. Wait then tells whether it had succeeded after all,
// or returns context.Canceled.
func (r *Request) Cancel() {
	n := r.lockNode()
	if n == nil {
		return
	}
	defer n.unlock(r.op.Conn)
	if r.op.Pending() {
		n.cancel(&r.op, context.Canceled)
	}
}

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
func WaitAny(ctx context.Context, requests ...*Request) (int, error) {
	var n *Node
	for _, r := range requests {
		n = r.lockNode()
		if n != nil {
			break
		}
	}
	if n == nil {
		return -1, errNoRequests
	}
	defer n.unlock(nil)
	for {
		for i, r := range requests {
			switch owner := r.owner(); {
			case owner == n && r.op.Done():
				return i, nil
			case owner != n && owner != nil:
				return -1, errTwoNodes
			}
		}
		if err := n.waitForOne(ctx, requests); err != nil {
			return -1, fmt.Errorf("weft: wait: %w", err)
		}
	}
}

// waitForOne waits until one of the node's requests, all pending, completes.
func (n *Node) waitForOne(ctx context.Context, requests []*Request) error {
	group := n.getOp()
	for _, r := range requests {
		if r.owner() == n && r.op.Pending() {
			group.Follow(&r.op)
			n.driver.PrepareWait(r.op.Conn)
		}
	}
	err := n.driver.Wait(ctx, group)
	for _, r := range requests {
		if r.owner() == n {
			group.Unfollow(&r.op)
		}
	}
	n.putOp(group)
	for i := 0; err != nil && i < len(requests); i++ {
		if r := requests[i]; r.owner() == n && r.op.Pending() {
			return n.explain(err, &r.op)
		}
	}
	return err
}

func (ep *Endpoint) startSend(r *Request, kind proto.Kind, tag Tag, buf Buffer) error {
	n, c := ep.node, ep.conn
	if r.node.Load() != n && !r.node.CompareAndSwap(nil, n) {
		return failure(kind, c, errOtherNode)
	}
	safe := buf.mem().Touch() || faultIsFatal()
	n.driver.Lock()
	if kind == proto.Send && !r.op.Pending() && safe && c.TrySend(uint64(tag), buf.mem()) {
		r.op.Sent(c, uint64(tag), buf.Len())
		n.driver.Unlock()
		return nil
	}
	return ep.startSendAndUnlock(r, kind, tag, buf)
}

// startSendAndUnlock is the slow path of startSend.
// It releases the node's lock, which the caller has taken.
func (ep *Endpoint) startSendAndUnlock(r *Request, kind proto.Kind, tag Tag, buf Buffer) error {
	defer ep.node.unlock(ep.conn)
	return failed(kind, ep.conn, ep.conn.Send(&r.op, kind, uint64(tag), buf.mem()))
}

func (n *Node) startRecv(r *Request, c *proto.Conn, m Match, buf Buffer) error {
	if r.node.Load() != n && !r.node.CompareAndSwap(nil, n) {
		return failure(proto.Recv, c, errOtherNode)
	}
	n.driver.Lock()
	if c != nil && c.TryPost(&r.op, uint64(m.Tag), uint64(m.Ignore), buf.mem()) {
		n.driver.Unlock()
		return nil
	}
	return n.startRecvAndUnlock(r, c, m, buf)
}

// startRecvAndUnlock is the slow path of startRecv.
// It releases the node's lock, which the caller has taken.
func (n *Node) startRecvAndUnlock(r *Request, c *proto.Conn, m Match, buf Buffer) error {
	defer n.unlock(c)
	err := n.driver.Recv(&r.op, c, uint64(m.Tag), uint64(m.Ignore), buf.mem())
	return failed(proto.Recv, c, err)
}

// must returns r for a Start method. A nil one panics there, and is not taken
// for a blocking call.
func (r *Request) must() *Request {
	_ = r.op.Kind
	return r
}

// claim ties r to n, and says why it cannot be started if it cannot. A blocking
// call has a nil r.
func (r *Request) claim(n *Node) error {
	switch {
	case r == nil:
		return nil
	case r.node.Load() != n && !r.node.CompareAndSwap(nil, n):
		return errOtherNode
	case r.op.Settled():
		return nil
	}
	n.driver.Lock()
	defer n.driver.Unlock()
	if r.op.Pending() {
		return proto.ErrInUse
	}
	return nil
}

// record gives the outcome of something that needed no Op: to r, which has been
// claimed, or else to the blocking caller.
func (r *Request) record(kind proto.Kind, ep *Endpoint, size int, err error) error {
	if r != nil {
		ep.node.driver.Lock()
		r.op.Record(kind, ep.conn, size, err)
		ep.node.driver.Unlock()
	} else if err != nil {
		return failure(kind, ep.conn, err)
	}
	return nil
}

func (r *Request) owner() *Node {
	if r == nil {
		return nil
	}
	return r.node.Load()
}

// lockNode locks and returns r's node, and the caller must unlock it. If r has never been started, it
// locks nothing and returns nil.
func (r *Request) lockNode() *Node {
	n := r.owner()
	if n == nil {
		return nil
	}
	// A refused start ties r to a node and begins nothing.
	n.driver.Lock()
	if r.op.Kind == 0 {
		n.driver.Unlock()
		return nil
	}
	return n
}
