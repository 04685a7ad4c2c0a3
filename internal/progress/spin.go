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

// longSpinners counts the goroutines of all nodes that have spun past minSpin.
// With one on every P, the rest of the program would wait for preemption.
var longSpinners atomic.Int32

// spinner is the state of the node's one spinning goroutine.
type spinner struct {
	turn    uint64 // whose turn it is to spin, or 0
	turns   uint64
	polls   uint64        // times that a user's goroutine has polled every hot link
	waits   uint64        // decides when a wait may not take the Shortcut
	awaited *proto.Conn   // stays hot however quiet it is
	share   bool          // other goroutines are due a turn on this P
	nap     time.Duration // for which the spinner is to give way
	effort  int
	procs   int

	budget    time.Duration
	misses    int // spins that ended in sleep
	nextCheck time.Duration
	lastLong  time.Duration // when a yield last took long
	noYield   time.Duration // until when
}

// idling is one stretch in which polling found nothing.
type idling struct {
	since, yielded time.Duration
	counted        bool // in longSpinners
}

func (idle *idling) uncount() {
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
	d.focus(op)
	if op != nil {
		d.polls++
		d.share = d.share || op.Crowded()
	}
	var idle idling
	defer idle.uncount()
	for {
		tired := false
		d.effort++
		if d.effort >= clockEffort {
			d.effort = 0
			if ctx.Err() != nil {
				break
			}
			tired = d.checkpoint(&idle)
		}
		if d.pass() {
			if idle.yielded != idle.since {
				d.budget = maxSpin // a long spin has paid off
			}
			idle.since, idle.yielded, tired = 0, 0, false
			d.effort += clockEffort / 8
		}
		if tired && (op == nil || op.Pending()) && d.rest() {
			d.shorten()
			break
		}
		if tired {
			d.awaitGPU(&idle)
		}
		if op != nil && (!op.Pending() || d.Look(op)) || op == nil && d.woke {
			break
		}
		if (d.woke || d.share || d.contended()) && (!d.giveWay(me, op) || ctx.Err() != nil) {
			break
		}
	}
	if d.turn == me {
		d.turn = 0
		d.focus(nil)
	}
	d.Want, d.nap = nil, 0
}

// awaitGPU follows a rest that failed. A GPU cannot wake a sleeper, so if a copy is
// the reason, and is long in coming, the spinner naps between its looks.
func (d *Driver) awaitGPU(idle *idling) {
	if !slices.ContainsFunc(d.hot, func(m *member) bool { return m.conn.Copying() }) {
		return
	}
	if waited := sys.Now() - idle.since; waited < napAfter {
		sys.Yield()
	} else {
		d.nap, d.share, d.effort = min(waited/32, tick), true, clockEffort
	}
}

func (d *Driver) focus(op *proto.Op) {
	d.Want, d.awaited = op, nil
	if op != nil {
		d.awaited = op.Conn
	}
}

// checkpoint does what depends on the time, and reports whether to sleep.
func (d *Driver) checkpoint(idle *idling) (tired bool) {
	now := sys.Now()
	if now >= d.nextCheck {
		d.nextCheck = now + checkPeriod
		if len(d.hot)+len(d.vacant) < len(d.members) && !d.stopped {
			d.heatReady(d.watcher.Check())
		}
		if now >= d.nextCooling && !d.stopped {
			d.postpone()
			d.share = d.procs == 1 // a busy spinner must not shut the program out
		}
		d.chores(now)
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
	d.share = d.procs == 1 || d.Want != nil && d.Want.Crowded()
	return false
}

// giveWay lets other goroutines have the lock, and this P if one was woken.
// It reports whether the caller is to go on spinning.
func (d *Driver) giveWay(me uint64, op *proto.Op) bool {
	yield, calls, nap := d.woke || d.share, d.calls, d.nap
	d.woke, d.share, d.Want, d.nap = false, false, nil, 0
	if op == nil {
		d.turn, d.Attention = 0, true
	}
	d.unlock()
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
	d.focus(op)
	return op == nil || op.Pending()
}

// shorten notes a spin that found nothing.
func (d *Driver) shorten() {
	d.misses++
	d.budget = max(d.budget/2, minSpin)
}
