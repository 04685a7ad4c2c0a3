// Package progress decides who polls a node's links, for how long, and how to
// sleep.
//
// A link is hot or cold. Hot links are polled directly. Cold ones are armed,
// and their descriptors are watched. A goroutine that waits polls the hot
// links itself, then cools them and parks. Two background goroutines cover
// the rest: the watcher serves cold links that wake, and the keeper serves
// hot links that nobody polls.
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

// Driver runs one Engine. Between Enter and Leave the caller may use the
// Engine, its connections, and every other method but Stop.
type Driver struct {
	lock
	wanted int32 // atomic: goroutines that wait for the lock. Inside it, Leave would be too large to inline.
	proto.Engine

	watcher *sys.Poller
	members []*member // by slot; nil where free
	vacant  []int
	hot     []*member

	// calls counts the Leaves that found Attention set. Whoever wants to know
	// whether a user's goroutine calls in sets it.
	calls    uint64
	parked   int  // goroutines asleep in Wait
	woke     bool // one of them has been woken since the last look
	sleepers []*sleeper
	stopped  bool

	abandoned []*proto.Op // see Abandon

	spinner
	keeper
}

// member is a connection and what the Driver knows of it.
type member struct {
	conn     *proto.Conn
	hot      bool
	moved    bool               // since the last cooling
	watching transport.Interest // 0 once the watch has fired
	ticks    int                // coolings that it has stayed hot for, up to unlistAfter
}

// unlistAfter is how many ticks a link stays hot before the watcher forgets it.
// Even a watch that has fired adds to each packet's way through the kernel.
const unlistAfter = 4

func (m *member) listed() bool { return m.ticks < unlistAfter }

// Start readies a zero Driver, on which each peer may leave limit unmatched.
func (d *Driver) Start(limit wire.Credits) (err error) {
	d.watcher, err = sys.NewPoller()
	if err != nil {
		return err
	}
	d.Limit, d.Reserve, d.budget = limit, proto.MaxReserved, maxSpin
	d.openLock()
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
	if err := d.watcher.Add(c.Link.Fd(), c.Slot); err != nil {
		d.vacant = append(d.vacant, c.Slot)
		c.Link.Close()
		return err
	}
	m := &member{conn: c}
	d.members[c.Slot] = m
	d.heat(m)
	if d.cool(m) {
		d.hot = d.hot[:len(d.hot)-1]
	}
	return nil
}

// Stop ends the background goroutines. Every connection has ended.
func (d *Driver) Stop() {
	d.Lock()
	d.stopped = true
	d.absorb()
	d.unlock()
	d.stopBackground()
}

// absorb heats the connections that have output, and frees those that ended.
func (d *Driver) absorb() {
	for len(d.Changed) > 0 {
		c := d.TakeChanged()
		m := d.members[c.Slot]
		if !c.Ended() {
			d.heat(m)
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
	if m.listed() {
		d.watcher.Remove(c.Link.Fd())
	}
	c.Link.Close()
	d.members[c.Slot] = nil
	d.vacant = append(d.vacant, c.Slot)
}

func (d *Driver) heat(m *member) {
	if !m.hot {
		m.hot, m.moved = true, true
		d.hot = append(d.hot, m)
		d.setAlarm(tick)
	}
}

// heatReady heats the links whose watches have fired. A report may be late,
// and name a slot that is free or has a new link; that does no harm.
func (d *Driver) heatReady(slots []int) {
	for _, slot := range slots {
		if m := d.members[slot]; m != nil {
			m.watching = 0
			d.heat(m)
		}
	}
}

// cool arms a hot link, unless it has work. The caller updates d.hot.
func (d *Driver) cool(m *member) bool {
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
	if !m.listed() {
		if err := d.watcher.Add(fd, slot); err != nil {
			return err
		}
	}
	m.ticks = 0
	if want != m.watching {
		if err := d.watcher.Watch(fd, slot, want&transport.Writable != 0); err != nil {
			return err
		}
		m.watching = want
	}
	return nil
}

// age cools a hot link that has been quiet for a tick, and reports whether it did.
func (d *Driver) age(m *member) bool {
	quiet := !m.moved && m.conn != d.awaited
	m.moved = false
	if quiet && d.cool(m) {
		return true
	}
	if m.listed() {
		m.ticks++
		if !m.listed() {
			d.watcher.Remove(m.conn.Link.Fd())
			m.watching = 0
		}
	}
	return false
}

// rest cools every link, and reports whether the node may now sleep.
func (d *Driver) rest() bool {
	d.hot = slices.DeleteFunc(d.hot, d.cool)
	d.absorb()
	return len(d.hot) == 0
}

// pass gives each hot link one turn, and reports whether anything moved.
func (d *Driver) pass() (moved bool) {
	for _, m := range d.hot {
		d.effort += m.conn.Caps.PollCost
		d.Serving = m.conn
		if m.conn.Progress() {
			m.moved, moved = true, true
		}
	}
	d.Serving = nil
	if len(d.Changed) > 0 {
		d.absorb()
	}
	return moved
}

// Expect says that a wait on c is about to begin. c may be nil.
func (d *Driver) Expect(c *proto.Conn) {
	if c != nil && !c.Ended() {
		d.heat(d.members[c.Slot])
	}
}

// Poll looks once for anything that has arrived, on c or if that is nil anywhere.
func (d *Driver) Poll(c *proto.Conn) {
	d.Expect(c)
	if c == nil && !d.stopped {
		d.heatReady(d.watcher.Check())
	}
	d.polls++
	d.pass()
}

// chores does what is due by now, whoever calls it.
func (d *Driver) chores(now time.Duration) {
	d.SetClock(now)
	if now >= d.nextCooling {
		d.nextCooling = now + tick
		d.hot = slices.DeleteFunc(d.hot, d.age)
	}
	if now >= d.nextSweep {
		d.nextSweep = now + sweepPeriod
		d.sweptCalls, d.sweepAgain, d.Attention = d.calls, d.Sweep() || len(d.hot) > 0, true
		// Some links learn of a dead peer only as they arm, and a link that is
		// waited on need never cool. Its next poll disarms it.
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
	d.absorb()
}

func (d *Driver) countProcs() {
	d.procs = runtime.GOMAXPROCS(0)
	d.manyProcs.Store(d.procs > 1)
}
