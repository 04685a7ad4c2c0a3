package perftest

import (
	"math"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// timings collects the gaps between the posts of a latency test, in bounded memory.
type timings struct {
	trips float64 // The number of one-way trips in a gap: 2 in a ping-pong, and otherwise 1.

	all          *hdrhistogram.Histogram
	count        int64
	least        time.Duration
	longest      [2]time.Duration // The two longest gaps, the longest first.
	sum, squares float64          // Sums over the other gaps of their nanoseconds above first, and of the squares.
	first        time.Duration    // The first gap in those sums. Subtracting it keeps them precise.

	listed []time.Duration // Every gap, for -H and -U. It is nil without them.
}

func newTimings(s *Settings) *timings {
	t := &timings{trips: 1, all: hdrhistogram.New(1, int64(time.Hour), 4), least: math.MaxInt64}
	if s.pingPong() {
		t.trips = 2
	}
	if s.Sorted || s.Unsorted {
		t.listed = make([]time.Duration, s.Iterations)
		clear(t.listed) // This faults the pages in before the run.
		t.listed = t.listed[:0]
	}
	return t
}

func (t *timings) add(gap time.Duration) {
	gap = min(gap, time.Hour)
	_ = t.all.RecordValue(int64(gap)) // The gap is within the histogram's range.
	if t.listed != nil {
		t.listed = append(t.listed, gap)
	}
	t.count, t.least = t.count+1, min(t.least, gap)
	for i, long := range t.longest {
		t.longest[i], gap = max(long, gap), min(long, gap)
	}
	if t.count == 3 {
		t.first = gap
	}
	over := float64(gap - t.first)
	t.sum, t.squares = t.sum+over, t.squares+over*over
}

func (t *timings) micros(nanoseconds float64) float64 { return nanoseconds / 1e3 / t.trips }

// ranked returns the sample at index i in sorted order, in microseconds.
func (t *timings) ranked(i int64) float64 {
	if fromTop := t.count - 1 - i; fromTop < 2 {
		return t.micros(float64(t.longest[max(fromTop, 0)]))
	}
	gap := time.Duration(t.all.ValueAtPercentile(100 * float64(i+1) / float64(t.count)))
	return t.micros(float64(max(t.least, min(gap, t.longest[1]))))
}

// latencyStats holds the figures of a latency row, in microseconds.
type latencyStats struct {
	least, most, typical, mean, deviation, p99, p999 float64
}

// stats leaves out the two longest samples, as perftest does. It needs at least three samples.
func (t *timings) stats() latencyStats {
	n := t.count - 2
	m := float64(n)
	return latencyStats{
		least: t.micros(float64(t.least)), most: t.ranked(n), typical: (t.ranked((n-1)/2) + t.ranked(n/2)) / 2,
		mean:      t.micros(float64(t.first) + t.sum/m),
		deviation: t.micros(math.Sqrt(max(0, t.squares/m-t.sum/m*t.sum/m))),
		p99:       t.ranked(int64(math.Ceil(0.99 * m))), p999: t.ranked(int64(math.Ceil(0.999 * m))),
	}
}

// mean returns the mean of all samples, the two longest included.
func (t *timings) mean() float64 {
	rest := float64(max(t.count-2, 0))*float64(t.first) + t.sum
	return t.micros((rest + float64(t.longest[0]+t.longest[1])) / float64(t.count))
}

// stored describes every sample, for a result file.
func (t *timings) stored() (results.Latency, []results.Quantile) {
	at := func(percent float64) float64 {
		return t.ranked(max(0, int64(math.Ceil(percent/100*float64(t.count)))-1))
	}
	latency := results.Latency{
		Mean: new(t.mean()), P50: new(at(50)), P99: new(at(99)), P999: new(at(99.9)), Max: new(at(100)),
	}
	return latency, results.Quantiles(at, t.count)
}
