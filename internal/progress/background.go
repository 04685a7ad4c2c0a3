package progress

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// A goroutine that leaves work behind kicks the background poller, which costs a thread's wake-up. A
// kick is needless if it finds one of the program's goroutines polling again. After maxNeedlessKicks
// in a row, the kicks stop for as long as the program spins busySpins times a tick, and the timer is left to
// catch work that nobody comes back for.
const (
	maxNeedlessKicks = 4
	busySpins        = 8
)

// backlog is the work that has been left since the last pass began.
type backlog struct{ bits atomic.Uint32 }

// The kinds of work.
const (
	output     = 1 << iota // A link has output to push, or a transfer has begun.
	heldFrames             // Frames wait that their senders count as sent, so a kick is never needless.
)

func (b *backlog) add(work uint32) {
	if b.bits.Load()&work != work {
		b.bits.Or(work)
	}
}

func (b *backlog) take() (work uint32) {
	if b.bits.Load() == 0 {
		return 0
	}
	return b.bits.Swap(0)
}

// backgroundSleeper is how the background poller sleeps and is woken.
type backgroundSleeper struct {
	state         atomic.Uint32
	wake          chan struct{}
	needlessKicks atomic.Int32
	savings       savings
	sentOnChannel atomic.Bool // See NoteChannelSend.
}

// The states of the background poller.
const (
	polling       = iota
	kicked        // It is to make another pass before it sleeps.
	inPoller      // It sleeps on the descriptors of the cold links.
	awaitingBatch // It sleeps until the goroutines that have been woken have run.
)

// kick has the background poller make a pass.
func (d *Driver) kick() {
	s := &d.sleeper
	if s.state.Load() == kicked {
		return
	}
	switch s.state.Swap(kicked) {
	case inPoller:
		d.poller.Interrupt()
	case awaitingBatch:
		s.wake <- struct{}{}
	}
}

// covered reports whether no link needs polling, or another goroutine is bound to poll or hand over.
func (d *Driver) covered() bool {
	return d.spinners.Load() > 0 || d.runnable.Load() > 0 || !d.awake()
}

// hasWork reports whether anything is known to wait for polling.
func (d *Driver) hasWork() bool {
	return d.backlog.bits.Load() != 0 || d.parked.Load() > 0 || d.transfers.Load() > 0
}

func (d *Driver) kicksAreNeedless() bool {
	return d.sleeper.needlessKicks.Load() >= maxNeedlessKicks && !d.Crowded()
}

// handOver kicks the background poller if there is work, and nobody to poll for it.
func (d *Driver) handOver() {
	if d.backlog.bits.Load()&heldFrames == 0 && (d.kicksAreNeedless() || !d.hasWork()) {
		return
	}
	if !d.covered() {
		d.kick()
	}
}

// handOverToSleep is handOver for a goroutine that will not be back.
func (d *Driver) handOverToSleep() {
	if !d.covered() {
		d.kick()
	}
}

// endBatch is called when no goroutine that was woken has yet to run.
func (d *Driver) endBatch() {
	if d.sleeper.state.Load() == awaitingBatch {
		d.kick()
	} else {
		d.handOver()
	}
}

// runBackground is the background poller.
func (d *Driver) runBackground() {
	p := &poller{driver: d}
	for next := uint32(inPoller); p.sleep(next); {
		next = p.pollInBackground()
		p.finish()
	}
}

// sleep sleeps in that state, unless there has been a kick. It reports false once the Driver has stopped.
func (p *poller) sleep(state uint32) bool {
	d, s := p.driver, &p.driver.sleeper
	switch {
	case !s.state.CompareAndSwap(polling, state):
	case state == inPoller:
		d.poller.Wait(p.eventSpace())
	case d.runnable.Load() > 0 || !s.state.CompareAndSwap(awaitingBatch, polling):
		<-s.wake
	}
	s.state.Store(polling)
	return !d.poller.Closed()
}

// pollInBackground spins until a goroutine of the program takes over, or nothing has moved for the budget.
// It returns the state in which to sleep.
func (p *poller) pollInBackground() (sleepState uint32) {
	d := p.driver
	var idle idlePeriod
	defer idle.uncount()
	p.steals = true
	d.noteUse()
	var lastEmpty time.Duration
	for first := true; ; first = false {
		p.seen.calls, p.seen.polls = false, false
		moved := p.pass()
		switch crowded := d.Crowded(); {
		case d.runnable.Load() > 0:
			return p.stateAfterWakeUps(crowded)
		case d.spinners.Load() > 0:
			d.noteNeedlessKick()
			return inPoller
		case !first && !crowded && p.programIsBack() && p.armAll():
			return inPoller
		case crowded && !moved && !p.affordsSpin(&lastEmpty) && p.armAll():
			return inPoller
		case moved:
			lastEmpty = 0
		}
		if !p.goOn(&idle, moved, d.Crowded()) {
			d.sleeper.needlessKicks.Store(0)
			return inPoller
		}
		if idle.giveWay || d.takeChannelSend() {
			idle.giveWay = false
			runtime.Gosched()
		}
	}
}

// stateAfterWakeUps returns the state in which to sleep while goroutines that have been woken run.
func (p *poller) stateAfterWakeUps(crowded bool) uint32 {
	switch {
	case p.nominated: // The descriptors of their links stay ready until they have run.
		return awaitingBatch
	case crowded && (p.driver.sleeper.savings.allowSpin(wakeUps.Load(), 0) || !p.armAll()):
		return awaitingBatch
	}
	return inPoller
}

// affordsSpin follows a pass in a crowd that found nothing, and reports whether to make another. It charges
// the time since the last such pass, unless that is 0.
func (p *poller) affordsSpin(lastEmpty *time.Duration) bool {
	now, spun := sys.Now(), time.Duration(0)
	if *lastEmpty != 0 {
		spun = now - *lastEmpty
	}
	*lastEmpty = now
	return p.driver.sleeper.savings.allowSpin(wakeUps.Load(), spun)
}

// programIsBack reports whether the last pass has found that the program is using the hot links, and can
// be left to serve them.
func (p *poller) programIsBack() bool {
	d := p.driver
	if p.seen.polls {
		d.noteNeedlessKick()
	}
	return p.seen.calls && (!d.hasWork() || d.kicksAreNeedless())
}

func (d *Driver) noteNeedlessKick() {
	if count := &d.sleeper.needlessKicks; count.Load() < maxNeedlessKicks {
		count.Add(1)
	}
}
