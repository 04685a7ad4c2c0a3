package verbs

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// card is a transport.Card on the rails of one link.
type card struct {
	config Config
	rails  []*qpRail // as the link has them; nil where one has closed

	opened, accepted [purposes]lane
	hasNews          bool

	jobs    []*job // by slot
	vacant  []int
	ended   queue
	stirred bool
}

const (
	// maxJobs bounds those of a lane. The peer decides how many Gives there are, and one
	// that keeps to maxTakes comes nowhere near that.
	maxJobs  = 64
	maxTakes = 16

	// refusalLasts is how long a lane that could not be opened is not tried again.
	refusalLasts = time.Second
)

var (
	errNoRail  = errors.New("every device has failed")
	errStopped = errors.New("another transfer on the same queue pairs was cancelled")
	errStale   = errors.New("the queue pairs were closed as the transfer began")
)

func newCard(cfg Config, rails []*qpRail) *card {
	c := &card{config: cfg, rails: rails}
	for p := range purposes {
		c.opened[p] = lane{card: c, purpose: p, opener: true}
		c.accepted[p] = lane{card: c, purpose: p}
	}
	for i, r := range rails {
		r.card, r.index = c, i
	}
	return c
}

func (c *card) laneFor(v transport.Opcode) *lane {
	switch v {
	case transport.OpRecv:
		return &c.opened[forMessages]
	case transport.OpSend:
		return &c.accepted[forMessages]
	case transport.OpAtomic:
		return &c.opened[forAtomics]
	default:
		return &c.opened[forAccess]
	}
}

func (c *card) Ready(v transport.Opcode) (bool, error) {
	l := c.laneFor(v)
	if l.legs == nil {
		if l.refusal == nil || sys.Now() >= l.refusedAt+refusalLasts {
			l.open()
		}
		return false, l.refusal
	}
	if v == transport.OpRecv {
		return l.up && len(l.jobs) < maxTakes && l.hasRoomForRound(), nil
	}
	return l.up && len(l.jobs) < maxJobs, nil
}

func (c *card) Start(order *transport.RDMAOp) (int, error) {
	sys.RaceSync()
	l := c.laneFor(order.Opcode)
	if order.Opcode == transport.OpSend && len(l.jobs) == maxJobs {
		l.close(errStale)
	}
	if !l.up || order.Opcode == transport.OpSend && order.Epoch != l.epoch {
		return 0, errStale
	}
	order.Epoch = l.epoch
	j := c.newJob(order)
	if order.Opcode == transport.OpRecv || order.Opcode == transport.OpSend {
		// All or nothing, since the two sides' requests must pair off.
		j.err = j.holdRound(l)
		if j.err != nil && order.Opcode == transport.OpRecv {
			defer c.freeJob(j)
			return 0, j.err
		}
	}
	l.add(j)
	l.advance()
	return j.slot, nil
}

func (c *card) Cancel(slot int) {
	if j := c.jobs[slot]; j.lane != nil && j.Opcode != transport.OpAtomic {
		j.lane.close(errStopped)
	}
}

func (c *card) HasCompletions() bool { return c.stirred || c.ended.first != nil }

func (c *card) NextCompletion() (transport.Completion, bool) {
	if c.stirred {
		c.stirred = false
		for p := range purposes {
			c.opened[p].advance()
			c.accepted[p].advance()
		}
	}
	j := c.ended.pop()
	if j == nil {
		return transport.Completion{}, false
	}
	sys.RaceSync()
	defer c.freeJob(j)
	if j.err == nil && j.unsettled != nil {
		j.err = j.unsettled.Settle()
	}
	return transport.Completion{Slot: j.slot, Old: j.old, Err: j.err}, true
}

// lose closes the lanes that use a rail, which is about to close.
func (c *card) lose(r *qpRail) {
	why := r.Fault()
	if why == nil {
		why = errors.New("a rail has been given up")
	}
	for p := range purposes {
		for _, l := range [...]*lane{&c.opened[p], &c.accepted[p]} {
			if l.legOn(r) != nil {
				l.close(why)
			}
		}
	}
	c.rails[r.index] = nil
}

func (c *card) Sweep(now time.Duration) (again bool) {
	for _, r := range c.rails {
		again = r != nil && r.device.pins.Sweep(now) || again
	}
	return again
}

// A Window's keys are a byte of flags, and for each rail a base and a remote key.
const (
	onGPU   = 1
	keySize = 12
)

var errNoAtomics = errors.New("the device's atomic operations are not atomic with the processor's; see Config.DeviceAtomics")

func (c *card) Expose(e *mrcache.Extent, rights wire.Rights) (w transport.RemoteAccess, err error) {
	w.Keys = make([]byte, 1+keySize*len(c.rails))
	for _, r := range c.rails {
		switch {
		case r == nil || r.device.Atomics == ibverbs.GlobalAtomics:
		case r.device.Atomics == ibverbs.NoAtomics || !c.config.DeviceAtomics:
			rights, err = rights&^wire.CanAtomic, errNoAtomics
		default:
			w.DeviceOnlyAtomics = true
		}
	}
	if e.GPU != nil {
		// Only a read of the GPU's own memory shows that a write has got there, and nobody
		// here would know when to flush.
		w.Keys[0] = onGPU
		if rights&wire.CanRead == 0 || !e.GPU.Ordered() {
			rights, err = rights&^wire.CanWrite, transport.ErrGPUWrite
		}
	}
	if rights == 0 {
		return transport.RemoteAccess{}, err
	}
	var made []func()
	for i, r := range c.rails {
		if r == nil {
			continue
		}
		writes := rights != wire.CanRead
		k, undo, err := r.device.pins.Expose(e, mrcache.Access{Write: writes, Relaxed: writes && r.relaxed, Remote: rights})
		if err != nil {
			for _, undo := range made {
				undo()
			}
			return transport.RemoteAccess{}, err
		}
		made = append(made, undo)
		binary.LittleEndian.PutUint64(w.Keys[1+keySize*i:], k.Base)
		binary.LittleEndian.PutUint32(w.Keys[1+keySize*i+8:], k.RKey)
		w.Rights = rights
	}
	if w.Rights == 0 {
		return transport.RemoteAccess{}, errNoRail
	}
	return w, nil
}

// keyOn reads a Window's keys. If they are too short, the peer's device will refuse the result.
func keyOn(keys []byte, r *qpRail) (base uint64, key uint32) {
	if at := 1 + keySize*r.index; len(keys) >= at+keySize {
		return binary.LittleEndian.Uint64(keys[at:]), binary.LittleEndian.Uint32(keys[at+8:])
	}
	return 0, 0
}
