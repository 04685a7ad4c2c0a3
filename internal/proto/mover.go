package proto

import (
	"errors"
	"slices"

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
	Transfers uint64 // These were moved whole, in rounds. They count at both ends.
	Native    uint64 // These one-sided operations were done by an RDMA mover.

	// Fallbacks counts the transfers that went in frames after all. WhyFallback is the reason for the latest.
	Fallbacks   uint64
	WhyFallback string
}

// moverTasks starts operations on a connection's mover, and hands out their completions.
type moverTasks struct {
	next          transport.MoverOp // The argument of Mover.Start is kept here, which saves an allocation.
	bySlot        []*moverTask
	spare         container.FreeList[moverTask]
	controlQueued bool  // A MoverControl frame waits in Conn.control.
	whyStaged     error // This is the latest reason why the mover could not reach GPU memory.

	conn *Conn
}

// moverTask is what an Op keeps, from when it first needs the mover until it completes.
type moverTask struct {
	op      *Op // It is nil if the Op has completed before the mover has.
	opcode  transport.Opcode
	slot    int
	busy    bool               // The mover has not reported the completion yet.
	place   container.Node[Op] // This is the Op's place in native.ops, or in moverRounds.waiting.
	waiting bool               // It is in moverRounds.waiting.
	tries   int

	epoch     uint32
	deferred  bool // The mover has yet to say that a receive is ready, and so the peer has not been asked.
	round     int  // This many bytes are in the current round, and wait for Confirm.
	received  bool // The receiver has the round's bytes.
	confirmed bool // The sender has confirmed them early.
	last      bool // The round is the transfer's last.
}

// UseMover gives a connection its mover, before the first operation or poll.
func (c *Conn) UseMover(m transport.Mover) {
	c.mover = m
	c.rdma, _ = m.(transport.RDMAMover)
	if c.rdma != nil {
		c.rdma.UseOffload(func(work func()) { c.guard.Offload(work, c.announceChange) })
	}
}

func (ts *moverTasks) of(op *Op, opcode transport.Opcode) *moverTask {
	if op.task == nil {
		op.task = ts.spare.Get()
		*op.task = moverTask{op: op, opcode: opcode}
	}
	return op.task
}

// keptTasks bounds the tasks that a connection keeps for reuse.
const keptTasks = 128

func (ts *moverTasks) free(t *moverTask) {
	*t = moverTask{}
	ts.spare.Put(t, keptTasks)
}

func (ts *moverTasks) ready(opcode transport.Opcode) (bool, error) {
	defer ts.queueControl()
	return ts.conn.mover.Ready(opcode)
}

// start starts work on the mover. Its completion goes to t, or is ignored if t is nil.
func (ts *moverTasks) start(t *moverTask, work transport.MoverOp) error {
	c := ts.conn
	ts.next = work
	slot, err := c.mover.Start(&ts.next)
	work, ts.next = ts.next, transport.MoverOp{}
	ts.queueControl()
	if err != nil {
		return err
	}
	for len(ts.bySlot) <= slot {
		ts.bySlot = append(ts.bySlot, nil)
	}
	ts.bySlot[slot] = t
	if t != nil {
		t.slot, t.busy, t.epoch, t.deferred = slot, true, work.Epoch, work.Deferred
	}
	c.announceChange()
	return nil
}

// deferring reports whether the mover has yet to get ready for a receive.
func (ts *moverTasks) deferring() bool {
	return slices.ContainsFunc(ts.bySlot, func(t *moverTask) bool { return t != nil && t.deferred })
}

// queueControl queues a MoverControl frame if the mover has a set-up message for its peer. It follows
// every call that may have made one.
func (ts *moverTasks) queueControl() {
	c := ts.conn
	if !ts.controlQueued && c.mover.HasControl() {
		ts.controlQueued = true
		c.queueControl(wire.Header{Kind: wire.MoverControl})
	}
}

func (ts *moverTasks) controlPosted() {
	ts.controlQueued = false
	ts.queueControl() // A device may have failed during the post.
}

func (ts *moverTasks) onControl(h wire.Header, payload []byte) bool {
	c := ts.conn
	if c.mover == nil {
		return c.violation("a mover's control message on a link with no mover", h)
	}
	if err := c.mover.HandleControl(payload); err != nil {
		return c.violation(err.Error(), h)
	}
	ts.poll()
	return c.keepPolling()
}

func (c *Conn) moverHasWork() bool {
	return c.mover != nil && (c.mover.HasCompletions() || !c.tasks.controlQueued && c.mover.HasControl())
}

// poll handles the mover's completions, and starts the operations that waited for them.
func (ts *moverTasks) poll() {
	c := ts.conn
	for {
		r, ok := c.mover.NextCompletion()
		ts.queueControl()
		if !ok {
			break
		}
		t := ts.bySlot[r.Slot]
		if t == nil {
			continue
		}
		if r.Started {
			c.rounds.ask(t.op)
			continue
		}
		ts.bySlot[r.Slot] = nil
		t.busy = false
		switch t.opcode {
		case transport.OpRecv:
			c.rounds.received(t.op, r.Err)
		case transport.OpSend:
			c.rounds.sent(t.op, r.Err)
		default:
			c.native.end(t, r)
		}
	}
	c.rounds.post()
	c.initiator.retry()
}

// leave returns when the mover no longer uses op's buffer.
func (ts *moverTasks) leave(op *Op) {
	c := ts.conn
	t := op.task
	op.task, t.op = nil, nil
	if t.opcode == transport.OpRecv {
		c.rounds.forget(t)
	} else if t.opcode != transport.OpSend {
		c.native.forget(t)
	}
	switch {
	case !t.busy:
	case t.opcode == transport.OpAtomic:
		return // It cannot be cancelled, so native.end frees the task.
	default:
		ts.cancel(t)
		if t.opcode == transport.OpWrite {
			c.flusher.withdraw()
			c.initiator.wrote(op.access.Remote, wire.WroteAnywhere)
		}
	}
	ts.free(t)
}

func (ts *moverTasks) cancel(t *moverTask) {
	c := ts.conn
	c.mover.Cancel(t.slot)
	ts.bySlot[t.slot], t.busy = nil, false
	ts.queueControl()
	c.announceChange()
}

// noteFallback records why op's bytes go in frames, and not through the mover.
func (ts *moverTasks) noteFallback(op *Op, why error) {
	c := ts.conn
	c.Counts.Mover.Fallbacks++
	c.Counts.Mover.WhyFallback = why.Error()
	if c.rdma != nil {
		c.reportFallback(NotZeroCopy, why)
	} else {
		c.reportFallback(NotStriped, why)
	}
	if op.buf.OnDevice() {
		ts.whyStaged = why
	}
}

var errPeerStages = errors.New("the peer asked for frames: its buffer is a Vector, or its own Stats say why")

// notShared says why GPU memory is staged on a link that has no Mapper.
func (ts *moverTasks) notShared() error {
	c := ts.conn
	switch {
	case c.rdma == nil:
		return errNoMapper
	case c.engine.StageAll:
		return errStageAll
	case ts.whyStaged != nil:
		return ts.whyStaged
	}
	return errPeerStages
}
