package weft

import (
	"context"
	"errors"
	"sync"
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
	node atomic.Pointer[Node]

	// home is the endpoint whose lock guards op. It is nil if op is one of the engine's own.
	home atomic.Pointer[Endpoint]

	// moving is held while home changes, while op begins at no endpoint, and by Cancel, which is the only call
	// that may overlap a start. It is taken before any other lock.
	moving sync.Mutex

	op proto.Op
}

var (
	errNotStarted = errors.New("weft: wait: the request was never started")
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
	if !r.begun() {
		return Status{}, errNotStarted
	}
	ep := r.home.Load()
	if ep == nil {
		return r.waitForAnyPeer(ctx)
	}
	ep.member.Lock()
	defer ep.unlock()
	if err := ep.member.Wait(ctx, &r.op); err != nil {
		err = ep.explain(err, &r.op)
		if r.op.Kind.Acts() {
			err = proto.InDoubt(err)
		}
		return Status{}, failure(r.op.Kind, ep.conn, err)
	}
	return outcome(&r.op)
}

func (r *Request) waitForAnyPeer(ctx context.Context) (Status, error) {
	n := r.node.Load()
	if err := n.driver.Wait(ctx, &r.op); err != nil {
		return Status{}, failure(proto.Recv, nil, n.explain(err, &r.op))
	}
	if !r.op.Settled() {
		r.op.Quiesce() // What ended the receive may also be ending its endpoint.
	}
	return outcome(&r.op)
}

// Done reports whether the operation has completed, so that Wait would not wait.
func (r *Request) Done() bool {
	if !r.op.Running() {
		return r.op.Begun()
	}
	if ep := r.home.Load(); ep != nil {
		ep.withLock(ep.member.Poll)
	} else {
		r.node.Load().driver.Poll()
	}
	return !r.op.Running()
}

// Cancel completes the operation, as the cancellation of its context would end the
// blocking form, and as promptly. Wait then tells whether it had succeeded after all,
// or returns context.Canceled.
func (r *Request) Cancel() { r.cancel(r.op.Mark(), false) }

// cancel is Cancel for the operation that had that mark, and for no later one. With hurry set, a send
// does not wait to learn whether it was received.
func (r *Request) cancel(mark uint32, hurry bool) {
	r.moving.Lock()
	defer r.moving.Unlock()
	if !r.op.Running() || r.op.Mark() != mark {
		return
	}
	ep := r.home.Load()
	if ep == nil {
		r.node.Load().cancel(&r.op, context.Canceled)
		return
	}
	ep.member.Lock()
	defer ep.unlock()
	switch {
	case r.op.Mark() != mark:
	case hurry && r.op.Kind.Acts():
		ep.conn.Cancel(&r.op, context.Canceled)
	default:
		ep.cancel(&r.op, context.Canceled)
	}
}

func (ep *Endpoint) startSend(r *Request, kind proto.Kind, tag Tag, buf Buffer) error {
	c := ep.conn
	safe := buf.mem().Touch() || faultIsFatal()
	if err := r.moveTo(ep); err != nil {
		return failure(kind, c, err)
	}
	ep.member.Lock()
	if kind == proto.Send && !r.op.Pending() && safe && c.TrySend(uint64(tag), buf.mem()) {
		r.op.Sent(c, uint64(tag), buf.Len())
		ep.member.Unlock()
		return nil
	}
	return ep.startSendAndUnlock(r, kind, tag, buf)
}

// startSendAndUnlock is the slow path of startSend.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) startSendAndUnlock(r *Request, kind proto.Kind, tag Tag, buf Buffer) error {
	defer ep.unlock()
	return failed(kind, ep.conn, ep.conn.Send(&r.op, kind, uint64(tag), buf.mem()))
}

func (ep *Endpoint) startRecv(r *Request, m Match, buf Buffer) error {
	if err := r.moveTo(ep); err != nil {
		return failure(proto.Recv, ep.conn, err)
	}
	ep.member.Lock()
	if ep.conn.TryPost(&r.op, uint64(m.Tag), uint64(m.Ignore), buf.mem()) {
		ep.member.Unlock()
		return nil
	}
	return ep.startRecvAndUnlock(r, m, buf)
}

// startRecvAndUnlock is the slow path of startRecv.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) startRecvAndUnlock(r *Request, m Match, buf Buffer) error {
	defer ep.unlock()
	return failed(proto.Recv, ep.conn, ep.conn.Recv(&r.op, uint64(m.Tag), uint64(m.Ignore), buf.mem()))
}

// must returns r for a Start method. A nil one panics there, and is not taken
// for a blocking call.
func (r *Request) must() *Request {
	_ = r.op.Kind
	return r
}

// moveTo has ep's lock guard r, unless r is in use elsewhere.
func (r *Request) moveTo(ep *Endpoint) error {
	if r.home.Load() == ep {
		return nil
	}
	return r.move(ep)
}

func (r *Request) move(to *Endpoint) error {
	r.moving.Lock()
	defer r.moving.Unlock()
	return r.moveLocked(to.node, to)
}

// moveLocked changes r's home, which may be nil. The call that completed r's last operation may go on
// reading it for as long as it holds its lock, so moveLocked waits for that.
func (r *Request) moveLocked(n *Node, to *Endpoint) error {
	if r.node.Load() != n && !r.node.CompareAndSwap(nil, n) {
		return errOtherNode
	}
	from := r.home.Load()
	if from != nil {
		from.member.Lock()
		defer from.member.Unlock()
	}
	if r.op.Running() {
		return proto.ErrInUse
	}
	if from == nil {
		r.op.Quiesce()
	}
	if from == nil && to != nil && r.op.Begun() {
		n.engine.AwaitWakeUps() // A CompletionQueue hands r out before the engine has let go of its waiters.
	}
	if from != to {
		r.home.Store(to)
	}
	return nil
}

// reserve moves r to ep, and says why it cannot be started if it cannot. A blocking
// call has a nil r.
func (r *Request) reserve(ep *Endpoint) error {
	if r == nil {
		return nil
	}
	err := r.moveTo(ep)
	if err == nil && r.op.Running() {
		return proto.ErrInUse
	}
	return err
}

// record gives the outcome of something that needed no Op: to r, which has been
// reserved, or else to the blocking caller.
func (r *Request) record(kind proto.Kind, ep *Endpoint, size int, err error) error {
	if r != nil {
		ep.member.Lock()
		r.op.Record(kind, ep.conn, size, err)
		ep.member.Unlock()
	} else if err != nil {
		return failure(kind, ep.conn, err)
	}
	return nil
}

// begun reports whether r, which may be nil, has ever been started.
func (r *Request) begun() bool { return r != nil && r.op.Begun() }
