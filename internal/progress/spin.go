package progress

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

const (
	// A spin that finds nothing lasts between these. The upper end is a few
	// times the cost of a sleep and a wake-up.
	minSpin = 2 * time.Microsecond
	maxSpin = 200 * time.Microsecond

	// However short the budget, one spin in retryEvery is long. Otherwise two
	// peers that both sleep would each find that spinning never pays.
	retryEvery = 16

	// The clock is read after this much polling, in Caps.PollCost units.
	clockEffort = 128

	// A spinner offers its processor this often, in case the peer needs it.
	yieldPeriod = 3 * time.Microsecond

	// A yield that takes longYield went to some other busy program, which will
	// keep the processor for a whole time slice each time. After two such, the
	// node parks at once for yieldRest, since a woken thread gets priority.
	longYield = 700 * time.Microsecond
	yieldRest = 50 * time.Millisecond

	// A wait for a GPU is a spin for this long.
	napAfter = 2 * time.Millisecond
)

// longSpinners counts the goroutines of all nodes that have spun for longer than yieldPeriod.
// With one on every P, the rest of the program would wait for preemption.
var longSpinners atomic.Int32

// spinBudget is how long a node's goroutines spin. It may lose an update to a concurrent one, which does no harm.
type spinBudget struct {
	limit    atomic.Int64  // A spin that finds nothing ends after this long.
	misses   atomic.Uint32 // This many spins have ended in sleep.
	spins    atomic.Uint32 // This counts the spins of the program's goroutines.
	lastLong atomic.Int64  // A yield last took longYield at this time.
	noYield  atomic.Int64  // A spinner parks, and does not yield, until this time.
}

// spent reports whether a spin that has found nothing since then is to end.
func (b *spinBudget) spent(since, now time.Duration) bool {
	limit := time.Duration(b.limit.Load())
	if b.misses.Load()%retryEvery == 0 {
		limit = maxSpin
	}
	return now-since >= limit
}

// paid notes a long spin that found something.
func (b *spinBudget) paid() {
	if b.limit.Load() != int64(maxSpin) {
		b.limit.Store(int64(maxSpin))
	}
}

// missed notes a spin that found nothing.
func (b *spinBudget) missed() {
	b.misses.Add(1)
	b.limit.Store(max(b.limit.Load()/2, int64(minSpin)))
}

// yield offers the processor to other threads, and returns the time after that.
func (b *spinBudget) yield(before time.Duration) time.Duration {
	sys.Yield()
	after := sys.Now()
	if after-before >= longYield {
		if before-time.Duration(b.lastLong.Load()) < 10*longYield {
			b.noYield.Store(int64(after + yieldRest))
		}
		b.lastLong.Store(int64(after))
	}
	return after
}

// idlePeriod is one stretch in which polling found nothing.
type idlePeriod struct {
	since, yielded time.Duration
	counted        bool // The spinner is counted in longSpinners.
	clockRead      bool // The last pass was followed by a reading of the clock.
	giveWay        bool // Other goroutines are due a turn on this P.
}

func (idle *idlePeriod) uncount() {
	if idle.counted {
		longSpinners.Add(-1)
	}
}

// maySpin reports whether a goroutine of the program that must wait is to poll meanwhile.
func (d *Driver) maySpin() bool { return !d.Crowded() && d.spinners.Load() < d.procs.Load() }

// spin polls until done reports true, the context ends, the node becomes crowded, or nothing has moved for the
// budget. In that last case it leaves the links armed. With contended set, the goroutine is known to have
// readied others, which need its P.
func (w *Waiter) spin(ctx context.Context, done func() bool, passDue, contended bool) {
	d := w.driver
	idle := idlePeriod{giveWay: contended}
	w.beginPolling()
	defer w.endPolling()
	defer idle.uncount()
	if passDue {
		w.effort = clockEffort
	}
	for {
		moved := w.home != nil && w.pollHome()
		if !passDue && done() {
			w.noteMovement(&idle)
			return
		}
		moved = w.pass() || moved
		if !w.goOn(&idle, moved, contended) {
			return
		}
		if idle.clockRead && (ctx.Err() != nil || d.Crowded()) {
			return
		}
		passDue = false
		if d.runnable.Load() > 0 && !done() {
			idle.giveWay = true
		}
		if idle.giveWay {
			idle.giveWay = false
			runtime.Gosched()
		}
		if done() {
			return
		}
	}
}

// passOnce makes one pass for a goroutine of the program.
func (w *Waiter) passOnce() {
	w.beginPolling()
	defer w.endPolling()
	w.steals = true
	w.pass()
	w.effort += clockEffort / 16
	if w.effort >= clockEffort {
		w.effort = 0
		w.keepSchedule(sys.Now())
	}
}

func (w *Waiter) beginPolling() {
	w.driver.spinners.Add(1)
	w.driver.budget.spins.Add(1)
	w.spinning.Store(true)
}

// endPolling is deferred after beginPolling. It hands over what is left, also after a panic.
func (w *Waiter) endPolling() {
	panicked := recover()
	if panicked != nil {
		w.repair(panicked)
	}
	w.finish()
	w.spinning.Store(false)
	w.driver.spinners.Add(-1)
	w.driver.handOver()
	if panicked != nil {
		panic(panicked)
	}
}

// pollHome polls the link on which the goroutine waits.
func (w *Waiter) pollHome() (moved bool) {
	m := w.home
	w.effort += int(m.cost)
	if !w.lock(m) {
		return false
	}
	if !m.retired {
		m.heat()
		m.attend(w)
		moved = m.progress(w.want)
		m.moved, w.homeMayHold = true, false
	}
	w.unlock(m)
	return moved
}

// goOn follows each pass. It does what depends on the time, and reports false once it has armed the links
// for a sleep.
func (p *poller) goOn(idle *idlePeriod, moved, contended bool) bool {
	p.effort += lockCost
	if moved {
		p.noteMovement(idle)
		p.effort += clockEffort / 8
	}
	idle.clockRead = p.effort >= clockEffort
	if !idle.clockRead {
		return true
	}
	p.effort = 0
	now := sys.Now()
	if p.keepSchedule(now) {
		idle.giveWay = true // A busy spinner must not shut the program out.
	}
	if moved || !p.idleTooLong(idle, now, contended) {
		return true
	}
	if p.armAll() {
		if !p.spinsForPatient() { // Such a spin is cut short, and says nothing of what others would gain.
			p.driver.budget.missed()
		}
		return false
	}
	p.awaitGPU(idle)
	return true
}

func (p *poller) noteMovement(idle *idlePeriod) {
	if idle.yielded != idle.since {
		p.driver.budget.paid()
	}
	idle.since, idle.yielded = 0, 0
	p.steals, p.waitingSince = p.self == nil, 0
}

// idleTooLong reports whether to sleep. If not, it yields as often as that is due.
func (p *poller) idleTooLong(idle *idlePeriod, now time.Duration, contended bool) bool {
	d := p.driver
	if idle.since == 0 {
		idle.since, idle.yielded = now, now
		return false
	}
	p.steals = true
	if now-idle.since >= patientSpin && p.spinsForPatient() {
		return true
	}
	if now-idle.yielded < yieldPeriod {
		return false
	}
	procs := d.procs.Load()
	if !idle.counted {
		idle.counted = true
		if longSpinners.Add(1) >= procs && procs > 1 {
			return true
		}
	}
	if busy := workers.at(now); busy > 0 && busy+longSpinners.Load() > procs {
		return true
	}
	if int64(now) < d.budget.noYield.Load() || !d.Crowded() && d.budget.spent(idle.since, now) {
		return true
	}
	idle.yielded = d.budget.yield(now)
	// With one P, what this goroutine waits for may be another that is ready to run. With more, Gosched
	// would wake an idle thread for nothing, unless the goroutine is known to have readied others.
	idle.giveWay = idle.giveWay || procs == 1 || contended || p.blocked
	return false
}

// awaitGPU is called when some link could not be armed. A GPU cannot wake a sleeper, so if a copy is the
// reason, and is long in coming, the spinner naps between its polls.
func (p *poller) awaitGPU(idle *idlePeriod) {
	if !p.waitsForGPU() {
		return
	}
	waited := sys.Now() - idle.since
	if waited < napAfter {
		sys.Yield()
		return
	}
	runtime.Gosched()
	sys.Nap(min(waited/32, tick))
	p.effort = clockEffort
}
