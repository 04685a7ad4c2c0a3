package progress

import (
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Driver runs one Engine. Between Lock and Unlock the caller may use the Engine, its connections, and
// every other method but Stop.
type Driver struct {
	lock
	// wanted counts the goroutines that wait for the lock, and is used atomically. If it were a field of
	// lock, Unlock would be too large to inline.
	wanted int32
	proto.Engine

	poller  *sys.Poller
	members []*member // These are indexed by Conn.Slot, and nil where a slot is vacant.
	vacant  []int
	hot     []*member

	// calls counts the Unlocks that found Attention set. To learn whether the program makes a call, set
	// Attention and watch this.
	calls    uint64
	parked   int  // This many goroutines are asleep in Wait.
	woke     bool // One of them has been woken since the spinner last gave way.
	sleepers proto.FreeList[sleeper]
	stopped  bool

	abandoned []*proto.Op // See Abandon.

	spinner
	background
}

// member is a connection and what the Driver knows of it.
type member struct {
	conn     *proto.Conn
	hot      bool
	moved    bool               // The link has had traffic since the last tick.
	watching transport.Interest // The poller waits for this. It is 0 once the event has fired.
	ticks    int                // The link has stayed hot for this many ticks, up to deregisterAfter.
}

// deregisterAfter is how many ticks a link stays hot before its descriptor is removed from the poller.
// Even after its event has fired, a registered descriptor slows each packet's way through the kernel.
const deregisterAfter = 4

func (m *member) registered() bool { return m.ticks < deregisterAfter }

// Start readies a zero Driver. limit is how much each peer may send ahead of its receives.
func (d *Driver) Start(limit wire.Credits) (err error) {
	d.poller, err = sys.NewPoller()
	if err != nil {
		return err
	}
	d.Limit, d.Reserve, d.budget = limit, proto.MaxReserved, maxSpin
	d.initLock()
	d.countProcs()
	d.SetClock(sys.Now())
	d.startBackground()
	return nil
}

// Add starts to serve c. If that fails, it closes the link.
func (d *Driver) Add(c *proto.Conn) error {
	if n := len(d.vacant); n > 0 {
		c.Slot, d.vacant = d.vacant[n-1], d.vacant[:n-1]
	} else {
		c.Slot, d.members = len(d.members), append(d.members, nil)
	}
	if err := d.poller.Add(c.Link.Fd(), c.Slot); err != nil {
		d.vacant = append(d.vacant, c.Slot)
		c.Link.Close()
		return err
	}
	m := &member{conn: c}
	d.members[c.Slot] = m
	d.makeHot(m)
	if d.makeCold(m) {
		d.hot = d.hot[:len(d.hot)-1]
	}
	return nil
}

// Stop ends the background goroutines. Every connection has ended.
func (d *Driver) Stop() {
	d.Lock()
	d.stopped = true
	d.applyChanges()
	d.release()
	d.stopBackground()
}

// applyChanges makes the connections that have output hot, and frees those that have ended.
func (d *Driver) applyChanges() {
	for len(d.Changed) > 0 {
		c := d.TakeChanged()
		m := d.members[c.Slot]
		if !c.Ended() {
			d.makeHot(m)
		} else if m != nil && m.conn == c {
			d.remove(m)
		}
	}
}

func (d *Driver) remove(m *member) {
	if m.hot {
		i := slices.Index(d.hot, m)
		d.hot = slices.Delete(d.hot, i, i+1)
	}
	c := m.conn
	if m.registered() {
		d.poller.Remove(c.Link.Fd())
	}
	c.Link.Close()
	d.members[c.Slot] = nil
	d.vacant = append(d.vacant, c.Slot)
}

func (d *Driver) makeHot(m *member) {
	if !m.hot {
		m.hot, m.moved = true, true
		d.hot = append(d.hot, m)
		d.setTimer(tick)
	}
}

// makeReadyHot makes the links whose descriptors are ready hot. An event may be late, and name a slot that
// is vacant or has a new link; that does no harm.
func (d *Driver) makeReadyHot(slots []int) {
	for _, slot := range slots {
		if m := d.members[slot]; m != nil {
			m.watching = 0
			d.makeHot(m)
		}
	}
}

// makeCold arms a hot link unless it has work, and reports whether it did. The caller updates d.hot.
func (d *Driver) makeCold(m *member) bool {
	want := d.arm(m)
	if want == 0 {
		return false
	}
	if err := d.watchFor(m, want); err != nil {
		m.conn.Fail(fmt.Errorf("this side cannot wait for it: %w", err))
		return false
	}
	m.hot = false
	return true
}

func (d *Driver) arm(m *member) transport.Interest {
	d.Serving = m.conn
	want := m.conn.Arm()
	d.Serving = nil
	return want
}

func (d *Driver) watchFor(m *member, want transport.Interest) error {
	fd, slot := m.conn.Link.Fd(), m.conn.Slot
	if !m.registered() {
		if err := d.poller.Add(fd, slot); err != nil {
			return err
		}
	}
	m.ticks = 0
	if want != m.watching {
		if err := d.poller.Watch(fd, slot, want&transport.Writable != 0); err != nil {
			return err
		}
		m.watching = want
	}
	return nil
}

// makeColdIfQuiet arms a hot link that has been quiet for a tick, and reports whether it did.
func (d *Driver) makeColdIfQuiet(m *member) bool {
	quiet := !m.moved && m.conn != d.awaited
	m.moved = false
	if quiet && d.makeCold(m) {
		return true
	}
	if m.registered() {
		m.ticks++
		if !m.registered() {
			d.poller.Remove(m.conn.Link.Fd())
			m.watching = 0
		}
	}
	return false
}

// makeAllCold arms every link that it can, and reports whether the node may now sleep.
func (d *Driver) makeAllCold() bool {
	d.hot = slices.DeleteFunc(d.hot, d.makeCold)
	d.applyChanges()
	return len(d.hot) == 0
}

// pollHot gives each hot link one turn, and reports whether anything moved.
func (d *Driver) pollHot() (moved bool) {
	for _, m := range d.hot {
		d.effort += m.conn.Caps.PollCost
		d.Serving = m.conn
		if m.conn.Progress() {
			m.moved, moved = true, true
		}
	}
	d.Serving = nil
	if len(d.Changed) > 0 {
		d.applyChanges()
	}
	return moved
}

// PrepareWait makes c hot, since a wait on it is about to begin. c may be nil.
func (d *Driver) PrepareWait(c *proto.Conn) {
	if c != nil && !c.Ended() {
		d.makeHot(d.members[c.Slot])
	}
}

// Poll looks once for anything that has arrived, on c or if that is nil anywhere.
func (d *Driver) Poll(c *proto.Conn) {
	d.PrepareWait(c)
	if c == nil && !d.stopped {
		d.makeReadyHot(d.poller.Check())
	}
	d.polls++
	d.pollHot()
}

// housekeep sets the engine's clock, arms quiet links and sweeps, as each falls due.
func (d *Driver) housekeep(now time.Duration) {
	d.SetClock(now)
	if now >= d.nextTick {
		d.nextTick = now + tick
		d.hot = slices.DeleteFunc(d.hot, d.makeColdIfQuiet)
	}
	if now >= d.nextSweep {
		d.nextSweep = now + sweepPeriod
		d.sweptCalls, d.sweepAgain, d.Attention = d.calls, d.Sweep() || len(d.hot) > 0, true
		// Some links learn of a dead peer only as they are armed, and a link that is waited on may never
		// go cold. So each hot link is armed here, and its next poll disarms it.
		for _, m := range d.hot {
			d.arm(m)
		}
		for _, m := range d.members {
			if m != nil && m.conn.Sweep(now) {
				d.sweepAgain = true
			}
		}
		d.countProcs()
	}
	d.applyChanges()
}

func (d *Driver) countProcs() {
	d.procs = runtime.GOMAXPROCS(0)
	d.manyProcs.Store(d.procs > 1)
}
