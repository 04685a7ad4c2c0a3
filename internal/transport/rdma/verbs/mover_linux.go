package verbs

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/localbuf"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// mover is a transport.RDMAMover on the rails of one link.
type mover struct {
	config Config
	rails  []*qpRail // In the link's order. An entry is nil while its rail is closed.

	// devices has the device of each rail, whether or not that is closed.
	devices []railDevice

	// opened holds the sets of queue pairs that this side opens, and accepted this side's ends of the peer's.
	opened, accepted [purposes]qpSet
	controlDue       bool // A set has changed since the last control message.

	ops          []*operation // Indexed by slot.
	freeSlots    []int
	ended        opQueue // Operations that NextCompletion has yet to return.
	needsAdvance bool    // A work request has completed or a set has closed, so more may be posted.

	registrar localbuf.Registrar
	turns     [2][purposes]localbuf.Turn // These are for the accepted sets and the opened ones. They outlast an epoch.
	deferred  *operation                 // This is an OpRecv whose start NextCompletion has yet to report.
}

const (
	// maxOps bounds the operations on one set. The peer decides how many OpSends there are, and a peer that
	// keeps to maxRecvOps comes nowhere near that bound.
	maxOps     = 64
	maxRecvOps = 16

	// reopenDelay is how long a set that could not be opened is not tried again.
	reopenDelay = time.Second

	// idleTime is how long a set that is not used stays open.
	idleTime = 10 * time.Second
)

var (
	errNoRail    = errors.New("every device has failed")
	errCancelled = errors.New("another transfer on the same queue pairs was cancelled")
	errStale     = errors.New("the queue pairs were closed as the transfer began")
)

func newMover(cfg Config, rails []*qpRail) *mover {
	m := &mover{config: cfg, rails: rails}
	for p := range purposes {
		m.opened[p] = qpSet{mover: m, purpose: p, opener: true}
		m.accepted[p] = qpSet{mover: m, purpose: p}
	}
	for i, r := range rails {
		r.mover, r.index = m, i
	}
	return m
}

// railDevice is what a Registration needs of a rail.
type railDevice struct {
	device  *device
	relaxed bool
	spare   bool // Another rail is nearer to the GPUs.
}

// keepDevices keeps the registrations of the rails' devices, through any failure of a rail, until release is called.
func (m *mover) keepDevices() (release func()) {
	for _, r := range m.rails {
		r.device.count(&r.device.links, 1)
		m.devices = append(m.devices, railDevice{device: r.device, relaxed: r.queues.relaxed})
	}
	return func() {
		for _, r := range m.devices {
			r.device.count(&r.device.links, -1)
		}
	}
}

// addRail takes in a rail that is back. The sets have it once they have been opened anew.
func (m *mover) addRail(r *qpRail) {
	r.mover, m.rails[r.index] = m, r
	for p := range purposes {
		set := &m.opened[p]
		set.outdated = set.qps != nil && (set.outdated || p != forAtomics || r.index == 0)
		set.openErr = nil // The lack of this rail may have been its cause.
	}
}

func (m *mover) setFor(opcode transport.Opcode) *qpSet {
	switch opcode {
	case transport.OpRecv:
		return &m.opened[forMessages]
	case transport.OpSend:
		return &m.accepted[forMessages]
	case transport.OpAtomic:
		return &m.opened[forAtomics]
	default:
		return &m.opened[forAccess]
	}
}

func (*mover) MinSize(transport.Opcode) int { return wire.MaxEager + 1 }

// Arrived is always 0, since a device says nothing until a work request has completed.
func (*mover) Arrived() uint64 { return 0 }

func (m *mover) Ready(opcode transport.Opcode) (bool, error) {
	set := m.setFor(opcode)
	set.used = true
	if set.outdated {
		if len(set.ops) > 0 {
			return false, nil
		}
		set.close(errStale)
	}
	if set.qps == nil {
		if set.openErr == nil || sys.Now() >= set.openFailedAt+reopenDelay {
			set.open()
		}
		return false, set.openErr
	}
	if opcode == transport.OpRecv {
		return set.up && m.deferred == nil && len(set.ops) < maxRecvOps && set.hasRoomForRound(), nil
	}
	return set.up && len(set.ops) < maxOps, nil
}

func (m *mover) Start(spec *transport.MoverOp) (int, error) {
	sys.RaceSync()
	set := m.setFor(spec.Opcode)
	if spec.Opcode == transport.OpSend && len(set.ops) == maxOps {
		set.close(errStale)
	}
	if !set.up || spec.Opcode == transport.OpSend && spec.Epoch != set.epoch {
		return 0, errStale
	}
	spec.Epoch = set.epoch
	op := m.newOp(spec)
	set.add(op)
	set.advance()
	if spec.Opcode == transport.OpRecv && (op.set == nil || !op.allQueued) {
		spec.Deferred, m.deferred = true, op
	}
	return op.slot, nil
}

func (m *mover) Cancel(slot int) {
	if op := m.ops[slot]; op.set != nil && op.Opcode != transport.OpAtomic {
		op.set.close(errCancelled)
	}
}

func (m *mover) HasCompletions() bool {
	return m.needsAdvance || m.ended.first != nil || m.registrar.Ended.Load()
}

func (m *mover) NextCompletion() (transport.Completion, bool) {
	if m.registrar.Ended.Load() {
		m.registrar.Ended.Store(false)
		m.needsAdvance = true
	}
	if m.needsAdvance {
		m.needsAdvance = false
		for p := range purposes {
			m.opened[p].advance()
			m.accepted[p].advance()
		}
	}
	if op := m.deferred; op != nil && (op.set == nil || op.allQueued) {
		m.deferred = nil
		if op.set != nil {
			return transport.Completion{Slot: op.slot, Started: true}, true
		}
	}
	op := m.ended.pop()
	if op == nil {
		return transport.Completion{}, false
	}
	sys.RaceSync()
	defer m.freeOp(op)
	if op.err == nil {
		op.err = op.registrations.Settle()
	}
	return transport.Completion{Slot: op.slot, Old: op.old, Err: op.err}, true
}

// dropRail closes the sets that use a rail, which is about to close.
func (m *mover) dropRail(r *qpRail) {
	why := r.Fault()
	if why == nil {
		why = errors.New("a rail has been given up")
	}
	for p := range purposes {
		for _, set := range [...]*qpSet{&m.opened[p], &m.accepted[p]} {
			if set.qpOn(r) != nil {
				set.close(why)
			}
		}
	}
	m.rails[r.index] = nil
}

func (m *mover) Sweep(now time.Duration) (again bool) {
	for _, r := range m.rails {
		if r != nil {
			again = r.device.mrCache.Sweep(now) || again
		}
	}
	for p := range purposes {
		again = m.opened[p].sweep(now) || again
	}
	return again
}

// The keys of a transport.RemoteAccess are a byte of flags, and for each rail a base address and an rkey.
const (
	onGPU   = 1
	keySize = 12
)

var errNoAtomics = errors.New(
	"the device's atomic operations are not atomic with the processor's; see Config.DeviceAtomics")

func (m *mover) Expose(e *mrcache.Extent, rights wire.Rights) transport.Registration {
	rails, deviceAtomics := slices.Clone(m.devices), m.config.DeviceAtomics
	for i, r := range rails {
		if !r.device.retainUnlessGone() {
			rails[i].device = nil
		}
	}
	return func() (transport.RemoteAccess, error) {
		for _, r := range rails {
			if r.device != nil {
				defer r.device.release()
			}
		}
		return expose(rails, deviceAtomics, e, rights)
	}
}

// expose is the Registration of Expose. A rail whose device is gone has none.
func expose(
	rails []railDevice, deviceAtomics bool, e *mrcache.Extent, rights wire.Rights,
) (w transport.RemoteAccess, err error) {
	w.Keys = make([]byte, 1+keySize*len(rails))
	for _, r := range rails {
		switch {
		case r.device == nil || r.device.Atomics == ibverbs.GlobalAtomics:
		case r.device.Atomics == ibverbs.NoAtomics || !deviceAtomics:
			rights, err = rights&^wire.CanAtomic, errNoAtomics
		default:
			w.DeviceOnlyAtomics = true
		}
	}
	if e.GPU != nil {
		if err := checkRailsReach(rails, e.GPU); err != nil {
			return transport.RemoteAccess{}, err
		}
		// Only a read of the GPU's own memory shows that a write has arrived there, so the peer needs
		// CanRead. And if the GPU does not order such writes, nothing on this side would know when to flush
		// them.
		w.Keys[0] = onGPU
		if rights&wire.CanRead == 0 || !e.GPU.Ordered() {
			rights, err = rights&^wire.CanWrite, transport.ErrNoDeviceWrite
		}
	}
	if rights == 0 {
		return transport.RemoteAccess{}, err
	}
	var made []func()
	for i, r := range rails {
		if r.device == nil {
			continue
		}
		writes := rights != wire.CanRead
		access := mrcache.Access{Write: writes, Relaxed: writes && r.relaxed, Remote: rights}
		k, undo, err := r.device.mrCache.Expose(e, access)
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

// rkeyOn returns a rail's base address and rkey from the keys of a transport.RemoteAccess. If those are too
// short it returns zeros, which the peer's device will refuse.
func rkeyOn(keys []byte, r *qpRail) (base uint64, rkey uint32) {
	if at := 1 + keySize*r.index; len(keys) >= at+keySize {
		return binary.LittleEndian.Uint64(keys[at:]), binary.LittleEndian.Uint32(keys[at+8:])
	}
	return 0, 0
}
