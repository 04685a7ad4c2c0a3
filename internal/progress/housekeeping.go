package progress

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

const (
	// A spinner looks this often for descriptors that are ready, and for links that are neglected.
	checkPeriod = 25 * time.Microsecond

	// tick is how often quiet links are armed, while any link or port is not. The timer steps in after
	// two ticks without any, so that bounds how long a frame waits if the program's goroutines have all left.
	tick = time.Millisecond

	// sweepPeriod is how often links are swept while the node is in use.
	sweepPeriod = 250 * time.Millisecond
)

// schedule says when each kind of housekeeping is due. Whoever polls does it, or else the timer.
type schedule struct {
	nextCheck, nextTick, nextSweep deadline

	timer       *time.Timer
	period      atomic.Int64 // The timer was set to this, or is off if it is 0. It changes under the Driver's lock.
	sweepAgain  atomic.Bool  // The node has been used since the last sweep, or that asked for another.
	spinsAtTick atomic.Uint32
}

type deadline struct{ at atomic.Int64 }

// claim reports whether the deadline has passed, to one caller only, and moves it on.
func (t *deadline) claim(now, period time.Duration) bool {
	at := t.at.Load()
	return int64(now) >= at && t.at.CompareAndSwap(at, int64(now+period))
}

func (d *Driver) startTimer() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.schedule.timer = time.AfterFunc(sweepPeriod, d.onTimer)
	d.schedule.period.Store(int64(sweepPeriod))
	d.engine.SetClock(sys.Now())
}

// setTimer makes the timer fire within period. The caller holds the Driver's lock.
func (d *Driver) setTimer(period time.Duration) {
	s := &d.schedule
	if current := time.Duration(s.period.Load()); !d.stopped && (current == 0 || period < current) {
		s.period.Store(int64(period))
		s.timer.Reset(period)
	}
}

// needTicks follows a change that has left a port unarmed.
func (d *Driver) needTicks() {
	if d.schedule.period.Load() != int64(tick) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.setTimer(tick)
	}
}

// idle reports whether the sweeps are to stop, unless the node is used again.
func (d *Driver) idle() bool { return !d.schedule.sweepAgain.Load() }

// noteUse sees that there is another sweep.
func (d *Driver) noteUse() {
	if d.idle() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.schedule.sweepAgain.Store(true)
		d.setTimer(sweepPeriod)
	}
}

// SetClock sets the engine's clock to now, which it returns. The timer then keeps it going.
func (d *Driver) SetClock() time.Duration {
	if d.inMemory() {
		return time.Since(d.opened) + 1 // The engine's clock stays stopped, so that each operation asks here.
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	now := sys.Now()
	d.engine.SetClock(now)
	d.setTimer(sweepPeriod)
	return now
}

// keepSchedule does the housekeeping that is due, for a goroutine that polls. It reports whether that was a tick's.
func (p *poller) keepSchedule(now time.Duration) (ticked bool) {
	s := &p.driver.schedule
	if !s.nextCheck.claim(now, checkPeriod) {
		return false
	}
	p.checkDue = true
	p.releaseNeglected()
	if !s.nextTick.claim(now, tick) {
		return false
	}
	p.driver.postponeTimer()
	p.tick(now)
	return true
}

// releaseNeglected opens the hot links to all pollers whose attendants have done nothing since the last check.
func (p *poller) releaseNeglected() {
	for _, m := range p.hotLinks() {
		w := m.attendant.Load()
		if w == nil || w == p.self || !m.tryLock() {
			continue
		}
		if m.use == m.atCheck && !m.polled {
			m.attendant.Store(nil)
		}
		m.atCheck, m.polled = m.use, false
		m.mu.Unlock()
	}
}

// postponeTimer is called each tick by a goroutine that polls. While it does, the timer is not
// needed, and its wake-ups would cost the goroutine a tenth of its time.
func (d *Driver) postponeTimer() {
	spins := d.budget.spins.Load()
	if spins-d.schedule.spinsAtTick.Swap(spins) < busySpins {
		d.sleeper.needlessKicks.Store(0)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.stopped {
		d.schedule.period.Store(int64(tick))
		d.schedule.timer.Reset(2 * tick)
	}
}

// tick sets the engine's clock, arms what has been quiet since the last tick, and sweeps if that is due.
func (p *poller) tick(now time.Duration) {
	d := p.driver
	d.engine.SetClock(now)
	d.crowd.change(-1)
	for _, m := range p.hotLinks() {
		if !p.lock(m) {
			continue
		}
		quiet := !m.moved && m.use.polls == m.atTick.polls
		m.moved, m.atTick = false, m.use
		if m.hot.Load() && (!quiet || !m.cool()) && m.ported == nil {
			d.unwatchHot(m)
		}
		p.unlock(m)
	}
	for _, port := range *d.ports.Load() {
		port.ArmQuiet()
	}
	if d.schedule.nextSweep.claim(now, sweepPeriod) {
		p.sweep(now)
	}
}

func (p *poller) sweep(now time.Duration) {
	d := p.driver
	d.procs.Store(int32(runtime.GOMAXPROCS(0)))
	d.mu.Lock()
	d.schedule.sweepAgain.Store(false)
	members := slices.Clone(d.links.members)
	d.mu.Unlock()
	if d.engine.Sweep() {
		d.noteUse()
	}
	for _, m := range members {
		switch {
		case m == nil:
		case p.lock(m):
			m.sweep(now)
			p.unlock(m)
		default:
			m.sweepDue.Store(true)
			m.signal()
			d.noteUse()
		}
	}
}

// sweep does the connection's housekeeping.
func (m *Member) sweep(now time.Duration) {
	c := m.conn
	m.sweepDue.Store(false)
	hot := m.hot.Load()
	if hot {
		// Some links learn of a dead peer only as they are armed, and a link that is waited on may never
		// go cold. So it is armed here, and its next poll disarms it.
		c.Arm()
	}
	if c.Sweep(now) || hot {
		m.driver.noteUse()
	}
	c.Attention = true // The next call then notes that the node is in use.
}

// onTimer makes a pass and does the housekeeping, since nobody else has.
func (d *Driver) onTimer() {
	if !d.beginTimerTask() {
		return
	}
	defer d.tasks.Done()
	d.sleeper.needlessKicks.Store(0)
	w := d.NewWaiter()
	defer w.Free()
	w.self, w.checkDue, w.steals = nil, true, true
	now := sys.Now()
	w.releaseNeglected()
	d.schedule.nextTick.at.Store(int64(now + tick))
	w.tick(now)
	if w.pass() || d.hasWork() {
		d.handOverToSleep()
	}
	w.finish()
	w.self = w
	d.stopClockUnlessTicking()
}

// stopClockUnlessTicking has the next operation set the clock, if no tick is to come.
func (d *Driver) stopClockUnlessTicking() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.schedule.period.Load() != int64(tick) {
		d.engine.StopClock()
	}
}

// beginTimerTask sets the timer again if there is a reason to, before any poll can hold this goroutine up.
// It reports false once the Driver has stopped.
func (d *Driver) beginTimerTask() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopped {
		return false
	}
	d.schedule.period.Store(0)
	switch {
	case d.awake():
		d.setTimer(tick)
	case !d.idle():
		d.setTimer(sweepPeriod)
	}
	d.tasks.Add(1)
	return true
}
