package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file keeps track of the jobs that a link's Card does for a connection. Whatever a
// Card leaves undone goes in frames, which is also where its error, if it has one, comes from.
//
// invite.go has large messages, and native.go one-sided operations.

// CardCounts is weft.RDMAStats.
type CardCounts struct {
	ZeroCopy, Native, Copies uint64
	Copied                   string
}

// carded is a connection's state on its Card.
type carded struct {
	card    transport.RDMAMover // nil unless the link has one
	job     transport.RDMAOp    // the one that is being started
	tasks   []*task             // by the slots of their jobs
	spare   []*task
	telling bool // a News frame is in control

	invites list[Op] // receives that wait for the Card to be ready
	natives list[Op] // one-sided operations that the Card has had, by ticket
	orphans int      // atomic operations that go on though they were cancelled

	// The Card does nothing until the flush with that serial has its answer, since it
	// could pass those frames that are ahead of a fence.
	fenceSerial, fencedWrites uint64

	whyStaged error // the latest reason why the Card did not reach GPU memory
}

// task is an operation's state, from its first job until it completes.
type task struct {
	op    *Op // nil if it has completed before its job
	verb  transport.Opcode
	slot  int
	busy  bool     // the job has not come back
	place node[Op] // in natives
	tries int

	round       int // bytes of a message that wait for Confirm
	taken, last bool
}

func (c *Conn) taskOf(op *Op, verb transport.Opcode) *task {
	if op.task == nil {
		if n := len(c.spare); n > 0 {
			op.task, c.spare = c.spare[n-1], c.spare[:n-1]
		} else {
			op.task = new(task)
		}
		*op.task = task{op: op, verb: verb}
	}
	return op.task
}

// keptTasks bounds those that a connection keeps for reuse.
const keptTasks = 128

func (c *Conn) freeTask(t *task) {
	*t = (task{})
	if len(c.spare) < keptTasks {
		c.spare = append(c.spare, t)
	}
}

func (c *Conn) cardReady(verb transport.Opcode) (bool, error) {
	defer c.tell()
	return c.card.Ready(verb)
}

// startJob gives the Card c.job, for t or if that is nil for nobody.
func (c *Conn) startJob(t *task) (epoch uint32, err error) {
	slot, err := c.card.Start(&c.job)
	epoch, c.job = c.job.Epoch, transport.RDMAOp{}
	c.tell()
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

// tell follows every call that may have given the Card news.
func (c *Conn) tell() {
	if !c.telling && c.card.HasControl() {
		c.telling = true
		c.reply(wire.Header{Kind: wire.RDMAControl})
	}
}

func (c *Conn) onNews(h wire.Header, payload []byte) bool {
	if c.card == nil {
		return c.violation("news for a device that the link lacks", h)
	}
	if err := c.card.HandleControl(payload); err != nil {
		return c.violation(err.Error(), h)
	}
	c.pollCard()
	return c.engine.goOn()
}

func (c *Conn) cardStirred() bool {
	return c.card != nil && (c.card.HasCompletions() || !c.telling && c.card.HasControl())
}

// pollCard acts on the jobs that have ended, and starts those that waited for them.
func (c *Conn) pollCard() {
	for {
		r, ok := c.card.NextCompletion()
		c.tell()
		if !ok {
			break
		}
		t := c.tasks[r.Slot]
		c.tasks[r.Slot] = nil
		if t == nil {
			continue
		}
		t.busy = false
		switch t.verb {
		case transport.OpRecv:
			c.tookRound(t.op, r.Err)
		case transport.OpSend:
			c.gaveRound(t.op, r.Err)
		default:
			c.endNative(t, r)
		}
	}
	c.invite()
	c.backlog = c.backlog || !c.accesses.empty()
}

// leaveCard returns when the Card no longer uses op's buffer.
func (c *Conn) leaveCard(op *Op) {
	t := op.task
	op.task, t.op = nil, nil
	if t.verb == transport.OpRecv {
		op.leave()
	} else if t.verb != transport.OpSend {
		c.natives.remove(&t.place)
	}
	switch {
	case !t.busy:
	case t.verb == transport.OpAtomic:
		c.orphans++
		return
	default:
		c.stopJob(t)
		if t.verb == transport.OpWrite {
			c.withdraw()
			c.wrote(op.access.Remote)
		}
	}
	c.freeTask(t)
}

func (c *Conn) stopJob(t *task) {
	c.card.Cancel(t.slot)
	c.tasks[t.slot], t.busy = nil, false
	c.tell()
	c.announceChange()
}

// notByCard records why op's bytes go in frames.
func (c *Conn) notByCard(op *Op, why error) {
	c.Counts.Card.Copies++
	c.Counts.Card.Copied = why.Error()
	if op.buf.OnDevice() {
		c.whyStaged = why
	}
}

var errPeerStages = errors.New("the peer asked for frames: its buffer is a Vector, or its own Stats say why")

// notShared says why GPU memory is staged on a link that has no Mapper.
func (c *Conn) notShared() error {
	switch {
	case c.card == nil:
		return errNoMapper
	case c.engine.StageAll:
		return errStageAll
	case c.whyStaged != nil:
		return c.whyStaged
	}
	return errPeerStages
}
