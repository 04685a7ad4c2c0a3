package perf

import (
	"context"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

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
