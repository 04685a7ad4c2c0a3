package progress

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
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
	clockEffort = 96

	// A spinner offers its processor this often, in case the peer needs it.
	yieldPeriod = 3 * time.Microsecond

	// A yield that takes longYield went to some other busy program, which will
	// keep the processor for a whole time slice each time. After two such, the
	// node parks at once for yieldRest, since a woken thread gets priority.
	longYield = 700 * time.Microsecond
	yieldRest = 50 * time.Millisecond

	// A wait for a GPU is a spin for this long.
	napAfter = 2 * time.Millisecond

	// A spinner looks this often for cold links that have woken.
	checkPeriod = 25 * time.Microsecond
)

// longSpinners counts the goroutines of all nodes that have spun for longer than yieldPeriod.
// With one on every P, the rest of the program would wait for preemption.
var longSpinners atomic.Int32

// spinner is the state of the node's one spinning goroutine.
type spinner struct {
	turn     uint64 // This identifies the call of spin that may poll, or is 0 if there is none.
	turns    uint64
	polls    uint64        // This counts the times that the program's goroutines have begun to poll every hot link.
	waits    uint64        // This counts the waits, so that one in pollAllEvery skips the fast path.
	awaited  *proto.Conn   // This connection stays hot however quiet it is.
	yieldDue bool          // Other goroutines are due a turn on this P.
	nap      time.Duration // The spinner is to sleep this long when it next gives way.
	// effort is how much polling has been done since the clock was read, in Caps.PollCost units.
	effort int
	procs  int

	budget    time.Duration // A spin that finds nothing ends after this long.
	misses    int           // This many spins have ended in sleep.
	nextCheck time.Duration
	lastLong  time.Duration // A yield last took longYield at this time.
	noYield   time.Duration // The spinner parks, and does not yield, until this time.
}

// idlePeriod is one stretch in which polling found nothing.
type idlePeriod struct {
	since, yielded time.Duration
	counted        bool // The spinner is counted in longSpinners.
}

func (idle *idlePeriod) uncount() {
	if idle.counted {
		longSpinners.Add(-1)
	}
}

// spin polls until op completes, the context ends, another goroutine takes
// over, or nothing has moved for the budget. In that last case it leaves
// every link armed.
//
// A background goroutine passes no op. It stops as soon as a user's goroutine
// has been woken or has called, because that one carries on.
func (d *Driver) spin(ctx context.Context, op *proto.Op) {
	d.turns++
	me := d.turns
	d.turn, d.woke = me, false
	d.setAwaited(op)
	if op != nil {
		d.polls++
		d.yieldDue = d.yieldDue || op.Contended()
	}
	var idle idlePeriod
	defer idle.uncount()
	for {
		shouldSleep := false
		d.effort++
		if d.effort >= clockEffort {
			d.effort = 0
			if ctx.Err() != nil {
				break
			}
			shouldSleep = d.checkpoint(&idle)
		}
		if d.pollHot() {
			if idle.yielded != idle.since {
				d.budget = maxSpin // A long spin has paid off.
			}
			idle.since, idle.yielded, shouldSleep = 0, 0, false
			d.effort += clockEffort / 8
		}
		if shouldSleep && (op == nil || op.Pending()) && d.makeAllCold() {
			d.halveBudget()
			break
		}
		if shouldSleep {
			d.awaitGPU(&idle)
		}
		if op != nil && (!op.Pending() || d.CheckWatch(op)) || op == nil && d.woke {
			break
		}
		if (d.woke || d.yieldDue || d.contended()) && (!d.giveWay(me, op) || ctx.Err() != nil) {
			break
		}
	}
	if d.turn == me {
		d.turn = 0
		d.setAwaited(nil)
	}
	d.Want, d.nap = nil, 0
}

// awaitGPU is called when some link could not be armed. A GPU cannot wake a sleeper, so if a copy is the
// reason, and is long in coming, the spinner naps between its polls.
func (d *Driver) awaitGPU(idle *idlePeriod) {
	if !slices.ContainsFunc(d.hot, func(m *member) bool { return m.conn.Copying() }) {
		return
	}
	if waited := sys.Now() - idle.since; waited < napAfter {
		sys.Yield()
	} else {
		d.nap, d.yieldDue, d.effort = min(waited/32, tick), true, clockEffort
	}
}

func (d *Driver) setAwaited(op *proto.Op) {
	d.Want, d.awaited = op, nil
	if op != nil {
		d.awaited = op.Conn
	}
}

// checkpoint does what depends on the time, and reports whether to sleep.
func (d *Driver) checkpoint(idle *idlePeriod) (shouldSleep bool) {
	now := sys.Now()
	if now >= d.nextCheck {
		d.nextCheck = now + checkPeriod
		if len(d.hot)+len(d.vacant) < len(d.members) && !d.stopped {
			d.makeReadyHot(d.poller.Check())
		}
		if now >= d.nextTick && !d.stopped {
			d.postponeTimer()
			d.yieldDue = d.procs == 1 // A busy spinner must not shut the program out.
		}
		d.housekeep(now)
	}
	if idle.since == 0 {
		idle.since, idle.yielded = now, now
	}
	if now-idle.yielded < yieldPeriod {
		return false
	}
	if !idle.counted {
		idle.counted = true
		if int(longSpinners.Add(1)) >= d.procs && d.procs > 1 {
			return true
		}
	}
	if now-idle.since >= d.budget && d.misses%retryEvery != 0 || now-idle.since >= maxSpin || now < d.noYield {
		return true
	}
	sys.Yield()
	idle.yielded = sys.Now()
	if idle.yielded-now >= longYield {
		if now-d.lastLong < 10*longYield {
			d.noYield = idle.yielded + yieldRest
		}
		d.lastLong = idle.yielded
	}
	// With one P, what this goroutine waits for may be another that is ready
	// to run. With more, Gosched would wake an idle thread for nothing, unless the
	// goroutine is known to have readied others.
	d.yieldDue = d.procs == 1 || d.Want != nil && d.Want.Contended()
	return false
}

// giveWay lets other goroutines have the lock, and this P if one was woken.
// It reports whether the caller is to go on spinning.
func (d *Driver) giveWay(me uint64, op *proto.Op) bool {
	yield, calls, nap := d.woke || d.yieldDue, d.calls, d.nap
	d.woke, d.yieldDue, d.Want, d.nap = false, false, nil, 0
	if op == nil {
		d.turn, d.Attention = 0, true
	}
	d.release()
	for i := 0; !yield && d.contended(); i++ {
		mem.Pause()
		yield = i == contendSpins || !d.manyProcs.Load()
	}
	if yield {
		runtime.Gosched()
	}
	if nap != 0 {
		sys.Nap(nap)
	}
	d.Lock()
	if d.turn != me && d.turn != 0 || op == nil && (d.calls != calls || d.stopped) {
		return false
	}
	d.turn = me
	d.setAwaited(op)
	return op == nil || op.Pending()
}

// halveBudget notes a spin that found nothing.
func (d *Driver) halveBudget() {
	d.misses++
	d.budget = max(d.budget/2, minSpin)
}
