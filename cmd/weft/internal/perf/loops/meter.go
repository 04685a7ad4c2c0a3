package loops

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys"
)

// checkpointPeriod is how often a loop publishes its count and checks for Ctrl+C.
const checkpointPeriod = 10 * time.Millisecond

// Past preciseThreads, samples keep two digits and not three, so that the meters take 36 KiB each and not 264.
const preciseThreads = 32

// meter times one thread's rounds, and says when each is over.
type meter struct {
	stop         context.Context // When this ends, the round ends cleanly at the next checkpoint.
	onCheckpoint func()          // If set, this is called at each checkpoint.

	samples *hdrhistogram.Histogram // Each sample is the nanoseconds for one stride.
	longest time.Duration
	count   atomic.Int64 // The progress bar reads the iterations here.

	limit          int64 // The round ends at this many iterations. A checkpoint may lower it.
	iterations     int64
	began          time.Duration
	last           time.Duration
	nextCheckpoint time.Duration
	deadline       time.Duration
	elapsed        time.Duration
	confirmed      bool // The server has said that it had every message.
}

// newMeter returns the meter for one of that many threads.
func newMeter(stop context.Context, threads int) *meter {
	digits := 3
	if threads > preciseThreads {
		digits = 2
	}
	return &meter{stop: stop, samples: hdrhistogram.New(1, int64(time.Hour), digits)}
}

// begin starts a round. A bound of zero does not apply.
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
	m.last, m.nextCheckpoint = m.began, min(m.began+checkpointPeriod, m.deadline)
}

func (m *meter) more() bool { return m.iterations < m.limit }

// sample records the time since the previous sample.
func (m *meter) sample() {
	now := sys.Now()
	took := now - m.last
	m.last, m.longest = now, max(m.longest, took)
	_ = m.samples.RecordValue(int64(min(took, time.Hour))) // The value is in range, so this cannot fail.
	if now >= m.nextCheckpoint {
		m.checkpoint(now)
	}
}

func (m *meter) checkpoint(now time.Duration) {
	m.nextCheckpoint = min(now+checkpointPeriod, m.deadline)
	m.count.Store(m.iterations)
	if now >= m.deadline || m.stop.Err() != nil {
		m.limit = 0
	}
	if m.onCheckpoint != nil {
		m.onCheckpoint()
	}
}

// percentile returns a percentile of the samples. It is capped at the longest sample, since the upper
// edge of a bucket can lie past that.
func (m *meter) percentile(percent float64) time.Duration {
	return min(time.Duration(m.samples.ValueAtPercentile(percent)), m.longest)
}

// merge adds another meter's samples.
func (m *meter) merge(other *meter) {
	m.samples.Merge(other.samples)
	m.longest = max(m.longest, other.longest)
}

func (m *meter) end(confirmed bool) {
	m.elapsed, m.confirmed = sys.Now()-m.began, confirmed
}

// lap takes a sample in a ping-pong. The first call of a round only starts the first sample.
func (m *meter) lap() {
	if m.iterations > 0 {
		m.sample()
	} else {
		m.last = sys.Now()
	}
}

// Stopwatch times the rounds of a measuring loop outside this package.
type Stopwatch struct{ m *meter }

// NewStopwatch returns a Stopwatch. Its methods do not allocate while it times a round.
func NewStopwatch() Stopwatch { return Stopwatch{newMeter(context.Background(), 1)} }

// Begin starts a round, which lasts until either bound is reached. A bound of zero does not apply.
func (s Stopwatch) Begin(iterations int64, duration time.Duration) { s.m.begin(iterations, duration) }

// More reports whether the round has room for another iteration.
func (s Stopwatch) More() bool { return s.m.more() }

// Lap counts an iteration, and takes the time since the previous one as a sample. A
// ping-pong calls it while its message is on the way, where that adds no time.
func (s Stopwatch) Lap() {
	s.m.lap()
	s.m.iterations++
}

// Count returns the iterations of the round so far.
func (s Stopwatch) Count() int64 { return s.m.iterations }

// End stops the clock, and returns the length of the round.
func (s Stopwatch) End() time.Duration {
	s.m.end(true)
	return s.m.elapsed
}

// HalfTrips returns the latency of a ping-pong that has ended. It needs two iterations for
// its percentiles, and one for its mean.
func (s Stopwatch) HalfTrips() (l results.Latency) {
	half := func(trip time.Duration) *float64 { return new(float64(trip) / 2e3) }
	if s.m.iterations > 0 {
		l.Mean = new(*half(s.m.elapsed) / float64(s.m.iterations))
	}
	if s.m.samples.TotalCount() > 0 {
		l.P50, l.P99, l.P999 = half(s.m.percentile(50)), half(s.m.percentile(99)), half(s.m.percentile(99.9))
		l.Max = half(s.m.longest)
	}
	return l
}
