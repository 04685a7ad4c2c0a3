package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file keeps track of the operations that a link's RDMA mover does for a connection. Whatever the
// mover leaves undone goes in frames instead, and any error then comes from those.
//
// rdma_message.go uses the mover for large messages, and native.go for one-sided operations.

// RDMACounts holds the counts of weft.RDMAStats, which documents them.
type RDMACounts struct {
	ZeroCopy, Native, Copies uint64
	Copied                   string
}

// rdmaState is what a connection keeps for its RDMA mover.
type rdmaState struct {
	mover             transport.RDMAMover // It is nil unless the link has one.
	rdmaOp            transport.RDMAOp    // This is the argument of the next startRDMA.
	tasks             []*rdmaTask         // These are indexed by the mover's slots.
	spareTasks        container.FreeList[rdmaTask]
	rdmaControlQueued bool // An RDMAControl frame waits in Conn.control.

	awaitingMover    container.List[Op] // These receives wait for the mover to be ready.
	nativeOps        container.List[Op] // These one-sided operations have been given to the mover, in ticket order.
	cancelledAtomics int                // This many atomic operations go on though they were cancelled.

	// The mover starts no one-sided operation until the flush with fenceSerial has been acknowledged,
	// since that could pass the frames ahead of a fence. fencedWrites counts the writes that those frames made.
	fenceSerial, fencedWrites uint64

	whyStaged error // This is the latest reason why the mover could not reach GPU memory.
}

// rdmaTask is the RDMA state of an Op, from when it first needs the mover until it completes.
type rdmaTask struct {
	op     *Op // It is nil if the Op has completed before the mover has.
	opcode transport.Opcode
	slot   int
	busy   bool               // The mover has not reported the completion yet.
	place  container.Node[Op] // This is the Op's place in Conn.nativeOps.
	tries  int

	round    int  // This many bytes of a message are in the current round, and wait for Confirm.
	received bool // The receiver has the round's bytes.
	last     bool // The round is the message's last.
}

func (c *Conn) taskOf(op *Op, opcode transport.Opcode) *rdmaTask {
	if op.task == nil {
		op.task = c.spareTasks.Get()
		*op.task = rdmaTask{op: op, opcode: opcode}
	}
	return op.task
}

// keptTasks bounds the tasks that a connection keeps for reuse.
const keptTasks = 128

func (c *Conn) freeTask(t *rdmaTask) {
	*t = rdmaTask{}
	c.spareTasks.Put(t, keptTasks)
}

func (c *Conn) moverReady(opcode transport.Opcode) (bool, error) {
	defer c.queueRDMAControl()
	return c.mover.Ready(opcode)
}

// startRDMA starts c.rdmaOp on the mover. Its completion goes to t, or is ignored if t is nil.
func (c *Conn) startRDMA(t *rdmaTask) (epoch uint32, err error) {
	slot, err := c.mover.Start(&c.rdmaOp)
	epoch, c.rdmaOp = c.rdmaOp.Epoch, transport.RDMAOp{}
	c.queueRDMAControl()
	if err != nil {
		return 0, err
	}
	for len(c.tasks) <= slot {
		c.tasks = append(c.tasks, nil)
	}
	c.tasks[slot] = t
	if t != nil {
		t.slot, t.busy = slot, true
	}
	c.announceChange()
	return epoch, nil
}

// queueRDMAControl queues an RDMAControl frame if the mover has a set-up message for its peer. It follows
// every call that may have made one.
func (c *Conn) queueRDMAControl() {
	if !c.rdmaControlQueued && c.mover.HasControl() {
		c.rdmaControlQueued = true
		c.queueControl(wire.Header{Kind: wire.RDMAControl})
	}
}

func (c *Conn) onRDMAControl(h wire.Header, payload []byte) bool {
	if c.mover == nil {
		return c.violation("RDMA control on a link with no RDMA mover", h)
	}
	if err := c.mover.HandleControl(payload); err != nil {
		return c.violation(err.Error(), h)
	}
	c.pollMover()
	return c.keepPolling()
}

func (c *Conn) moverHasWork() bool {
	return c.mover != nil && (c.mover.HasCompletions() || !c.rdmaControlQueued && c.mover.HasControl())
}

// pollMover handles the mover's completions, and starts the operations that waited for them.
func (c *Conn) pollMover() {
	for {
		r, ok := c.mover.NextCompletion()
		c.queueRDMAControl()
		if !ok {
			break
		}
		t := c.tasks[r.Slot]
		c.tasks[r.Slot] = nil
		if t == nil {
			continue
		}
		t.busy = false
		switch t.opcode {
		case transport.OpRecv:
			c.roundReceived(t.op, r.Err)
		case transport.OpSend:
			c.roundSent(t.op, r.Err)
		default:
			c.endNative(t, r)
		}
	}
	c.postRDMAReceives()
	c.backlog = c.backlog || !c.accesses.Empty()
}

// leaveMover returns when the RDMA mover no longer uses op's buffer.
func (c *Conn) leaveMover(op *Op) {
	t := op.task
	op.task, t.op = nil, nil
	if t.opcode == transport.OpRecv {
		op.leave()
	} else if t.opcode != transport.OpSend {
		c.nativeOps.Remove(&t.place)
	}
	switch {
	case !t.busy:
	case t.opcode == transport.OpAtomic:
		c.cancelledAtomics++
		return
	default:
		c.cancelRDMA(t)
		if t.opcode == transport.OpWrite {
			c.withdraw()
			c.wrote(op.access.Remote)
		}
	}
	c.freeTask(t)
}

func (c *Conn) cancelRDMA(t *rdmaTask) {
	c.mover.Cancel(t.slot)
	c.tasks[t.slot], t.busy = nil, false
	c.queueRDMAControl()
	c.announceChange()
}

// noteRDMAFallback records why op's bytes go in frames, and not through the mover.
func (c *Conn) noteRDMAFallback(op *Op, why error) {
	c.Counts.RDMA.Copies++
	c.Counts.RDMA.Copied = why.Error()
	if op.buf.OnDevice() {
		c.whyStaged = why
	}
}

var errPeerStages = errors.New("the peer asked for frames: its buffer is a Vector, or its own Stats say why")

// notShared says why GPU memory is staged on a link that has no Mapper.
func (c *Conn) notShared() error {
	switch {
	case c.mover == nil:
		return errNoMapper
	case c.engine.StageAll:
		return errStageAll
	case c.whyStaged != nil:
		return c.whyStaged
	}
	return errPeerStages
}
