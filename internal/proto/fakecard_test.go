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

// fakeCard does all that a transport.Card may. It touches memory only at a tick, long after
// Start, fails at random, and lands the rest of a stopped write until the peer has the news.
type fakeCard struct {
	rng    *rand.Rand
	peer   *fakeCard
	region *Region
	flaky  bool
	alone  bool

	state   cardState
	up      [3]bool
	hasNews bool
	stirred bool

	jobs   []*fakeJob // in order of starting
	ended  []transport.Completion
	slots  []bool
	strays []stray

	onStart func(transport.Opcode)
}

type cardState struct{ Opened, Accepted [3]fakeLane }

type fakeLane struct {
	Epoch uint32
	Open  bool
}

type fakeJob struct {
	transport.RDMAOp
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

type cardLink struct {
	*sim.Link
	card *fakeCard
}

func (l cardLink) Caps() transport.Caps {
	caps := l.Link.Caps()
	caps.Mover, caps.MaxRound = l.card, fakeRound
	return caps
}

const messageLane, accessLane, atomicLane = 0, 1, 2

func laneOf(v transport.Opcode) int {
	return map[transport.Opcode]int{transport.OpRead: accessLane, transport.OpWrite: accessLane, transport.OpAtomic: atomicLane}[v]
}

var errFake = errors.New("the simulated card failed")

func (c *fakeCard) fails() bool { return c.flaky && c.rng.IntN(25) == 0 }

func (c *fakeCard) Ready(v transport.Opcode) (bool, error) {
	if c.fails() {
		return false, errFake
	}
	if l := &c.state.Opened[laneOf(v)]; !l.Open {
		*l, c.hasNews = fakeLane{l.Epoch + 1, true}, true
	}
	return c.up[laneOf(v)] && len(c.in(laneOf(v), false)) < 3, nil
}

// in lists the jobs of a lane that this side has opened, or with gives set accepted.
func (c *fakeCard) in(lane int, gives bool) []*fakeJob {
	return slices.DeleteFunc(slices.Clone(c.jobs), func(j *fakeJob) bool { return laneOf(j.Opcode) != lane || (j.Opcode == transport.OpSend) != gives })
}

func (c *fakeCard) Start(order *transport.RDMAOp) (int, error) {
	if order.Opcode == transport.OpSend && c.state.Accepted[messageLane] != (fakeLane{order.Epoch, true}) || order.Opcode != transport.OpSend && c.fails() {
		return 0, errFake
	}
	c.onStart(order.Opcode)
	if order.Opcode != transport.OpSend {
		order.Epoch = c.state.Opened[laneOf(order.Opcode)].Epoch
	}
	slot := slices.Index(c.slots, false)
	if slot < 0 {
		slot, c.slots = len(c.slots), append(c.slots, false)
	}
	c.slots[slot], c.jobs = true, append(c.jobs, &fakeJob{RDMAOp: *order, slot: slot})
	return slot, nil
}

func (c *fakeCard) Cancel(slot int) {
	if i := slices.IndexFunc(c.jobs, func(j *fakeJob) bool { return j.slot == slot }); i >= 0 && c.jobs[i].Opcode != transport.OpAtomic {
		c.close(laneOf(c.jobs[i].Opcode), c.jobs[i].Opcode == transport.OpSend, errFake)
	}
}

func (c *fakeCard) close(lane int, accepted bool, why error) {
	l := &c.state.Accepted[lane]
	if !accepted {
		l, c.up[lane] = &c.state.Opened[lane], false
	}
	l.Open, c.hasNews, c.stirred = false, c.hasNews || l.Open, c.stirred || l.Open
	for _, j := range c.in(lane, accepted) {
		c.end(j, why)
	}
}

func (c *fakeCard) end(j *fakeJob, err error) {
	j.result.Slot, j.result.Err = j.slot, err
	c.jobs, c.ended = slices.DeleteFunc(c.jobs, func(other *fakeJob) bool { return other == j }), append(c.ended, j.result)
}

func (c *fakeCard) HasCompletions() bool { return c.stirred || len(c.ended) > 0 }

func (c *fakeCard) NextCompletion() (r transport.Completion, ok bool) {
	c.stirred, ok = false, len(c.ended) > 0
	if ok {
		r, c.ended = c.ended[0], c.ended[1:]
		c.slots[r.Slot] = false
	}
	return r, ok
}

func (c *fakeCard) HasControl() bool { return c.hasNews }

func (c *fakeCard) TakeControl() []byte {
	c.hasNews = false
	text, _ := json.Marshal(c.state)
	return text
}

func (c *fakeCard) HandleControl(news []byte) error {
	var theirs cardState
	if err := json.Unmarshal(news, &theirs); err != nil {
		return err
	}
	for lane, opened := range theirs.Opened {
		if mine := &c.state.Accepted[lane]; opened.Epoch != mine.Epoch {
			c.close(lane, true, errFake)
			*mine, c.hasNews = opened, c.hasNews || opened.Open
		} else if !opened.Open {
			c.close(lane, true, errFake)
		}
		if mine, answer := c.state.Opened[lane], theirs.Accepted[lane]; mine.Open && answer.Epoch == mine.Epoch {
			c.up[lane] = true
			if !answer.Open {
				c.close(lane, false, transport.ErrUnknown)
			}
		}
	}
	return nil
}

func (c *fakeCard) Expose(_ *mrcache.Extent, rights wire.Rights) (transport.RemoteAccess, error) {
	return transport.RemoteAccess{Rights: rights, DeviceOnlyAtomics: c.alone, Keys: []byte{1}}, nil
}

func (*fakeCard) Sweep(time.Duration) bool { return false }

func (c *fakeCard) reaches(lane int, epoch uint32) bool {
	return c.peer.state.Accepted[lane] == fakeLane{epoch, true} && c.peer.region.engine != nil
}

// tick is the hardware's next step. It reports whether there was one.
func (c *fakeCard) tick() bool {
	if len(c.strays) > 0 && (len(c.jobs) == 0 || c.rng.IntN(3) == 0) {
		s := c.strays[0]
		c.strays = c.strays[1:]
		if c.reaches(accessLane, s.epoch) {
			copy(c.peer.region.Data[s.offset:], s.bytes)
		} else if s.epoch == c.state.Opened[accessLane].Epoch {
			c.close(accessLane, false, errFake)
		}
		return true
	}
	for _, i := range c.rng.Perm(len(c.jobs)) {
		if c.step(c.jobs[i]) {
			return true
		}
	}
	return len(c.strays) > 0
}

func (c *fakeCard) step(j *fakeJob) bool {
	lane := laneOf(j.Opcode)
	switch {
	case j.Opcode == transport.OpRecv:
		return false
	case c.fails():
		why := errFake
		if lane == atomicLane {
			why = transport.ErrUnknown
		}
		c.close(lane, j.Opcode == transport.OpSend, why)
	case j.Opcode == transport.OpSend:
		return c.give(j)
	case j.hit:
		c.end(j, nil)
	case !c.reaches(lane, j.Epoch):
		why := errFake
		if slices.ContainsFunc(c.in(lane, false), func(j *fakeJob) bool { return j.hit }) {
			why = transport.ErrUnknown
		}
		c.close(lane, false, why)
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

func (c *fakeCard) access(j *fakeJob) {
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

// give sends to the peer's oldest Take, and ends at a later tick.
func (c *fakeCard) give(j *fakeJob) bool {
	if j.paired {
		c.end(j, nil)
		return true
	}
	takes := c.peer.in(messageLane, false)
	if gives := c.in(messageLane, true); gives[slices.IndexFunc(gives, func(j *fakeJob) bool { return !j.paired })] != j || len(takes) == 0 || takes[0].Epoch != j.Epoch {
		return false
	}
	var err error
	j.paired = true
	if copy(takes[0].Local.Flat(), j.Local.Flat()) != takes[0].Len {
		err = errFake
	}
	c.peer.end(takes[0], err)
	return true
}
