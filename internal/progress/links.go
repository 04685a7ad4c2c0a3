package progress

import (
	"slices"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/transport"
)

// maxHotCost bounds the time that a pass spends on hot links that have nothing, in Caps.PollCost units. It
// allows 25 links of shared memory, or 3 of TCP. Past it, a link is armed as soon as it has no work.
const maxHotCost = 100

// links is a Driver's members. It changes under the Driver's lock.
type links struct {
	members []*Member // These are indexed by slot, and nil where a slot is vacant.
	vacant  []int
	hot     []*Member

	hotVersion atomic.Uint64 // This counts the changes to hot.
	hotCost    atomic.Int32  // This is the sum of the hot links' costs.
	unported   atomic.Int32  // This many cold links have no port, so that only the poller can report them.
}

// Init makes m the lock of a connection of d's. Add is next.
func (m *Member) Init(d *Driver, c *proto.Conn) {
	m.driver, m.conn = d, c
	m.fd, m.cost = c.Link.Fd(), int32(c.Caps.PollCost)+lockCost
	m.ported, _ = c.Link.(transport.PortLink)
	m.slot = -1
}

// Add starts to serve m, whose lock the caller holds.
func (d *Driver) Add(m *Member) error {
	if err := d.add(m); err != nil {
		return err
	}
	if m.ported != nil {
		port := m.ported.Join(m.slot, d.portWoke)
		if _, ok := port.(transport.WakingPort); ok {
			m.wakingPort.Store(&port)
		}
		if err := d.addPort(port); err != nil {
			return err
		}
		if port.Awake() { // It may have woken before any of its links had joined.
			d.portWoke()
		}
	}
	if link, ok := m.conn.Link.(transport.Notifier); ok {
		link.Notify(m.signal)
	}
	m.conn.Attention = true
	m.coolOrLeaveWork()
	return nil
}

func (d *Driver) add(m *Member) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := &d.links
	slot := len(l.members)
	if len(l.vacant) > 0 {
		slot = l.vacant[len(l.vacant)-1]
	}
	if err := d.poller.Add(m.fd, slot, false); err != nil {
		return err
	}
	if slot == len(l.members) {
		l.members = append(l.members, m)
	} else {
		l.members[slot], l.vacant = m, l.vacant[:len(l.vacant)-1]
	}
	m.slot = slot
	m.watching.Store(uint32(transport.Readable))
	l.countCold(m, 1)
	return nil
}

// addPort adds a port unless it is there. The poller reports its descriptor by the complement of its index.
func (d *Driver) addPort(port transport.Port) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	ports := *d.ports.Load()
	if slices.Contains(ports, port) {
		return nil
	}
	d.ports.Store(new(append(slices.Clone(ports), port)))
	if waking, ok := port.(transport.WakingPort); ok && waking.Fd() >= 0 {
		if err := d.poller.Add(waking.Fd(), ^len(ports), false); err != nil {
			d.ports.Store(&ports)
			return err
		}
	}
	return nil
}

// drainPorts drains the ports among ids, which the poller has reported, and returns the slots of the links.
func (d *Driver) drainPorts(ids []int) []int {
	return slices.DeleteFunc(ids, func(id int) bool {
		if id < 0 {
			(*d.ports.Load())[^id].(transport.WakingPort).Drain()
		}
		return id < 0
	})
}

// portWoke is called when a port stops being armed.
func (d *Driver) portWoke() {
	d.needTicks()
	d.backlog.add(heldFrames)
	d.handOver()
}

// remove forgets m, and has another goroutine close its link.
func (d *Driver) remove(m *Member) {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := &d.links
	if !l.has(m) {
		return
	}
	if m.hot.Load() {
		l.dropHot(m)
	}
	l.countCold(m, -1)
	d.unwatch(m)
	l.members[m.slot], l.vacant = nil, append(l.vacant, m.slot)
	d.tasks.Go(m.lockAndFreeLink)
}

func (l *links) has(m *Member) bool { return m.slot >= 0 && l.members[m.slot] == m }

func (l *links) countCold(m *Member, change int32) {
	if m.ported == nil {
		l.unported.Add(change)
	}
}

func (d *Driver) makeHot(m *Member) {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := &d.links
	if m.hot.Load() || !l.has(m) {
		return
	}
	m.hot.Store(true)
	l.hot = append(l.hot, m)
	l.hotVersion.Add(1)
	l.hotCost.Add(m.cost)
	l.countCold(m, -1)
	if d.inMemory() {
		d.kick()
	} else {
		d.setTimer(tick)
	}
}

func (l *links) dropHot(m *Member) {
	i := slices.Index(l.hot, m)
	l.hot = slices.Delete(l.hot, i, i+1)
	l.hotVersion.Add(1)
	l.hotCost.Add(-m.cost)
	l.countCold(m, 1)
	m.hot.Store(false)
}

// makeCold has the poller wait for a link that has just been armed, unless it has been signalled since.
func (d *Driver) makeCold(m *Member, want transport.Interest) (cold bool, err error) {
	if !m.hot.Load() && m.watching.Load() == uint32(want) {
		return true, nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if m.signalled.Load() {
		return false, nil
	}
	switch watching, writable := m.watching.Load(), want&transport.Writable != 0; watching {
	case uint32(want):
	case 0:
		err = d.poller.Add(m.fd, m.slot, writable)
	default:
		err = d.poller.Change(m.fd, m.slot, writable)
	}
	if err != nil {
		return false, err
	}
	m.watching.Store(uint32(want))
	if m.hot.Load() {
		d.links.dropHot(m)
	}
	m.attendant.Store(nil)
	return true, nil
}

// unwatchHot takes the descriptor of a link that is still hot out of the poller. Left there, it would wake the
// background poller for each packet, and slow the packet's way through the kernel.
func (d *Driver) unwatchHot(m *Member) {
	if m.watching.Load() == 0 {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if m.hot.Load() {
		d.unwatch(m)
	}
}

func (d *Driver) unwatch(m *Member) {
	if m.watching.Swap(0) != 0 {
		d.poller.Remove(m.fd)
	}
}

// lookUp appends the members in those slots to list. A report may be late, and name a slot that is vacant or
// has a new link; that does no harm.
func (d *Driver) lookUp(list []*Member, slots []int) []*Member {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, slot := range slots {
		if m := d.links.members[slot]; m != nil {
			list = append(list, m)
		}
	}
	return list
}
