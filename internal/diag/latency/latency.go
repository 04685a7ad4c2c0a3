// Package latency records how long a handler runs. It reads no clock.
package latency

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// Buckets is the number of a Histogram's buckets that have a bound. One more takes all that is longer.
const Buckets = 27

// Bound returns the longest time in a bucket. The bounds double from a microsecond to about a minute.
func Bound(bucket int) time.Duration { return time.Microsecond << bucket }

// Histogram counts durations. It is safe for concurrent use.
type Histogram struct {
	counts  [Buckets + 1]atomic.Uint64
	sum     atomic.Int64
	typical atomic.Int64
}

// smoothing is about how many of the latest durations make up Typical.
const smoothing = 8

// Add records that n runs have each taken d.
func (h *Histogram) Add(d time.Duration, n int) {
	bucket := bits.Len64(uint64(max(d-1, 0) / time.Microsecond))
	h.counts[min(bucket, Buckets)].Add(uint64(n))
	h.sum.Add(int64(d) * int64(n))
	typical := h.typical.Load() // A concurrent update may be lost, which does no harm.
	h.typical.Store(typical + (int64(d)-typical)/smoothing)
}

// Typical returns a moving average of the latest durations.
func (h *Histogram) Typical() time.Duration { return time.Duration(h.typical.Load()) }

// Read returns the count of each bucket, and the sum of all durations.
func (h *Histogram) Read() (counts [Buckets + 1]uint64, sum time.Duration) {
	for i := range counts {
		counts[i] = h.counts[i].Load()
	}
	return counts, time.Duration(h.sum.Load())
}

const (
	// Two readings of the clock take about a hundredth of denseGap. Runs that come faster are sampled.
	denseGap   = 5 * time.Microsecond
	maxSkipped = 127
)

// Sampler says which of one goroutine's runs to time. It asks for all of them, unless they come so fast that
// the clock would slow them. A run that is not timed counts as a neighbour that was.
type Sampler struct {
	Into *Histogram

	toSkip  int // This many of the next runs are to go untimed.
	skipped int // This many have gone untimed, and are not yet recorded.
	stride  int // This was toSkip after the latest run that was timed.
	paused  int // This many have been recorded by Pause since then.

	last    time.Duration // That run took this long.
	lastEnd time.Duration // It ended at this time.
}

// Skip reports whether the next run is to go untimed. If not, Add follows that run.
func (s *Sampler) Skip() bool {
	if s.skipped >= s.toSkip {
		return false
	}
	s.skipped++
	return true
}

// Add records a run that was timed.
func (s *Sampler) Add(began, ended time.Duration) {
	s.Into.Add(ended-began, s.skipped+1)
	if ended-s.lastEnd < time.Duration(s.paused+s.skipped+1)*denseGap {
		s.stride = min(2*s.stride+1, maxSkipped)
	} else {
		s.stride = 0
	}
	s.toSkip, s.skipped, s.paused = s.stride, 0, 0
	s.last, s.lastEnd = ended-began, ended
}

// Pause records the runs that were skipped, and has the next one timed.
func (s *Sampler) Pause() {
	if s.skipped > 0 {
		s.Into.Add(s.last, s.skipped)
	}
	s.paused += s.skipped
	s.toSkip, s.skipped = 0, 0
}
