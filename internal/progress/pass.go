package progress

import (
	"cmp"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
)

// poller is the state with which one goroutine makes passes.
type poller struct {
	driver *Driver
	self   *Waiter   // It is nil for the Driver's own goroutines, which attend no link.
	home   *Member   // The goroutine polls this link by itself, so a pass leaves it out.
	want   *proto.Op // A poll stops when this completes.

	checkDue  bool // The next pass is to ask for descriptors that are ready.
	steals    bool // The goroutine has had nothing to do for a while, so it also polls the links that others attend.
	blocked   bool // A link's lock was taken or wanted.
	patient   bool // The goroutine gains little from a spin.
	nominated bool // The last pass has left a link for another goroutine to poll.
	effort    int  // This much polling has been done since the clock was read, in Caps.PollCost units.

	homeMayHold  bool          // A pass has taken heldFrames from the backlog since home was last polled.
	waitingSince time.Duration // armAll has waited since then for the lock of a link that has work.

	// seen is what the background poller's passes have found that the program has done.
	seen struct{ calls, polls bool }

	serving *Member // The goroutine holds this lock, which it must give back after a panic.

	hot        []*Member // This is a copy of links.hot, which had hotVersion then.
	hotVersion uint64
	events     *sys.Events
	slots      []int
	ready      []*Member
}

// pass serves the cold links that are ready and polls the hot ones. It reports whether anything moved.
func (p *poller) pass() (moved bool) {
	d := p.driver
	work := d.backlog.take()
	p.blocked, p.nominated = false, false
	p.homeMayHold = p.homeMayHold || p.home != nil && work&heldFrames != 0
	if p.checkDue || d.links.unported.Load() > 0 && d.coolsAtOnce() {
		p.checkDue = false
		d.poller.Check(p.eventSpace())
	}
	moved = p.serveDescriptors()
	moved = p.servePorts() || moved
	moved = p.pollHot() || moved
	if p.blocked {
		d.backlog.add(work)
	}
	return moved
}

// coolsAtOnce reports whether links are to be armed as soon as they have no work.
func (d *Driver) coolsAtOnce() bool {
	return d.Crowded() || d.links.hotCost.Load() > maxHotCost
}

func (p *poller) eventSpace() *sys.Events {
	if p.events == nil {
		p.events = new(sys.Events)
	}
	return p.events
}

// serveDescriptors serves the links whose descriptors the poller has reported.
func (p *poller) serveDescriptors() (moved bool) {
	if p.events == nil || len(p.events.IDs) == 0 {
		return false
	}
	p.ready = p.driver.lookUp(p.ready[:0], p.driver.drainPorts(p.events.IDs))
	p.events.IDs = p.events.IDs[:0]
	p.checkDue = true // More may be on their way.
	for _, m := range p.ready {
		switch {
		case m.ported != nil && m.ported.Drain(): // The port says which links have work.
		case m.ported != nil || m.hot.Load():
			m.signal()
			p.driver.unwatchHot(m)
		default:
			moved = p.serve(m) || moved
		}
	}
	clear(p.ready)
	return moved
}

// servePorts serves the links that their ports report.
func (p *poller) servePorts() (moved bool) {
	p.slots = p.slots[:0]
	for _, port := range *p.driver.ports.Load() {
		p.slots = port.Ready(p.slots)
	}
	if len(p.slots) == 0 {
		return false
	}
	p.ready = p.driver.lookUp(p.ready[:0], p.slots)
	for _, m := range p.ready {
		moved = p.serve(m) || moved
	}
	clear(p.ready)
	return moved
}

// servedAlone is the most links that a poller serves by itself in a crowd. That leaves it free to sleep at once.
const servedAlone = 2

// serve follows the report that an armed link has work. If the link is one of a batch in a crowd, it leaves
// the poll to a goroutine that waits on the link, if there is one.
func (p *poller) serve(m *Member) (moved bool) {
	if !p.lock(m) {
		m.signal()
		return false
	}
	switch {
	case m.retired:
	case m.nominee != nil:
		p.nominated = true // That goroutine has yet to poll.
	case !m.sleepers.Empty() && len(p.ready) > servedAlone && p.driver.Crowded():
		m.nominee, p.nominated = m.sleepers.First(), true
		if m.ported != nil {
			m.ported.Prefetch()
		}
		m.nominee.Wake()
		moved = true
	default:
		moved = m.progress(p.want)
		if m != p.home && p.driver.coolsAtOnce() {
			m.cool()
		} else {
			m.heat()
		}
	}
	p.unlock(m)
	return moved
}

// pollHot gives each hot link one turn, unless another goroutine attends to it.
func (p *poller) pollHot() (moved bool) {
	for _, m := range p.hotLinks() {
		if m == p.home || p.leavesAlone(m) || p.leavesToReader(m) {
			continue
		}
		p.effort += int(m.cost)
		if !p.lock(m) {
			p.seen.calls = true
			continue
		}
		if p.self == nil {
			p.noteUsage(m)
		}
		switch {
		case !m.hot.Load(): // The list is out of date, and a poll would undo the arming.
		case m.progress(p.want):
			m.attend(p.self)
			moved = true
		case p.driver.coolsAtOnce():
			m.cool()
		}
		p.unlock(m)
	}
	return moved
}

// leavesAlone reports whether another goroutine attends to m.
func (p *poller) leavesAlone(m *Member) bool {
	w := m.attendant.Load()
	return w != nil && w != p.self && (!p.steals || w.spinning.Load())
}

func (p *poller) noteUsage(m *Member) {
	m.inUse = m.use != m.atPass
	p.seen.calls = p.seen.calls || m.inUse
	p.seen.polls = p.seen.polls || m.use.polls != m.atPass.polls
	m.atPass = m.use
}

// hotLinks returns the links that are hot, or were a moment ago.
func (p *poller) hotLinks() []*Member {
	d := p.driver
	if p.hotVersion != d.links.hotVersion.Load() {
		clear(p.hot)
		d.mu.Lock()
		p.hot, p.hotVersion = append(p.hot[:0], d.links.hot...), d.links.hotVersion.Load()
		d.mu.Unlock()
	}
	return p.hot
}

// armAll arms the ports, and the hot links that no other goroutine is using. It reports whether
// none of them had work, so that the caller may sleep.
func (p *poller) armAll() (armed bool) {
	armed = true
	lockedOut := false
	var inUse *transport.Port
	for _, m := range p.hotLinks() {
		if w := m.attendant.Load(); w != nil && w != p.self && w.spinning.Load() || p.leavesToReader(m) {
			continue
		}
		if !p.lock(m) {
			lockedOut = lockedOut || m.signalled.Load()
			if p.self == nil {
				inUse = cmp.Or(m.wakingPort.Load(), inUse)
			}
			continue
		}
		if m.hot.Load() && (p.self != nil || !m.inUse) {
			armed = m.cool() && armed
		} else if m.hot.Load() && p.seen.polls {
			inUse = cmp.Or(m.wakingPort.Load(), inUse)
		}
		p.unlock(m)
	}
	if !lockedOut {
		p.waitingSince = 0
	} else if p.waitsForLock() {
		armed = false
	}
	for _, port := range *p.driver.ports.Load() {
		// Each message of a link that the program polls would make a WakingPort's descriptor readable. Those polls
		// find the other links' work too, and the timer arms the port when they have ceased.
		if inUse == nil || port != *inUse || p.driver.parked.Load() > 0 {
			armed = port.ArmAll() && armed
		}
	}
	return armed
}

// lockPatience is how long a poller stays awake for a link that has work while its lock is taken. That covers
// a system call. A lock that is held for longer leaves its link to the timer.
const lockPatience = 50 * time.Microsecond

func (p *poller) waitsForLock() bool {
	now := sys.Now()
	if p.waitingSince == 0 {
		p.waitingSince = now
	}
	return now-p.waitingSince < lockPatience
}

// waitsForGPU reports whether a hot link cannot be armed because a GPU is copying for it.
func (p *poller) waitsForGPU() bool {
	return slices.ContainsFunc(p.hotLinks(), func(m *Member) bool {
		if !m.tryLock() {
			return false
		}
		defer m.mu.Unlock()
		return m.conn.Copying()
	})
}

func (p *poller) lock(m *Member) bool {
	if !m.tryLock() {
		p.blocked = true
		return false
	}
	p.serving = m
	return true
}

func (p *poller) unlock(m *Member) {
	p.serving = nil
	m.unlockAfterPoll()
}

// finish ends a series of passes, and drops the pointers to members.
func (p *poller) finish() {
	if p.homeMayHold && p.home.mayHold() {
		p.driver.backlog.add(heldFrames)
	}
	p.homeMayHold, p.waitingSince = false, 0
	clear(p.hot)
	p.hot, p.hotVersion, p.home, p.want, p.steals = p.hot[:0], 0, nil, nil, false
}

// repair follows a panic in a pass, such as a fault in a program's buffer. It ends the connection that was
// being served. The other links that had been reported are made hot, since they will not be reported again.
func (p *poller) repair(panicked any) {
	if m := p.serving; m != nil {
		m.conn.Repair(panicked)
		p.unlock(m)
	}
	for _, m := range p.ready {
		if m != nil {
			m.signal()
		}
	}
	clear(p.ready)
	p.driver.backlog.add(heldFrames)
}
