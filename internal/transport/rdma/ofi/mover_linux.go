package ofi

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/localbuf"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// maxOps bounds a link's operations in each queue. The peer decides how many OpSends there are, and a peer that
	// keeps to maxRecvOps comes nowhere near that bound.
	maxOps     = 64
	maxRecvOps = 16

	// A session with nothing under way polls its endpoints at only each pollEvery of the link's polls.
	pollEvery = 64

	// deviceGrace is how long a transfer that the devices do by themselves may take before the peer is woken.
	deviceGrace = time.Millisecond

	// A transfer in software is taken to be moving for movingTime after its start, or the last completion. So a peer
	// that is stopped keeps this side from sleeping for no longer than that.
	movingTime = time.Millisecond
)

// The queues of operations.
const (
	recvQueue = iota
	sendQueue
	accessQueue
	queues
)

func queueOf(opcode transport.Opcode) int {
	switch opcode {
	case transport.OpRecv:
		return recvQueue
	case transport.OpSend:
		return sendQueue
	default:
		return accessQueue
	}
}

// mover is a transport.RDMAMover on the devices of one link's rails.
type mover struct {
	timeout time.Duration
	link    *packet.Link
	waker   *packet.Waker
	devices []moverDevice // They are in the order of the link's rails.

	// These say why the provider can do nothing for the mover, and why it cannot do an OpRead. Each may be nil.
	refusal, noReads error

	// rmaNeedsDevice says that no read or write is ever done in software. Otherwise all are.
	rmaNeedsDevice bool

	negotiation
	session session
	watch   stallWatch

	ops       []*operation // They are indexed by slot.
	freeSlots []int
	active    [queues]int          // These count the operations that have not ended.
	waiting   [queues][]*operation // These have more requests to post.
	flushing  []*operation         // These writes have completed, and are yet to be followed by their reads.
	ended     []*operation         // NextCompletion has yet to return these.
	deferred  *operation           // This is an OpRecv whose start NextCompletion has yet to report.

	blockedOn *bulkRail // This rail had no room at the last attempt.
	fault     error     // NextCompletion is to end the session for this, which is not safe during a poll.
	hasNews   atomic.Bool

	polls       int
	completions uint64
	arrived     uint64
	movedAt     time.Duration // An operation began or a request completed at this time, or it is 0 if not yet known.

	registrar localbuf.Registrar
	turns     [queues]localbuf.Turn
}

// moverDevice is what a mover knows of the device of one of its link's rails.
type moverDevice struct {
	domain  *bulkDomain
	hasRail bool
	shunned time.Duration // A transfer has stalled on it, so no session is to use it before this time.
}

func newMover(n *node, link *packet.Link, rails []*rail, offers map[*rail]bulkOffer) *mover {
	m := &mover{timeout: max(n.Timeout, minStallTime), link: link, waker: &link.Waker}
	m.theirs.Over = true
	for i, r := range rails {
		r.mover, r.index = m, i
		m.devices = append(m.devices, moverDevice{domain: n.useDomain(offers[r].Offer), hasRail: true})
		m.refusal = cmp.Or(m.refusal, offers[r].refusal)
	}
	if m.refusal == nil && len(rails) > 0 {
		m.noReads = offers[rails[0]].CheckReads()
		m.rmaNeedsDevice = offers[rails[0]].RMANeedsDevice()
	}
	return m
}

var (
	errLinkClosed = errors.New("the link has closed")
	errRailFailed = errors.New("a rail has been given up")
	errNoRail     = errors.New("every device has failed")
	errCancelled  = errors.New("another large transfer on the same endpoint was cancelled")
	errStale      = errors.New("the two sides were setting large transfers up anew")
)

// close follows that of the link's rails. A peer that has not finished in order may have a put under way.
func (m *mover) close() {
	m.endSession(errLinkClosed)
	m.endGrant(!m.link.PeerFinished())
	for _, d := range m.devices {
		d.domain.Release()
	}
}

// dropRail follows the failure or the end of a rail.
func (m *mover) dropRail(r *rail) {
	m.devices[r.index].hasRail = false
	if m.session.railAt(r.index) != nil {
		m.setFault(errRailFailed)
	}
}

// addRail takes in a rail that is back. The next session has it.
func (m *mover) addRail(r *rail) {
	r.mover = m
	m.devices[r.index].hasRail, m.devices[r.index].shunned = true, 0
	m.session.outdated = m.session.live
	m.failure = nil
}

func (m *mover) setFault(err error) {
	if m.fault == nil {
		m.fault = err
	}
}

func (m *mover) UseOffload(offload func(work func())) { m.registrar.Offload = offload }

func (*mover) MinSize(transport.Opcode) int { return wire.MaxEager + 1 }

func (m *mover) Arrived() uint64 { return m.arrived }

func (m *mover) Ready(opcode transport.Opcode) (bool, error) {
	if m.refusal != nil || opcode == transport.OpRead && m.noReads != nil {
		return false, cmp.Or(m.refusal, m.noReads)
	}
	s := &m.session
	if s.outdated {
		if m.active[recvQueue]+m.active[accessQueue] > 0 {
			return false, nil
		}
		m.endSession(errStale)
	}
	if !s.live {
		if m.failure == nil || sys.Now() >= m.failedAt+reopenDelay {
			m.beginSession(m.epoch + 1)
		}
		return false, m.failure
	}
	m.noteUse()
	switch {
	case !s.up:
		return false, nil
	case opcode == transport.OpRecv:
		return m.deferred == nil && m.active[recvQueue] < maxRecvOps && s.receiving < wire.MaxRound, nil
	case !m.mayAccess(opcode):
		return false, errEmulated
	case !s.wantsAccess:
		s.wantsAccess, m.controlDue = true, true
	}
	return m.theirs.Grants && m.active[accessQueue] < maxOps, nil
}

var errEmulated = errors.New("one side's EFA device does not do this by itself, and the provider's emulation is unsafe")

// mayAccess reports whether the session, which is up, can safely do an OpRead or an OpWrite.
func (m *mover) mayAccess(opcode transport.Opcode) bool {
	if !m.rmaNeedsDevice {
		return true
	}
	// A write to a GPU is followed by a read.
	return !m.session.emulatesReads && (opcode == transport.OpRead || !m.session.emulatesWrites)
}

// The Epoch of a round has the low bits of its session's epoch, and then its number in that session.
const roundBits = 24

func (m *mover) Start(spec *transport.MoverOp) (int, error) {
	sys.RaceSync()
	s, queue := &m.session, queueOf(spec.Opcode)
	if m.active[queue] == maxOps {
		m.endSession(errStale)
	}
	if !s.up || spec.Opcode == transport.OpSend && spec.Epoch>>roundBits != uint32(uint8(m.epoch)) {
		return 0, errStale
	}
	if spec.Opcode == transport.OpRecv {
		s.rounds++
		s.receiving += spec.Len
		spec.Epoch = m.epoch<<roundBits | s.rounds%(1<<roundBits)
	}
	m.noteUse()
	op := m.newOp(spec)
	m.active[queue]++
	m.waiting[queue], m.movedAt = append(m.waiting[queue], op), 0
	m.advance()
	if spec.Opcode == transport.OpRecv && (op.over || !op.allPosted) {
		spec.Deferred, m.deferred = true, op
	}
	return op.slot, nil
}

func (m *mover) Cancel(slot int) {
	if !m.ops[slot].over {
		m.endSession(errCancelled)
	}
}

// poll is called by the link's rail with that index. With always, the link is about to sleep.
func (m *mover) poll(index int, always bool) {
	if m.stillServes() {
		for _, e := range m.granted {
			e.tryPoll()
		}
	}
	s := &m.session
	r := s.railAt(index)
	if r == nil || !s.up {
		return
	}
	m.polls++
	if always || m.hasOps() || s.grants && !m.rmaNeedsDevice || m.polls%pollEvery < len(s.rails) {
		r.endpoint.tryPoll()
	}
	if m.blockedOn == r {
		m.advance()
	}
}

func (m *mover) hasOps() bool { return m.active != [queues]int{} }

// Busy implements packet.PolledMover.
func (m *mover) Busy() bool { return m.hasOps() || m.stillServes() }

// NeedsPeer implements packet.PolledMover.
func (m *mover) NeedsPeer() bool {
	return m.hasOps() && (m.session.inSoftware() || m.sinceMoved() > deviceGrace)
}

// Moving implements packet.PolledMover. A provider in software moves bytes inside fi_cq_read, and does not say so.
func (m *mover) Moving() bool {
	return m.hasOps() && m.session.inSoftware() && m.sinceMoved() < movingTime
}

func (m *mover) sinceMoved() time.Duration {
	now := sys.Now()
	if m.movedAt == 0 {
		m.movedAt = now
	}
	return now - m.movedAt
}

func (m *mover) HasCompletions() bool {
	return m.hasNews.Load() || len(m.ended) > 0 || m.fault != nil || m.registrar.Ended.Load() ||
		m.deferred != nil && m.deferred.allPosted
}

func (m *mover) NextCompletion() (transport.Completion, bool) {
	if m.hasNews.Load() || m.registrar.Ended.Load() {
		m.hasNews.Store(false)
		m.registrar.Ended.Store(false)
		m.collect(false)
		m.continueSession()
		m.advance()
	}
	if m.fault != nil {
		m.endSession(m.fault)
	}
	if op := m.deferred; op != nil && (op.over || op.allPosted) {
		m.deferred = nil
		if !op.over {
			return transport.Completion{Slot: op.slot, Started: true}, true
		}
	}
	if len(m.ended) == 0 {
		return transport.Completion{}, false
	}
	op := m.ended[0]
	m.ended = slices.Delete(m.ended, 0, 1)
	sys.RaceSync()
	result := transport.Completion{Slot: op.slot, Err: op.err}
	if op.err == nil {
		result.Err = op.registrations.Settle()
	}
	*op = operation{slot: op.slot, over: true}
	m.freeSlots = append(m.freeSlots, op.slot)
	return result, true
}

func (m *mover) Sweep(now time.Duration) (again bool) {
	m.watchForStall(now)
	again = m.sweepSession(now)
	for _, d := range m.devices {
		again = d.domain.cache.Sweep(now) || again
	}
	return m.closeUnused(now-idleTime) || again
}

// closeUnused closes the endpoints that no link has used since that time, and reports whether others are unused.
func (m *mover) closeUnused(since time.Duration) (left bool) {
	for _, d := range m.devices {
		e := d.domain.current()
		if e == nil {
			continue
		}
		retired, unused := e.retireIfUnused(since)
		if retired {
			m.registrar.Offload(func() { e.close(nil) })
		}
		left = left || unused && !retired
	}
	return left
}

// The keys of a transport.RemoteAccess are a byte of flags, and for each rail a base address and a key.
const (
	onGPU   = 1
	keySize = 16
)

var (
	errNoAtomics = errors.New("atomic operations over libfabric are served")
	errBinds     = errors.New("the libfabric provider ties a registration to one endpoint")
	errRights    = errors.New("before libfabric 2.5, EFA's provider lets peers both read and write any registration")
)

func (m *mover) Expose(e *mrcache.Extent, rights wire.Rights) transport.Registration {
	if why := m.refusal; why != nil {
		return func() (transport.RemoteAccess, error) { return transport.RemoteAccess{}, why }
	}
	var domains []*bulkDomain
	for _, d := range m.devices {
		d.domain.Retain()
		domains = append(domains, d.domain)
	}
	return func() (transport.RemoteAccess, error) {
		for _, d := range domains {
			defer d.Release()
		}
		return expose(domains, e, rights)
	}
}

func expose(domains []*bulkDomain, e *mrcache.Extent, rights wire.Rights) (transport.RemoteAccess, error) {
	keys, why := make([]byte, 1+keySize*len(domains)), errNoAtomics
	rights &^= wire.CanAtomic
	if rights != 0 && rights != wire.CanRead|wire.CanWrite && domains[0].offer.IgnoresRights() {
		return transport.RemoteAccess{}, errRights
	}
	if e.GPU != nil {
		// Only a read shows that a write has arrived in a GPU's memory, so the peer needs CanRead. And if the GPU
		// does not order such writes, nothing on this side would know when to flush them.
		keys[0] = onGPU
		if rights&wire.CanRead == 0 || !e.GPU.Ordered() {
			rights, why = rights&^wire.CanWrite, transport.ErrNoDeviceWrite
		}
	}
	if domains[0].offer.BindsRegions() {
		rights, why = 0, errBinds
	}
	for i := 0; i < len(domains) && rights != 0; i++ {
		if safe, err := domains[i].deviceRights(); rights&^safe != 0 {
			rights, why = rights&safe, err
		}
	}
	if rights == 0 {
		return transport.RemoteAccess{}, why
	}
	var made []func()
	for i, d := range domains {
		mr, undo, err := d.cache.Expose(e, mrcache.Access{Write: rights != wire.CanRead, Remote: rights})
		if err != nil {
			for _, undo := range made {
				undo()
			}
			return transport.RemoteAccess{}, err
		}
		made = append(made, undo)
		binary.LittleEndian.PutUint64(keys[1+keySize*i:], mr.Base)
		binary.LittleEndian.PutUint64(keys[1+keySize*i+8:], mr.Key)
	}
	return transport.RemoteAccess{Rights: rights, Keys: keys}, nil
}

// keyAt returns a rail's base address and key from the keys of a transport.RemoteAccess. If those are too short it
// returns zeros, which the peer's provider will refuse.
func keyAt(keys []byte, index int) (base, key uint64) {
	if at := 1 + keySize*index; len(keys) >= at+keySize {
		return binary.LittleEndian.Uint64(keys[at:]), binary.LittleEndian.Uint64(keys[at+8:])
	}
	return 0, 0
}
