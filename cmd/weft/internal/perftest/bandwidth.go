package perftest

import (
	"cmp"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// gatherPeriod is how often the first thread reads the others' counters. Each read takes a cache line away
// from another thread.
const gatherPeriod = 100 * time.Microsecond

// The peak is exact over a thread's first exactPeakMessages. After those, the clock is read at only one in sparsePolls,
// for as long as the readings are less than sparseTime apart. At a fast card's rate it would cost a fifth of the time.
const (
	exactPeakMessages = 20_000
	sparsePolls       = 16
	sparseTime        = time.Millisecond
)

// bandwidthRun is one run of a bandwidth test. Each group has a thread, and only the first thread uses the monitor.
type bandwidthRun struct {
	*monitor
	groups  []*qpGroup
	started time.Duration
	gather  time.Duration // When the other threads' counters are next read.

	busy atomic.Int32 // The number of groups, other than the first, that have not finished.
	halt atomic.Bool  // A thread has failed or has found the run to be over, so all stop.
}

// runBandwidth measures one size. Even with an error, it returns what it has measured.
func runBandwidth(m *monitor, groups []*qpGroup) (row, error) {
	b := &bandwidthRun{monitor: m, groups: groups}
	b.busy.Store(int32(len(groups) - 1))
	b.started = sys.Now()
	if b.sends() {
		b.begin(moment{at: b.started})
		b.peak.start(moment{at: b.started})
	}
	failures := make([]error, len(groups))
	work := func(i int) {
		failures[i] = b.work(groups[i])
		if failures[i] != nil {
			b.halt.Store(true)
		}
	}
	var others sync.WaitGroup
	for i := 1; i < len(groups); i++ {
		others.Go(func() { work(i) })
	}
	work(0)
	others.Wait()
	err := cmp.Or(failures...)
	if b.isNormalEnd(err) {
		err = nil
	}
	r, short := b.result()
	return r, cmp.Or(err, short)
}

// due returns the numbers of sends and of receives that the group must complete in the run.
func (g *qpGroup) due() (sends, receives int64) {
	n := int64(math.MaxInt64)
	if !g.timed() {
		n = g.Iterations * int64(len(g.qps))
	}
	return n * int64(bit(g.sends())), n * int64(bit(g.receives()))
}

func (b *bandwidthRun) work(g *qpGroup) error {
	sends, receives := g.due()
	first := g == b.groups[0]
	if !first {
		defer b.busy.Add(-1)
	}
	p := b.pacer(g)
	var done, received int64 // The counters had these values at the last reading of the clock.
	defer func() { g.stamp(done, received) }()
	for idle := 0; (g.done < sends || g.received < receives || first && b.busy.Load() > 0) && !b.halt.Load(); {
		moved, err := p.step(g)
		if err == nil && !moved && g.Events {
			err, idle = g.waitForEvent(p.pause(g)), idlePolls
		}
		if err != nil {
			return err
		}
		idle += g.weigh(moved, received, sends)
		if idle < idlePolls {
			continue
		}
		now := g.stamp(done, received)
		idle, done, received = 0, g.done, g.received
		if !first {
			g.published.done.Store(g.done)
			g.published.received.Store(g.received)
		} else if err := b.observe(now); err != nil {
			return err
		}
	}
	return nil
}

// weigh returns how many empty polls the latest poll counts as. The clock is read after any that finds something,
// except in the midst of a long run of sends.
func (g *qpGroup) weigh(moved bool, received, sends int64) int {
	switch {
	case !moved:
		return 1
	case g.sparse && g.done < sends && g.received == received:
		return idlePolls / sparsePolls
	}
	return idlePolls
}

// stamp reads the clock, and records it as the time of any completions since the counters had the given values.
func (g *qpGroup) stamp(done, received int64) time.Duration {
	now := sys.Now()
	if g.done != done {
		g.sparse = g.done > exactPeakMessages && now-g.lastDone < sparseTime
		g.lastDone = now
	}
	if g.received != received {
		g.lastArrival = now
		if received == 0 {
			g.firstArrival = moment{now, g.received}
		}
	}
	return now
}

// totals adds up the groups' counters. Other threads publish only their completions, so their posts are taken
// at the upper bound: those completions plus full send queues.
func (b *bandwidthRun) totals() (t counters) {
	t = b.groups[0].counters
	for _, g := range b.groups[1:] {
		done := g.published.done.Load()
		t.done += done
		t.posted += done + int64(len(g.qps)*g.TxDepth)
		t.received += g.published.received.Load()
	}
	return t
}

func (b *bandwidthRun) observe(now time.Duration) error {
	t := &b.groups[0].counters
	posted := t.posted
	if len(b.groups) > 1 {
		if now < b.gather {
			return nil
		}
		// Completions are read before the clock and posts after it, so that a delay of this thread can only
		// understate the peak.
		t = new(b.totals())
		now, posted = sys.Now(), b.totals().posted
		b.gather = now + gatherPeriod
	}
	if b.began == 0 && t.received > 0 {
		b.begin(moment{now, t.received})
	}
	if b.counting() && b.sends() && !b.NoPeak {
		b.peak.end(moment{now, t.done})
		b.peak.start(moment{now, posted})
	}
	if now < b.next {
		return nil
	}
	onlyReceiving := b.receives() && (!b.sends() || !b.timed() && t.done == b.Iterations*int64(b.Pairs))
	return b.check(moment{now, t.done + t.received}, onlyReceiving)
}

// result computes the row after all threads have ended. It fails if RC or SRD has delivered too few messages.
func (b *bandwidthRun) result() (r row, err error) {
	var t counters
	for _, g := range b.groups {
		t.done, t.lastDone = t.done+g.done, max(t.lastDone, g.lastDone)
		t.received, t.lastArrival = t.received+g.received, max(t.lastArrival, g.lastArrival)
		if g.received > 0 && (t.firstArrival.at == 0 || g.firstArrival.at < t.firstArrival.at) {
			t.firstArrival = g.firstArrival
		}
	}
	if b.timed() {
		r = b.row()
		if b.sends() && b.receives() && r.peak > 0 {
			r.peak = max(b.peak.rate, r.rate/2) + r.rate/2 // Receives have no peak, so their average is added.
		}
		return r, nil
	}
	if b.sends() {
		b.to = b.read(moment{t.lastDone, t.done})
		r = b.row()
		for i := 0; b.receives() && i < len(r.slices); i++ {
			r.slices[i] /= 2 // The slices count receives as well as sends.
		}
	} else if t.received > 0 {
		// The receives of the first poll only start the clock, unless there were no others.
		b.from.moment = t.firstArrival
		if t.lastArrival == t.firstArrival.at {
			b.from.moment = moment{at: b.started}
		}
		b.to = b.read(moment{t.lastArrival, t.received})
		r = b.row()
		r.iterations = t.received
	}
	if b.receives() {
		r.lost = max(0, b.Iterations*int64(b.Pairs)-t.received)
	}
	if r.lost > 0 && b.reliable() {
		err = errors.New("the two ends differ: the peer has sent fewer messages (-n) than this end expects")
	}
	return r, err
}

// pacer posts a group's sends, no faster than --rate_limit.
type pacer struct {
	since time.Duration
	gap   float64 // Nanoseconds for each message, or 0 without a limit.
	turn  int     // The index of the QP that gets the next post.
}

func (b *bandwidthRun) pacer(g *qpGroup) *pacer {
	p := &pacer{since: b.started}
	if b.paced() {
		p.gap = 8 * float64(g.size) / b.gigabitLimit(g.size) * float64(b.Pairs) / float64(len(g.qps))
	}
	return p
}

// wait returns how long the next list must wait. With --burst_size, that is until its whole burst is due.
func (p *pacer) wait(g *qpGroup) time.Duration {
	sends, _ := g.due()
	due := min(int64(roundUp(int(g.posted)+g.PostList, max(g.Burst, 1))), sends)
	return p.since + time.Duration(min(p.gap*float64(due), 1<<61)) - sys.Now()
}

func (p *pacer) pause(g *qpGroup) time.Duration {
	if p.gap == 0 || !g.sends() {
		return checkPeriod
	}
	return min(max(p.wait(g), 0), checkPeriod)
}

// step posts what there is room and time for, and then does pollCQ.
func (p *pacer) step(g *qpGroup) (moved bool, err error) {
	switch {
	case !g.sends():
		return g.pollCQ()
	case p.gap > 0:
		if err := p.postDue(g); err != nil {
			return false, err
		}
		return g.pollCQ()
	}
	for index, q := range g.qps {
		for n := g.room(q); n > 0; n = g.room(q) {
			if index == len(g.qps)-1 && !g.hasMoreRoom(q, n) && !g.usesBuilder() {
				return g.postAndPoll(index, n)
			}
			if err := g.post(index, n); err != nil {
				return false, err
			}
		}
	}
	return g.pollCQ()
}

func (p *pacer) postDue(g *qpGroup) error {
	for range g.qps {
		if p.wait(g) > 0 {
			break
		}
		index := p.turn
		p.turn = (p.turn + 1) % len(g.qps)
		if g.room(g.qps[index]) > 0 {
			if err := g.post(index, 1); err != nil {
				return err
			}
		}
	}
	return nil
}
