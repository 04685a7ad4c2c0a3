package weft

import (
	"context"
	"errors"
	"sync"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

// This file has the operations that no one endpoint guards. They are the engine's own, and their callers hold no lock.

// Recv is Endpoint.RecvMatch for a message from any peer, which Status.Peer
// names. It goes on waiting when peers close or are lost, unless its message is
// on its way: then it fails, and Status.Peer says whose that was. A message goes
// to the oldest receive that matches it, whether of its endpoint or of the node.
func (n *Node) Recv(ctx context.Context, m Match, buf Buffer) (Status, error) {
	if ctx.Err() != nil {
		return Status{}, failure(proto.Recv, nil, errs.Context(ctx))
	}
	op := getNodeOp()
	return n.waitAndPut(ctx, op, proto.Recv, n.engine.Recv(op, uint64(m.Tag), uint64(m.Ignore), buf.mem()))
}

// StartRecv begins Recv on r and does not wait.
func (n *Node) StartRecv(r *Request, m Match, buf Buffer) error {
	r.moving.Lock()
	defer r.moving.Unlock()
	err := r.moveLocked(n, nil)
	if err == nil {
		err = n.engine.Recv(&r.op, uint64(m.Tag), uint64(m.Ignore), buf.mem())
	}
	return failed(proto.Recv, nil, err)
}

// Probe is Endpoint.Probe for a message from any peer.
func (n *Node) Probe(ctx context.Context, m Match) (Status, error) {
	if ctx.Err() != nil {
		return Status{}, failure(proto.Probe, nil, errs.Context(ctx))
	}
	op := getNodeOp()
	return n.waitAndPut(ctx, op, proto.Probe, n.engine.Probe(op, uint64(m.Tag), uint64(m.Ignore)))
}

// TryProbe is Endpoint.TryProbe for a message from any peer.
func (n *Node) TryProbe(m Match) (st Status, found bool, err error) {
	op := getNodeOp()
	if err := n.engine.Probe(op, uint64(m.Tag), uint64(m.Ignore)); err != nil {
		return Status{}, false, failure(proto.Probe, nil, err)
	}
	defer putNodeOp(op)
	defer n.cancelIfRunning(op)
	if op.Running() {
		n.driver.Poll()
		n.cancel(op, errNotYet)
	}
	return probeOutcome(op)
}

var nodeOps = sync.Pool{New: func() any { return new(proto.Op) }}

// getNodeOp returns an Op for a blocking call on a node.
func getNodeOp() *proto.Op { return nodeOps.Get().(*proto.Op) }

func putNodeOp(op *proto.Op) {
	op.Reset()
	nodeOps.Put(op)
}

// waitAndPut waits for an Op from getNodeOp, unless its start was refused, and then puts the Op back.
func (n *Node) waitAndPut(ctx context.Context, op *proto.Op, kind proto.Kind, refused error) (Status, error) {
	defer putNodeOp(op)
	if refused != nil {
		return Status{}, failure(kind, nil, refused)
	}
	defer n.cancelIfRunning(op)
	if cause := n.driver.Wait(ctx, op); cause != nil {
		n.cancel(op, cause)
	}
	return outcomeAs(kind, op)
}

var errUnwound = errors.New("its caller has panicked")

// cancelIfRunning is deferred around a wait. The operation still runs only if a panic is unwinding the call.
func (n *Node) cancelIfRunning(op *proto.Op) {
	if !op.Running() {
		return
	}
	if c := n.engine.Cancel(op, errUnwound); c != nil {
		endpointOf(c).withLock(func() { c.Cancel(op, errUnwound) })
	}
}

// cancel is Endpoint.cancel for one of the engine's own operations.
func (n *Node) cancel(op *proto.Op, cause error) {
	c := n.engine.Cancel(op, n.explain(cause, op))
	if c == nil {
		return
	}
	ep := endpointOf(c)
	ep.member.Lock()
	defer ep.unlock()
	if op.Running() {
		ep.cancel(op, cause)
	}
}

// explain is Endpoint.explain for one of the engine's own operations.
func (n *Node) explain(cause error, op *proto.Op) error {
	if !errors.Is(cause, context.DeadlineExceeded) {
		return cause
	}
	n.driver.SetClock()
	return n.engine.Overdue(cause, op)
}
