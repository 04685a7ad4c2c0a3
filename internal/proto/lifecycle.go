package proto

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
)

// This file is what every operation goes through: it begins, goroutines wait for it, and it completes
// or is cancelled.
//
// An operation on a connection is guarded by that connection's lock. The engine has operations of its own,
// which its lock guards: watches, listens, and receives and probes for any peer. When a message matches
// one of those, the message's connection adopts the operation, and guards all but its waiters from then on.

// maxPending is the most operations that one connection holds at once, and also the most of an Engine's own.
const maxPending = 1 << 20

// ErrInUse refuses to begin an Op that is pending.
var ErrInUse = errors.New("the request is still in use; wait for it or cancel it first")

func tooManyOps(holder string, pending int) error {
	return fmt.Errorf("%w: the %s has %d operations pending", ErrLimit, holder, pending)
}

// Op.status is all that can be read of an operation with no lock. Its low bits are one of these phases,
// and the rest count the times that the Op has begun.
const (
	neverBegun = iota
	running
	ended
	settled // It has succeeded with a message.

	phases
)

func (op *Op) phase() uint32 { return op.status.Load() % phases }

func (op *Op) setPhase(phase uint32) { op.status.Set(op.status.Load()&^(phases-1) | phase) }

// Begun reports whether the Op has ever begun. Like Running, Settled and Mark, it needs no lock.
func (op *Op) Begun() bool { return op.phase() != neverBegun }

// Running is Pending for a caller that holds no lock.
func (op *Op) Running() bool { return op.phase() == running }

// Settled reports whether the operation has succeeded with a message. If so, its result may be read.
func (op *Op) Settled() bool { return op.phase() == settled }

// Mark returns a value that changes when a running operation completes, and does not come back if
// the Op begins again.
func (op *Op) Mark() uint32 { return op.status.Load() }

// Pending reports whether the operation has begun and not completed.
func (op *Op) Pending() bool { return op.state > done }

// Done reports whether the operation has completed.
func (op *Op) Done() bool { return op.state == done }

// Quiesce follows the completion of one of the engine's own operations. It returns when no connection
// reads the Op any more, so that it can begin again under any lock.
func (op *Op) Quiesce() {
	if c := op.adopter; c != nil {
		c.guard.Lock()
		c.guard.Unlock() //nolint:staticcheck // Only the wait for the lock's holder is needed.
	}
}

// Reset is Quiesce for an Op whose result has been read. It also drops the Op's pointers to connections.
func (op *Op) Reset() {
	op.Quiesce()
	op.Conn, op.adopter, op.Err = nil, nil, nil
}

// begin readies op for a new operation on c. If it cannot, beginError says why.
func (c *Conn) begin(op *Op, kind Kind) bool {
	if op.state > done || c.pending >= maxPending {
		return false
	}
	c.pending++
	op.since, op.anyPeer = c.engine.date(), false
	op.start(kind, c)
	return true
}

func (c *Conn) beginError(op *Op) error {
	if op.state > done {
		return ErrInUse
	}
	return tooManyOps("endpoint", c.pending)
}

func (op *Op) start(kind Kind, c *Conn) {
	op.Kind, op.Conn, op.Described, op.place.Item = kind, c, false, op
	op.status.Set(op.status.Load()&^(phases-1) + phases + running)
}

// Record makes op, which is not pending, the record of something that needed no Op.
func (op *Op) Record(kind Kind, c *Conn, size int, err error) {
	op.Kind = kind
	op.describe(c, 0, size)
	op.complete(err)
}

// finish completes op, which is in no queue.
func (c *Conn) finish(op *Op, err error) {
	if op.gpu.transfer != nil {
		c.gpu.leave(op)
	}
	if op.task != nil {
		c.tasks.leave(op)
	}
	if op.inCall {
		c.Active.finish(op, err)
		return
	}
	if op.anyPeer {
		c.engine.mu.Lock()
		c.engine.finish(op, err)
		c.engine.mu.Unlock()
		return
	}
	c.pending--
	if err != nil {
		c.Counts.failed.count(op, err)
	}
	op.complete(err)
}

// complete publishes the operation's result, lets go of its buffer, and wakes its waiters.
func (op *Op) complete(err error) {
	op.state, op.Err, op.buf = done, err, mem.Buffer{}
	// With no waiter to unsubscribe, the Op's owner may use it again as soon as it sees the phase.
	awaited := len(op.waiters) > 0
	if err == nil && op.Described {
		op.setPhase(settled)
	} else {
		op.setPhase(ended)
	}
	if awaited {
		op.wakeWaiters()
	}
}

func (op *Op) wakeWaiters() {
	for _, w := range op.waiters {
		w.Wake()
	}
	clear(op.waiters)
	op.waiters = op.waiters[:0]
}

// Cancel completes op at once, with cause unless it has just succeeded. A receive gives its message back.
// Op.Grace says when it is better to wait a little first.
func (c *Conn) Cancel(op *Op, cause error) {
	if op.Kind == Call && op.Pending() {
		c.Active.cancelRequest(op, cause)
	}
	switch op.state {
	case idle, done:
	case posted, probing:
		c.matcher.unpost(op)
		c.finish(op, cause)
	case queued, awaitingCTS, sendingData, inPlacePending, awaitingAck, awaitingReply, offloaded:
		c.giveUp(op, cause)
		c.pumpSoon()
	case receiving, behindStandIn:
		c.receiver.giveBack(op, cause)
	case waiting:
		op.leave()
		c.finish(op, cause)
	case calling, allocating:
		c.Active.giveUpCall(op, cause)
		c.pumpSoon()
	case settling:
		c.finish(op, op.Err)
	case copying:
		op.gpu.transfer.Wait()
		c.finishRecv(op)
	case watching, awaitingEnd, suspended, awaitingRestart:
		panic("proto: Cancel of a watch, a close or a stand-in")
	}
}

// Waiter is a goroutine that sleeps until an operation completes.
type Waiter interface {
	// Wake is called under the lock that guards the operation's waiters, and must not block.
	Wake()
}

// Subscribe has w woken when op completes, and reports true, unless op is not running. The operation is one
// of c's, or one that c has adopted.
func (c *Conn) Subscribe(op *Op, w Waiter) bool {
	if op.anyPeer {
		return c.engine.Subscribe(op, w)
	}
	return op.subscribe(w)
}

// Unsubscribe undoes Subscribe, whether or not op has completed.
func (c *Conn) Unsubscribe(op *Op, w Waiter) {
	if op.anyPeer {
		c.engine.Unsubscribe(op, w)
	} else {
		op.unsubscribe(w)
	}
}

func (op *Op) subscribe(w Waiter) bool {
	if !op.Running() {
		return false
	}
	if op.waiters == nil {
		op.waiters = op.firstWaiter[:0]
	}
	op.waiters = append(op.waiters, w)
	return true
}

func (op *Op) unsubscribe(w Waiter) {
	if i := slices.Index(op.waiters, w); i >= 0 {
		op.waiters = slices.Delete(op.waiters, i, i+1)
	}
}

// countTransfer counts op in Transfers, so that its link is polled until endTransfer.
func (c *Conn) countTransfer(op *Op) {
	if !op.transfer {
		op.transfer, c.Attention = true, true
		c.Transfers++
	}
}

func (c *Conn) endTransfer(op *Op) {
	if op.transfer {
		op.transfer, c.Attention = false, true
		c.Transfers--
	}
}
