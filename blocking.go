package weft

import (
	"context"
	"errors"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

// keptOps bounds the Ops that an endpoint keeps for blocking calls.
const keptOps = 256

func (ep *Endpoint) send(ctx context.Context, kind proto.Kind, tag Tag, buf Buffer) error {
	if ctx.Err() != nil {
		return failure(kind, ep.conn, errs.Context(ctx))
	}
	safe := buf.mem().Touch() || faultIsFatal()
	ep.member.Lock()
	if kind == proto.Send && safe && ep.conn.TrySend(uint64(tag), buf.mem()) {
		ep.member.Unlock()
		return nil
	}
	return ep.sendAndUnlock(ctx, kind, tag, buf)
}

// sendAndUnlock is the slow path of send.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) sendAndUnlock(ctx context.Context, kind proto.Kind, tag Tag, buf Buffer) error {
	defer ep.unlockOnPanic()
	op := ep.getOp()
	_, err := ep.waitAndUnlock(ctx, op, kind, ep.conn.Send(op, kind, uint64(tag), buf.mem()))
	return err
}

func (ep *Endpoint) recv(ctx context.Context, m Match, buf Buffer) (Status, error) {
	if ctx.Err() != nil {
		return Status{}, failure(proto.Recv, ep.conn, errs.Context(ctx))
	}
	ep.member.Lock()
	if faultIsFatal() && ep.member.MayUseFastPath() {
		if tag, size, ok := ep.conn.TryRecv(uint64(m.Tag), uint64(m.Ignore), buf.mem()); ok {
			ep.member.Unlock()
			return Status{Tag: Tag(tag), Len: size, Peer: ep}, nil
		}
	}
	return ep.recvAndUnlock(ctx, m, buf)
}

// recvAndUnlock is the slow path of recv.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) recvAndUnlock(ctx context.Context, m Match, buf Buffer) (Status, error) {
	defer ep.unlockOnPanic()
	op := ep.getOp()
	return ep.waitAndUnlock(ctx, op, proto.Recv, ep.conn.Recv(op, uint64(m.Tag), uint64(m.Ignore), buf.mem()))
}

func (ep *Endpoint) probe(ctx context.Context, m Match) (Status, error) {
	if ctx.Err() != nil {
		return Status{}, failure(proto.Probe, ep.conn, errs.Context(ctx))
	}
	ep.member.Lock()
	defer ep.unlockOnPanic()
	op := ep.getOp()
	return ep.waitAndUnlock(ctx, op, proto.Probe, ep.conn.Probe(op, uint64(m.Tag), uint64(m.Ignore)))
}

var errNotYet = errors.New("no message yet")

func (ep *Endpoint) tryProbe(m Match) (Status, bool, error) {
	ep.member.Lock()
	defer ep.unlock()
	op := ep.getOp()
	defer ep.putOp(op)
	if err := ep.conn.Probe(op, uint64(m.Tag), uint64(m.Ignore)); err != nil {
		return Status{}, false, failure(proto.Probe, ep.conn, err)
	}
	if op.Pending() {
		ep.member.Poll()
		ep.conn.Cancel(op, errNotYet)
	}
	return probeOutcome(op)
}

// probeOutcome is outcome for a probe that did not wait.
func probeOutcome(op *proto.Op) (st Status, found bool, err error) {
	if errors.Is(op.Err, errNotYet) {
		return Status{}, false, nil
	}
	st, err = outcome(op)
	return st, err == nil, err
}

// waitAndUnlock waits for an Op from getOp, unless its start was refused. It then puts the Op back and
// releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) waitAndUnlock(
	ctx context.Context, op *proto.Op, kind proto.Kind, refused error,
) (st Status, err error) {
	if refused == nil {
		err = ep.await(ctx, op)
		if op.Described {
			st = status(op, ep.conn)
		}
	}
	ep.putOp(op)
	ep.member.Unlock()
	if refused != nil {
		err = refused
	}
	return st, failed(kind, ep.conn, err)
}

// waitWordAndUnlock is waitAndUnlock for an Op whose result is its Value.
func (ep *Endpoint) waitWordAndUnlock(ctx context.Context, op *proto.Op, kind proto.Kind, err error) (uint64, error) {
	if err == nil {
		err = ep.await(ctx, op)
	}
	word := op.Value
	ep.putOp(op)
	ep.member.Unlock()
	if err != nil {
		return 0, failure(kind, ep.conn, err)
	}
	return word, nil
}

// await completes op, by cancelling it if the context ends, and returns its error.
func (ep *Endpoint) await(ctx context.Context, op *proto.Op) error {
	defer ep.abandonIfPending(op)
	if cause := ep.member.Wait(ctx, op); cause != nil {
		ep.cancel(op, cause)
	}
	return op.Err
}

// abandonIfPending is deferred by await. The op is still pending only if a panic is unwinding the call.
func (ep *Endpoint) abandonIfPending(op *proto.Op) {
	if op.Pending() {
		ep.member.Abandon(op)
	}
}

// explain adds what op, which is pending, waits for to the error of a deadline.
func (ep *Endpoint) explain(cause error, op *proto.Op) error {
	if !errors.Is(cause, context.DeadlineExceeded) {
		return cause
	}
	ep.node.driver.SetClock()
	return ep.conn.Overdue(cause, op)
}

// outcome is what a completed Op means to its caller.
func outcome(op *proto.Op) (Status, error) { return outcomeAs(op.Kind, op) }

// outcomeAs is outcome for an Op that is one step of an operation of that kind.
func outcomeAs(kind proto.Kind, op *proto.Op) (st Status, err error) {
	if op.Described {
		st = status(op, op.Conn)
	}
	return st, failed(kind, op.Conn, op.Err)
}

func status(op *proto.Op, c *proto.Conn) Status {
	return Status{Tag: Tag(op.Tag), Len: op.Len, Peer: endpointOf(c)}
}

func endpointOf(c *proto.Conn) *Endpoint { return c.Owner.(*Endpoint) }

// getOp returns an Op for a blocking call. The caller holds the endpoint's lock, as it does for putOp.
func (ep *Endpoint) getOp() *proto.Op { return ep.spare.Get() }

func (ep *Endpoint) putOp(op *proto.Op) {
	if op.Pending() { // A panic is unwinding its call.
		ep.member.Abandon(op)
		return
	}
	ep.spare.Put(op, keptOps)
}
