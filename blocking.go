package weft

import (
	"context"
	"errors"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
)

// keptOps bounds the Ops that a node keeps for blocking calls.
const keptOps = 256

func (ep *Endpoint) send(ctx context.Context, kind proto.Kind, tag Tag, buf Buffer) error {
	if err := ctx.Err(); err != nil {
		return failure(kind, ep.conn, err)
	}
	n := ep.node
	safe := buf.mem().Touch() || faultIsFatal()
	n.driver.Lock()
	if kind == proto.Send && safe && ep.conn.TrySend(uint64(tag), buf.mem()) {
		n.driver.Unlock()
		return nil
	}
	return ep.sendAndUnlock(ctx, kind, tag, buf)
}

// sendAndUnlock is the slow path of send.
// It releases the node's lock, which the caller has taken.
func (ep *Endpoint) sendAndUnlock(ctx context.Context, kind proto.Kind, tag Tag, buf Buffer) error {
	n := ep.node
	defer n.unlockOnPanic(ep.conn)
	op := n.getOp()
	_, err := n.waitAndUnlock(ctx, op, kind, ep.conn, ep.conn.Send(op, kind, uint64(tag), buf.mem()))
	return err
}

func (n *Node) recv(ctx context.Context, c *proto.Conn, m Match, buf Buffer) (Status, error) {
	if err := ctx.Err(); err != nil {
		return Status{}, failure(proto.Recv, c, err)
	}
	n.driver.Lock()
	if c != nil && faultIsFatal() && n.driver.MayUseFastPath(c) {
		if tag, size, ok := c.TryRecv(uint64(m.Tag), uint64(m.Ignore), buf.mem()); ok {
			n.driver.Unlock()
			return Status{Tag: Tag(tag), Len: size, Peer: c.Owner.(*Endpoint)}, nil
		}
	}
	return n.recvAndUnlock(ctx, c, m, buf)
}

// recvAndUnlock is the slow path of recv.
// It releases the node's lock, which the caller has taken.
func (n *Node) recvAndUnlock(ctx context.Context, c *proto.Conn, m Match, buf Buffer) (Status, error) {
	defer n.unlockOnPanic(c)
	op := n.getOp()
	return n.waitAndUnlock(ctx, op, proto.Recv, c, n.driver.Recv(op, c, uint64(m.Tag), uint64(m.Ignore), buf.mem()))
}

func (n *Node) probe(ctx context.Context, c *proto.Conn, m Match) (Status, error) {
	if err := ctx.Err(); err != nil {
		return Status{}, failure(proto.Probe, c, err)
	}
	n.driver.Lock()
	defer n.unlockOnPanic(c)
	op := n.getOp()
	return n.waitAndUnlock(ctx, op, proto.Probe, c, n.driver.Probe(op, c, uint64(m.Tag), uint64(m.Ignore)))
}

var errNotYet = errors.New("no message yet")

func (n *Node) tryProbe(c *proto.Conn, m Match) (Status, bool, error) {
	n.driver.Lock()
	defer n.unlock(c)
	op := n.getOp()
	defer n.putOp(op)
	if err := n.driver.Probe(op, c, uint64(m.Tag), uint64(m.Ignore)); err != nil {
		return Status{}, false, failure(proto.Probe, c, err)
	}
	if op.Pending() {
		n.driver.Poll(c)
		n.driver.Cancel(op, errNotYet)
		if errors.Is(op.Err, errNotYet) {
			return Status{}, false, nil
		}
	}
	st, err := outcome(op)
	return st, err == nil, err
}

// waitAndUnlock waits for an Op from getOp, unless its start was refused. It then puts the Op back and
// releases the node's lock, which the caller has taken.
func (n *Node) waitAndUnlock(
	ctx context.Context, op *proto.Op, kind proto.Kind, c *proto.Conn, refused error,
) (st Status, err error) {
	if refused != nil {
		err = failure(kind, c, refused)
	} else {
		_ = n.await(ctx, op) // The error comes from outcome.
		st, err = outcome(op)
	}
	n.putOp(op)
	n.driver.Unlock()
	return st, err
}

// waitWordAndUnlock is waitAndUnlock for an Op whose result is its Value.
func (n *Node) waitWordAndUnlock(
	ctx context.Context, op *proto.Op, kind proto.Kind, c *proto.Conn, err error,
) (uint64, error) {
	if err == nil {
		err = n.await(ctx, op)
	}
	word := op.Value
	n.putOp(op)
	n.driver.Unlock()
	if err != nil {
		return 0, failure(kind, c, err)
	}
	return word, nil
}

// await completes op, by cancelling it if the context ends, and returns its error.
func (n *Node) await(ctx context.Context, op *proto.Op) error {
	defer n.abandonIfPending(op)
	if cause := n.driver.Wait(ctx, op); cause != nil {
		n.cancel(op, cause)
	}
	return op.Err
}

// abandonIfPending is deferred by await. The op is still pending only if a panic is unwinding the call.
func (n *Node) abandonIfPending(op *proto.Op) {
	if op.Pending() {
		n.driver.Abandon(op)
	}
}

// explain adds what op, which is pending, waits for to the error of a deadline.
func (n *Node) explain(cause error, op *proto.Op) error {
	if !errors.Is(cause, context.DeadlineExceeded) {
		return cause
	}
	n.driver.SetClock(sys.Now())
	return n.driver.Overdue(cause, op)
}

// outcome is what a completed Op means to its caller.
func outcome(op *proto.Op) (st Status, err error) {
	if op.Described {
		st = status(op, op.Conn)
	}
	if op.Err != nil {
		err = failure(op.Kind, op.Conn, op.Err)
	}
	return st, err
}

func status(op *proto.Op, c *proto.Conn) Status {
	return Status{Tag: Tag(op.Tag), Len: op.Len, Peer: c.Owner.(*Endpoint)}
}

// getOp returns an Op for a blocking call. The caller holds the node's lock, as it does for putOp.
func (n *Node) getOp() *proto.Op { return n.spare.Get() }

func (n *Node) putOp(op *proto.Op) {
	if op.Pending() { // A panic is unwinding its call.
		n.driver.Abandon(op)
		return
	}
	op.Conn = nil
	n.spare.Put(op, keptOps)
}
