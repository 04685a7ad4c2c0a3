package perftest

import (
	"cmp"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// gatherPeriod is how often the first thread reads the others' counts, which takes their cache lines.
const gatherPeriod = 100 * time.Microsecond

// stream is one run of a bandwidth test. The first lane's thread keeps the monitor.
type stream struct {
	*monitor
	lanes   []*lane
	started time.Duration
	gather  time.Duration // when the counts are next read

	busy atomic.Int32 // lanes but the first that have more to do
	halt atomic.Bool
}

// runStream returns as much as was measured, also if it fails.
func runStream(m *monitor, lanes []*lane) (row, error) {
	s := &stream{monitor: m, lanes: lanes}
	s.busy.Store(int32(len(lanes) - 1))
	s.started = sys.Now()
	if s.sends() {
		s.begin(moment{at: s.started})
		s.peak.start(moment{at: s.started})
	}
	failures := make([]error, len(lanes))
	work := func(i int) {
		failures[i] = s.work(lanes[i])
		if failures[i] != nil {
			s.halt.Store(true)
		}
	}
	var others sync.WaitGroup
	for i := 1; i < len(lanes); i++ {
		others.Go(func() { work(i) })
	}
	work(0)
	others.Wait()
	err := cmp.Or(failures...)
	if s.excuses(err) {
		err = nil
	}
	r, short := s.conclude()
	return r, cmp.Or(err, short)
}

// due returns how many sends and receives the lane has in the run.
func (l *lane) due() (sends, receives int64) {
	n := int64(math.MaxInt64)
	if !l.timed() {
		n = l.Iterations * int64(len(l.queues))
	}
	return n * int64(flag(l.sends())), n * int64(flag(l.receives()))
}

func (s *stream) work(l *lane) error {
	sends, receives := l.due()
	first := l == s.lanes[0]
	if !first {
		defer s.busy.Add(-1)
	}
	p := s.pacer(l)
	for idle := 0; (l.done < sends || l.received < receives || first && s.busy.Load() > 0) && !s.halt.Load(); {
		if l.posted < sends {
			if err := p.fill(l); err != nil {
				return err
			}
		}
		done, received := l.done, l.received
		moved, err := l.reap()
		if err == nil && !moved && l.Events {
			err, idle = l.doze(p.pause(l)), idlePolls
		}
		if err != nil {
			return err
		}
		idle++
		if !moved && idle < idlePolls {
			continue
		}
		idle = 0
		now := l.stamp(done, received)
		if !first {
			l.shared.done.Store(l.done)
			l.shared.received.Store(l.received)
		} else if err := s.observe(now); err != nil {
			return err
		}
	}
	return nil
}

// stamp notes the time of what has completed since the counts were those.
func (l *lane) stamp(done, received int64) time.Duration {
	now := sys.Now()
	if l.done != done {
		l.lastDone = now
	}
	if l.received != received {
		l.lastArrival = now
		if received == 0 {
			l.firstArrival = moment{now, l.received}
		}
	}
	return now
}

// totals adds up the lanes' counts. Another lane has posted no more than its queues hold past what it has told.
func (s *stream) totals() (t tally) {
	t = s.lanes[0].tally
	for _, l := range s.lanes[1:] {
		done := l.shared.done.Load()
		t.done, t.posted, t.received = t.done+done, t.posted+done+int64(len(l.queues)*l.TxDepth), t.received+l.shared.received.Load()
	}
	return t
}

func (s *stream) observe(now time.Duration) error {
	t := &s.lanes[0].tally
	posted := t.posted
	if len(s.lanes) > 1 {
		if now < s.gather {
			return nil
		}
		// In this order, a thread that is held up can only understate the peak.
		t = new(s.totals())
		now, posted = sys.Now(), s.totals().posted
		s.gather = now + gatherPeriod
	}
	if s.began == 0 && t.received > 0 {
		s.begin(moment{now, t.received})
	}
	if s.counting() && s.sends() && !s.NoPeak {
		s.peak.end(moment{now, t.done})
		s.peak.start(moment{now, posted})
	}
	if now < s.next {
		return nil
	}
	return s.look(moment{now, t.done + t.received}, s.receives() && (!s.sends() || !s.timed() && t.done == s.Iterations*int64(s.Pairs)))
}

// conclude follows the threads' end. It fails if a reliable connection has brought too little.
func (s *stream) conclude() (r row, err error) {
	var t tally
	for _, l := range s.lanes {
		t.done, t.lastDone = t.done+l.done, max(t.lastDone, l.lastDone)
		t.received, t.lastArrival = t.received+l.received, max(t.lastArrival, l.lastArrival)
		if l.received > 0 && (t.firstArrival.at == 0 || l.firstArrival.at < t.firstArrival.at) {
			t.firstArrival = l.firstArrival
		}
	}
	if s.timed() {
		r = s.row()
		if s.sends() && s.receives() && r.peak > 0 {
			r.peak = max(s.peak.rate, r.rate/2) + r.rate/2 // arrivals have no peak of their own
		}
		return r, nil
	}
	if s.sends() {
		s.to = s.read(moment{t.lastDone, t.done})
		r = s.row()
		for i := 0; s.receives() && i < len(r.slices); i++ {
			r.slices[i] /= 2 // they count the arrivals too
		}
	} else if t.received > 0 {
		// The first arrivals only start the clock, unless they are all.
		s.from.moment = t.firstArrival
		if t.lastArrival == t.firstArrival.at {
			s.from.moment = moment{at: s.started}
		}
		s.to = s.read(moment{t.lastArrival, t.received})
		r = s.row()
		r.iterations = t.received
	}
	if s.receives() {
		r.lost = max(0, s.Iterations*int64(s.Pairs)-t.received)
	}
	if r.lost > 0 && s.Service == ibverbs.RC {
		err = errors.New("the two ends differ: the peer has sent fewer messages (-n) than this end expects")
	}
	return r, err
}

// pacer posts a lane's sends, no faster than --rate_limit.
type pacer struct {
	since time.Duration
	gap   float64 // nanoseconds for each message, or 0
	turn  int     // the queue that is served first
}

func (s *stream) pacer(l *lane) *pacer {
	p := &pacer{since: s.started}
	if s.RateLimit > 0 {
		p.gap = 8 * float64(l.size) / s.RateLimit * float64(s.Pairs) / float64(len(l.queues))
	}
	return p
}

// wait returns how long the next list must wait.
func (p *pacer) wait(l *lane) time.Duration {
	return p.since + time.Duration(min(p.gap*float64(l.posted+int64(l.PostList)), 1<<61)) - sys.Now()
}

func (p *pacer) pause(l *lane) time.Duration {
	if p.gap == 0 || !l.sends() {
		return lookPeriod
	}
	return min(max(p.wait(l), 0), lookPeriod)
}

func (p *pacer) fill(l *lane) error {
	if p.gap == 0 {
		for place, q := range l.queues {
			for n := l.room(q); n > 0; n = l.room(q) {
				if err := l.post(place, n); err != nil {
					return err
				}
			}
		}
		return nil
	}
	for range l.queues {
		if p.wait(l) > 0 {
			break
		}
		place := p.turn
		p.turn = (p.turn + 1) % len(l.queues)
		if l.room(l.queues[place]) > 0 {
			if err := l.post(place, 1); err != nil {
				return err
			}
		}
	}
	return nil
}
