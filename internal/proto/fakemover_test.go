package proto

import (
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// fakeMover does all that a transport.RDMAMover may. It touches memory only at a tick, long after Start,
// defers receives and fails at random, and lands the rest of a cancelled write until the peer has its control message.
type fakeMover struct {
	rng    *rand.Rand
	peer   *fakeMover
	region *Region
	flaky  bool
	alone  bool
	plain  bool // It is no RDMAMover to its connection, as stripes are not.

	minSize   int
	defersAll bool
	failsAll  bool

	state      fakeQueuePairs
	up         [3]bool
	hasControl bool
	woken      bool
	deferring  bool // NextCompletion has yet to report the start or the end of a deferred receive.

	wrs    []*fakeWR // in order of starting
	ended  []transport.Completion
	slots  []bool
	strays []stray

	onStart func(transport.Opcode)
}

type fakeQueuePairs struct{ Opened, Accepted [3]fakeQP }

type fakeQP struct {
	Epoch uint32
	Open  bool
}

type fakeWR struct {
	transport.MoverOp
	slot, moved int
	cursor      mem.Cursor
	paired, hit bool
	result      transport.Completion
}

// stray is part of a write that is on its way.
type stray struct {
	epoch  uint32
	offset int
	bytes  []byte
}

const fakeRound = 700

type moverLink struct {
	*sim.Link
	mover *fakeMover
}

func (l moverLink) Caps() transport.Caps {
	caps := l.Link.Caps()
	caps.Mover, caps.MaxRound = l.mover, fakeRound
	if l.mover.plain {
		caps.Mover = struct{ transport.Mover }{l.mover}
	}
	l.mover.minSize = caps.MaxEager + 1
	return caps
}

func (c *fakeMover) MinSize(transport.Opcode) int { return c.minSize }
func (*fakeMover) Arrived() uint64                { return 0 }

const messageQP, accessQP, atomicQP = 0, 1, 2

func qpOf(v transport.Opcode) int {
	qps := map[transport.Opcode]int{transport.OpRead: accessQP, transport.OpWrite: accessQP, transport.OpAtomic: atomicQP}
	return qps[v]
}

var errFake = errors.New("the simulated mover failed")

func (c *fakeMover) fails() bool { return c.failsAll || c.flaky && c.rng.IntN(25) == 0 }

func (c *fakeMover) Ready(v transport.Opcode) (bool, error) {
	if c.fails() {
		return false, errFake
	}
	if l := &c.state.Opened[qpOf(v)]; !l.Open {
		*l, c.hasControl = fakeQP{l.Epoch + 1, true}, true
	}
	deferring := v == transport.OpRecv && c.deferring
	return c.up[qpOf(v)] && len(c.in(qpOf(v), false)) < 3 && !deferring, nil
}

// in lists the work requests of a queue pair that this side has opened or, if sends is set, accepted.
func (c *fakeMover) in(qp int, sends bool) []*fakeWR {
	return slices.DeleteFunc(slices.Clone(c.wrs), func(j *fakeWR) bool {
		return qpOf(j.Opcode) != qp || (j.Opcode == transport.OpSend) != sends
	})
}

func (c *fakeMover) Start(order *transport.MoverOp) (int, error) {
	if order.Opcode == transport.OpSend && c.state.Accepted[messageQP] != (fakeQP{order.Epoch, true}) ||
		order.Opcode != transport.OpSend && c.fails() {
		return 0, errFake
	}
	c.onStart(order.Opcode)
	if order.Opcode != transport.OpSend {
		order.Epoch = c.state.Opened[qpOf(order.Opcode)].Epoch
	}
	if order.Opcode == transport.OpRecv && (c.defersAll || c.rng != nil && c.rng.IntN(4) == 0) {
		order.Deferred, c.deferring = true, true
	}
	slot := slices.Index(c.slots, false)
	if slot < 0 {
		slot, c.slots = len(c.slots), append(c.slots, false)
	}
	c.slots[slot], c.wrs = true, append(c.wrs, &fakeWR{MoverOp: *order, slot: slot})
	return slot, nil
}

func (c *fakeMover) Cancel(slot int) {
	i := slices.IndexFunc(c.wrs, func(j *fakeWR) bool { return j.slot == slot })
	if i >= 0 && c.wrs[i].Opcode != transport.OpAtomic {
		c.close(qpOf(c.wrs[i].Opcode), c.wrs[i].Opcode == transport.OpSend, errFake)
	}
}

func (c *fakeMover) close(qp int, accepted bool, why error) {
	l := &c.state.Accepted[qp]
	if !accepted {
		l, c.up[qp] = &c.state.Opened[qp], false
	}
	l.Open, c.hasControl, c.woken = false, c.hasControl || l.Open, c.woken || l.Open
	for _, j := range c.in(qp, accepted) {
		c.end(j, why)
	}
}

func (c *fakeMover) end(j *fakeWR, err error) {
	j.result.Slot, j.result.Err = j.slot, err
	c.wrs, c.ended = slices.DeleteFunc(c.wrs, func(other *fakeWR) bool { return other == j }), append(c.ended, j.result)
}

func (c *fakeMover) HasCompletions() bool { return c.woken || len(c.ended) > 0 }

func (c *fakeMover) NextCompletion() (r transport.Completion, ok bool) {
	c.woken, ok = false, len(c.ended) > 0
	if ok {
		r, c.ended = c.ended[0], c.ended[1:]
		c.slots[r.Slot] = r.Started
	}
	c.deferring = slices.ContainsFunc(c.wrs, func(j *fakeWR) bool { return j.Deferred }) ||
		slices.ContainsFunc(c.ended, func(r transport.Completion) bool { return r.Started })
	return r, ok
}

func (c *fakeMover) HasControl() bool { return c.hasControl }

func (c *fakeMover) TakeControl() []byte {
	c.hasControl = false
	text, _ := json.Marshal(c.state)
	return text
}

func (c *fakeMover) HandleControl(control []byte) error {
	var theirs fakeQueuePairs
	if err := json.Unmarshal(control, &theirs); err != nil {
		return err
	}
	for qp, opened := range theirs.Opened {
		if mine := &c.state.Accepted[qp]; opened.Epoch != mine.Epoch {
			c.close(qp, true, errFake)
			*mine, c.hasControl = opened, c.hasControl || opened.Open
		} else if !opened.Open {
			c.close(qp, true, errFake)
		}
		if mine, answer := c.state.Opened[qp], theirs.Accepted[qp]; mine.Open && answer.Epoch == mine.Epoch {
			c.up[qp] = true
			if !answer.Open {
				c.close(qp, false, transport.ErrUnknown)
			}
		}
	}
	return nil
}

func (c *fakeMover) Expose(_ *mrcache.Extent, rights wire.Rights) transport.Registration {
	return func() (transport.RemoteAccess, error) {
		return transport.RemoteAccess{Rights: rights, DeviceOnlyAtomics: c.alone, Keys: []byte{1}}, nil
	}
}

func (*fakeMover) UseOffload(func(func())) {}

func (*fakeMover) Sweep(time.Duration) bool { return false }

func (c *fakeMover) reaches(qp int, epoch uint32) bool {
	return c.peer.state.Accepted[qp] == fakeQP{epoch, true} && !c.peer.region.closed
}

// tick is the hardware's next step. It reports whether there was one.
func (c *fakeMover) tick() bool {
	if len(c.strays) > 0 && (len(c.wrs) == 0 || c.rng.IntN(3) == 0) {
		s := c.strays[0]
		c.strays = c.strays[1:]
		if c.reaches(accessQP, s.epoch) {
			copy(c.peer.region.Data[s.offset:], s.bytes)
		} else if s.epoch == c.state.Opened[accessQP].Epoch {
			c.close(accessQP, false, errFake)
		}
		return true
	}
	for _, i := range c.rng.Perm(len(c.wrs)) {
		if c.step(c.wrs[i]) {
			return true
		}
	}
	return len(c.strays) > 0
}

func (c *fakeMover) step(j *fakeWR) bool {
	qp := qpOf(j.Opcode)
	switch {
	case j.Deferred && c.fails():
		c.end(j, errFake)
	case j.Deferred:
		j.Deferred, c.ended = false, append(c.ended, transport.Completion{Slot: j.slot, Started: true})
	case j.Opcode == transport.OpRecv:
		return false
	case c.fails():
		why := errFake
		if qp == atomicQP {
			why = transport.ErrUnknown
		}
		c.close(qp, j.Opcode == transport.OpSend, why)
	case j.Opcode == transport.OpSend:
		return c.send(j)
	case j.hit:
		c.end(j, nil)
	case !c.reaches(qp, j.Epoch):
		why := errFake
		if slices.ContainsFunc(c.in(qp, false), func(j *fakeWR) bool { return j.hit }) {
			why = transport.ErrUnknown
		}
		c.close(qp, false, why)
	case j.Opcode == transport.OpAtomic:
		j.result.Old, j.hit = j.Atomic.Apply(c.peer.region.Data[j.Offset:]), true
	case j.moved < j.Local.Len():
		c.access(j)
	case len(c.strays) > 0:
		return false
	default:
		c.end(j, nil)
	}
	return true
}

func (c *fakeMover) access(j *fakeWR) {
	offset, left := j.Offset+j.moved, j.Local.Len()-j.moved
	for at, spans := 0, j.Spans; len(spans) > 0 && at <= j.moved; at, spans = at+int(spans[0].Len), spans[1:] {
		offset, left = int(spans[0].Offset)+j.moved-at, int(spans[0].Len)-(j.moved-at)
	}
	part := make([]byte, min(left, 1+c.rng.IntN(800)))
	if j.Opcode == transport.OpRead {
		j.Local.Write(&j.cursor, j.moved, c.peer.region.Data[offset:][:len(part)])
	} else {
		j.Local.Read(&j.cursor, j.moved, part)
		c.strays = append(c.strays, stray{j.Epoch, offset, part})
	}
	j.moved += len(part)
}

// send sends to the peer's oldest posted receive, and completes at a later tick.
func (c *fakeMover) send(j *fakeWR) bool {
	if j.paired {
		c.end(j, nil)
		return true
	}
	receives := c.peer.in(messageQP, false)
	sends := c.in(messageQP, true)
	oldest := sends[slices.IndexFunc(sends, func(j *fakeWR) bool { return !j.paired })]
	if oldest != j || len(receives) == 0 || receives[0].Epoch != j.Epoch {
		return false
	}
	if receives[0].Deferred {
		panic("a round was sent before its receive had started")
	}
	var err error
	j.paired = true
	if copy(receives[0].Local.Flat(), j.Local.Flat()) != receives[0].Len {
		err = errFake
	}
	c.peer.end(receives[0], err)
	return true
}
