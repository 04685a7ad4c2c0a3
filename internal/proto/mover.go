package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file keeps track of the operations that a mover does for a connection. Whatever the
// mover leaves undone goes in frames instead, and any error then comes from those.
//
// rounds.go uses the mover for large messages, and native.go for one-sided operations.

// MoverCounts counts what a connection has left to its mover.
type MoverCounts struct {
	Messages uint64 // These messages were moved whole. They count at both ends.
	Native   uint64 // These one-sided operations were done by an RDMA mover.

	// Fallbacks counts the transfers that went in frames after all. WhyFallback is the reason for the latest.
	Fallbacks   uint64
	WhyFallback string
}

// moverState is what a connection keeps for its mover.
type moverState struct {
	mover              transport.Mover     // It is nil unless the connection has one.
	rdma               transport.RDMAMover // This is the same mover, or nil if that is of another kind.
	moverOp            transport.MoverOp   // This is the argument of the next startOnMover.
	tasks              []*moverTask        // These are indexed by the mover's slots.
	spareTasks         container.FreeList[moverTask]
	moverControlQueued bool // A MoverControl frame waits in Conn.control.

	awaitingMover    container.List[Op] // These receives wait for the mover to be ready.
	nativeOps        container.List[Op] // These one-sided operations have been given to the mover, in ticket order.
	cancelledAtomics int                // This many atomic operations go on though they were cancelled.

	// The mover starts no one-sided operation until the flush with fenceSerial has been acknowledged,
	// since that could pass the frames ahead of a fence. fencedWrites counts the writes that those frames made.
	fenceSerial, fencedWrites uint64

	whyStaged error // This is the latest reason why the mover could not reach GPU memory.
}

// moverTask is what an Op keeps, from when it first needs the mover until it completes.
type moverTask struct {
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

// UseMover gives a connection its mover, before the first operation or poll.
func (c *Conn) UseMover(m transport.Mover) {
	c.mover = m
	c.rdma, _ = m.(transport.RDMAMover)
}

func (c *Conn) taskOf(op *Op, opcode transport.Opcode) *moverTask {
	if op.task == nil {
		op.task = c.spareTasks.Get()
		*op.task = moverTask{op: op, opcode: opcode}
	}
	return op.task
}

// keptTasks bounds the tasks that a connection keeps for reuse.
const keptTasks = 128

func (c *Conn) freeTask(t *moverTask) {
	*t = moverTask{}
	c.spareTasks.Put(t, keptTasks)
}

func (c *Conn) moverReady(opcode transport.Opcode) (bool, error) {
	defer c.queueMoverControl()
	return c.mover.Ready(opcode)
}

// startOnMover starts c.moverOp on the mover. Its completion goes to t, or is ignored if t is nil.
func (c *Conn) startOnMover(t *moverTask) (epoch uint32, err error) {
	slot, err := c.mover.Start(&c.moverOp)
	epoch, c.moverOp = c.moverOp.Epoch, transport.MoverOp{}
	c.queueMoverControl()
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

// queueMoverControl queues a MoverControl frame if the mover has a set-up message for its peer. It follows
// every call that may have made one.
func (c *Conn) queueMoverControl() {
	if !c.moverControlQueued && c.mover.HasControl() {
		c.moverControlQueued = true
		c.queueControl(wire.Header{Kind: wire.MoverControl})
	}
}

func (c *Conn) onMoverControl(h wire.Header, payload []byte) bool {
	if c.mover == nil {
		return c.violation("a mover's control message on a link with no mover", h)
	}
	if err := c.mover.HandleControl(payload); err != nil {
		return c.violation(err.Error(), h)
	}
	c.pollMover()
	return c.keepPolling()
}

func (c *Conn) moverHasWork() bool {
	return c.mover != nil && (c.mover.HasCompletions() || !c.moverControlQueued && c.mover.HasControl())
}

// pollMover handles the mover's completions, and starts the operations that waited for them.
func (c *Conn) pollMover() {
	for {
		r, ok := c.mover.NextCompletion()
		c.queueMoverControl()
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
	c.postRounds()
	c.backlog = c.backlog || !c.accesses.Empty()
}

// leaveMover returns when the mover no longer uses op's buffer.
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
		c.cancelOnMover(t)
		if t.opcode == transport.OpWrite {
			c.withdraw()
			c.wrote(op.access.Remote)
		}
	}
	c.freeTask(t)
}

func (c *Conn) cancelOnMover(t *moverTask) {
	c.mover.Cancel(t.slot)
	c.tasks[t.slot], t.busy = nil, false
	c.queueMoverControl()
	c.announceChange()
}

// noteFallback records why op's bytes go in frames, and not through the mover.
func (c *Conn) noteFallback(op *Op, why error) {
	c.Counts.Mover.Fallbacks++
	c.Counts.Mover.WhyFallback = why.Error()
	if op.buf.OnDevice() {
		c.whyStaged = why
	}
}

var errPeerStages = errors.New("the peer asked for frames: its buffer is a Vector, or its own Stats say why")

// notShared says why GPU memory is staged on a link that has no Mapper.
func (c *Conn) notShared() error {
	switch {
	case c.rdma == nil:
		return errNoMapper
	case c.engine.StageAll:
		return errStageAll
	case c.whyStaged != nil:
		return c.whyStaged
	}
	return errPeerStages
}
