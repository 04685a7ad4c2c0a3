package proto

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the one-sided operations that the two sides' RDMA devices carry out, with no work for the
// owner's node. Such an operation completes only when it has taken effect, so a signal, a fence and a
// flush need only wait for it.
//
// A put that fits in one frame goes as one. It then completes at once, and lands exactly once even if a
// device fails, as a flag must.

// native has the RDMA mover carry out this side's one-sided operations.
type native struct {
	ops              container.List[Op] // These operations have been given to the mover, in ticket order.
	cancelledAtomics int                // This many atomic operations go on though they were cancelled.
	conn             *Conn
}

const (
	// A batch goes in frames if one frame would hold this many of its blocks, since the mover would need a
	// work request for each block.
	packedBlocks = 32

	// maxTries bounds the attempts at an operation that only the mover may do. An attempt can fail through
	// the error of another operation.
	maxTries = 16
)

// holdsUp reports whether the mover may still be at work on an operation ahead of the fence.
func (nt *native) holdsUp(fence *Op) bool { return ahead(&nt.ops, fence) || nt.hasCancelledAtomics() }

func (nt *native) hasCancelledAtomics() bool { return nt.cancelledAtomics > 0 }

// forget follows the end of t's Op. An atomic operation that the mover has begun goes on, and end follows it.
func (nt *native) forget(t *moverTask) {
	nt.ops.Remove(&t.place)
	if t.busy && t.opcode == transport.OpAtomic {
		nt.cancelledAtomics++
	}
}

// opcode returns the RDMA operation that would carry op out, or 0 if op is to go in frames.
func (nt *native) opcode(op *Op) transport.Opcode {
	c := nt.conn
	a := &op.access
	r, opcode, need := a.Remote, transport.OpRead, wire.CanRead
	switch {
	case op.Kind == Atomic || op.Kind == FetchAtomic:
		deviceHasIt := a.Atomic.Size == 8 && (a.Atomic.Op == mem.Add || a.Atomic.Op == mem.CompareSwap)
		if deviceHasIt && a.Word.Native&wire.CanAtomic != 0 {
			return transport.OpAtomic
		}
		return 0
	case op.moved == op.want || op.Kind == Put && op.want <= c.putLimit() || op.buf.OnDevice() && c.engine.StageAll:
		return 0
	case a.spans() > 1 && op.want/a.spans() < c.putLimit()/packedBlocks:
		return 0
	case op.Kind == Put && op.buf.IsLeased():
		c.tasks.noteFallback(op, errParked)
		return 0
	case op.Kind == Put:
		opcode, need = transport.OpWrite, wire.CanWrite
	}
	if r.Native&need == 0 {
		c.tasks.noteFallback(op, cmp.Or(r.NotNative, transport.ErrNoDeviceWrite))
		return 0
	}
	return opcode
}

// post gives the RDMA mover the first of initiator.queue, and reports whether the step may go on.
func (nt *native) post(op *Op) bool {
	c := nt.conn
	a := &op.access
	if c.flusher.awaitFence() {
		c.stepBlocked = true
		return false
	}
	if c.unusable(op) {
		return false
	}
	ready, err := c.tasks.ready(a.opcode)
	if !ready && err == nil {
		c.stepBlocked = true
		return false
	}
	t := c.tasks.of(op, a.opcode)
	if t.place.Item == nil { // Otherwise this is a later attempt.
		t.place.Item = op
		nt.ops.Push(&t.place)
	}
	if err == nil {
		err = c.tasks.start(t, a.moverOp(op.buf))
	}
	switch {
	case err == nil:
		op.leave()
		op.state = offloaded
	case a.deviceOnly():
		c.retire(op, fmt.Errorf("%w: the region's owner has set DeviceAtomics, and its device cannot be reached: %w",
			ErrInterrupted, err))
	default:
		nt.fallBackToServed(op, err)
	}
	return c.control.Len() == 0
}

func (a *Access) deviceOnly() bool { return a.opcode == transport.OpAtomic && a.Word.deviceOnlyAtomics }

func (a *Access) moverOp(local mem.Buffer) transport.MoverOp {
	if a.opcode == transport.OpAtomic {
		return transport.MoverOp{Opcode: a.opcode, Keys: a.Word.keys, Offset: a.WordOffset, Atomic: a.Atomic}
	}
	j := transport.MoverOp{Opcode: a.opcode, Keys: a.Remote.keys, Offset: a.Offset, Local: local}
	if a.Batch != nil {
		j.Spans = a.Batch.spans
	}
	return j
}

func (nt *native) fallBackToServed(op *Op, why error) {
	c := nt.conn
	c.tasks.noteFallback(op, why)
	c.Counts.Served++
	op.access.opcode = 0
}

func (nt *native) end(t *moverTask, r transport.Completion) {
	c := nt.conn
	op := t.op
	if r.Err != nil && t.opcode != transport.OpRead {
		c.flusher.withdraw()
	}
	if op == nil {
		c.tasks.free(t)
		nt.cancelledAtomics--
		c.initiator.queueWakeUp()
		c.flusher.passFlushes()
		c.flusher.passFences()
		return
	}
	a := &op.access
	switch t.opcode {
	case transport.OpWrite:
		c.initiator.wrote(a.Remote, wire.WroteAnywhere)
	case transport.OpAtomic:
		c.initiator.wrote(a.Word, wire.WroteWord+uint64(a.WordOffset))
	default:
	}
	t.tries++
	switch {
	case errors.Is(r.Err, transport.ErrUnknown) || r.Err != nil && t.tries == maxTries:
		c.retire(op, fmt.Errorf("%w: %w", ErrInterrupted, r.Err))
	case r.Err != nil:
		if !a.deviceOnly() {
			nt.fallBackToServed(op, r.Err)
		}
		c.initiator.requeue(op)
	case t.opcode == transport.OpWrite && c.unusable(op):
	default:
		nt.succeeded(op, r.Old)
	}
}

func (nt *native) succeeded(op *Op, old uint64) {
	c := nt.conn
	a := &op.access
	c.Counts.Mover.Native++
	if op.buf.OnDevice() {
		c.Counts.GPU.Direct++
	}
	switch op.Kind {
	case Put:
		c.Counts.BytesSent += uint64(op.want)
	case Get:
		c.Counts.arrived(0, op.want)
	default:
	}
	op.Value = old
	if a.Result != nil {
		*a.Result = old
	}
	if op.Kind == Put && a.Word != nil {
		op.moved, a.opcode = op.want, 0
		c.initiator.requeue(op) // Its signal has yet to go.
	} else {
		c.retire(op, nil)
	}
}
