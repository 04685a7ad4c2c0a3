package perf

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/weftcomm/weft/internal/sys"
)

// lookPeriod is how often a loop publishes its count and looks for Ctrl+C.
const lookPeriod = 10 * time.Millisecond

// meter times one thread's rounds, and says when each is over.
type meter struct {
	stop context.Context // ends a round early, in good order
	tell func()          // if set, it is called with each look

	samples *hdrhistogram.Histogram // nanoseconds for each stride
	longest time.Duration
	count   atomic.Int64 // iterations so far, for the progress bar

	limit      int64 // iterations; lowered to end the round
	iterations int64
	began      time.Duration
	last       time.Duration
	nextLook   time.Duration
	deadline   time.Duration
	elapsed    time.Duration
	confirmed  bool // the server said that it had every message
}

func newMeter(stop context.Context) *meter {
	return &meter{stop: stop, samples: hdrhistogram.New(1, int64(time.Hour), 3)}
}

// begin starts a round. A bound of zero is none.
func (m *meter) begin(iterations int64, duration time.Duration) {
	m.samples.Reset()
	m.count.Store(0)
	m.longest, m.iterations, m.elapsed, m.confirmed = 0, 0, 0, false
	m.limit, m.deadline = math.MaxInt64, math.MaxInt64
	if iterations > 0 {
		m.limit = iterations
	}
	m.began = sys.Now()
	if duration > 0 {
		m.deadline = m.began + duration
	}
	m.last, m.nextLook = m.began, min(m.began+lookPeriod, m.deadline)
}

func (m *meter) more() bool { return m.iterations < m.limit }

// sample records the time since the previous one.
func (m *meter) sample() {
	now := sys.Now()
	took := now - m.last
	m.last, m.longest = now, max(m.longest, took)
	_ = m.samples.RecordValue(int64(min(took, time.Hour))) // in range, so it cannot fail
	if now >= m.nextLook {
		m.look(now)
	}
}

func (m *meter) look(now time.Duration) {
	m.nextLook = min(now+lookPeriod, m.deadline)
	m.count.Store(m.iterations)
	if now >= m.deadline || m.stop.Err() != nil {
		m.limit = 0
	}
	if m.tell != nil {
		m.tell()
	}
}

// percentile is that of the samples. A bucket's upper edge can lie past the longest.
func (m *meter) percentile(rank float64) time.Duration {
	return min(time.Duration(m.samples.ValueAtPercentile(rank)), m.longest)
}

// absorb adds another meter's samples.
func (m *meter) absorb(other *meter) {
	m.samples.Merge(other.samples)
	m.longest = max(m.longest, other.longest)
}

func (m *meter) end(confirmed bool) {
	m.elapsed, m.confirmed = sys.Now()-m.began, confirmed
}

// lap is sample for a ping-pong, whose first sample starts at its first send.
func (m *meter) lap() {
	if m.iterations > 0 {
		m.sample()
	} else {
		m.last = sys.Now()
	}
}
