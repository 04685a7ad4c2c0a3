package shm

import (
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
)

// Between cores that share a cache, large payloads travel about three times
// faster through it than through memory. Between cores that do not, it is the
// other way round. The scheduler, or a hypervisor that hides its topology, can
// move a process at any time, so a writer measures both kinds of store.
const (
	// bulkFrom is the smallest payload that this applies to.
	bulkFrom = 16 << 10

	// Copies are timed in intervals of intervalBytes, and a sample is the median of sampleIntervals of them.
	// The median ignores the program's pauses, and the first intervals after a switch, which meet the cache
	// lines that the other kind of store has left.
	intervalBytes   = 256 << 10
	sampleIntervals = 11

	// Cached stores that take less than this for an interval (12 GB/s) cannot be beaten, so nothing else is tried.
	fastInterval = 22 * time.Microsecond

	// Each trial that changes nothing doubles the number of samples until the next.
	minTrialGap = 2
	maxTrialGap = 64
)

// storeTuner copies large payloads into the area with the faster kind of store: cached or non-temporal.
type storeTuner struct {
	nonTemporal bool
	trial       bool          // A trial is running, so nonTemporal is the opposite of the settled choice.
	settled     time.Duration // The latest sample under the settled choice.
	samples     int           // Samples since the last trial.
	gap         int           // Samples between trials.

	workingSet workingSet

	bytes     int // Bytes copied in this interval.
	began     time.Duration
	intervals [sampleIntervals]time.Duration
	timed     int // The number of intervals that this sample has so far.
}

// copy fills dst with the pieces.
func (s *storeTuner) copy(dst []byte, pieces [][]byte) {
	s.bytes += len(dst)
	if len(pieces) == 1 && !s.nonTemporal {
		mem.Copy(dst, pieces[0])
	} else {
		chain := mem.Chain{NonTemporal: s.nonTemporal}
		for _, p := range pieces {
			chain.Add(dst[:len(p)], p)
			dst = dst[len(p):]
		}
		chain.Finish()
	}
	if s.bytes >= intervalBytes {
		now := sys.Now()
		s.record(min(now-s.began, time.Second) * intervalBytes / time.Duration(s.bytes))
		s.bytes, s.began = 0, now
	}
}

// record takes the time of one interval, and begins or ends a trial if that is due.
func (s *storeTuner) record(took time.Duration) {
	s.intervals[s.timed] = took
	s.timed++
	if s.timed < sampleIntervals {
		return
	}
	s.timed = 0
	slices.Sort(s.intervals[:])
	sample := s.intervals[sampleIntervals/2]
	if s.trial {
		s.endTrial(sample)
		return
	}
	s.settled = sample
	if !s.nonTemporal {
		s.workingSet.record(sample)
	}
	s.samples++
	if s.samples >= max(s.gap, minTrialGap) && (s.nonTemporal || sample > fastInterval && !s.workingSet.trying()) {
		s.nonTemporal, s.trial, s.samples = !s.nonTemporal, true, 0
	}
}

// endTrial settles on one kind of store. Non-temporal stores must be clearly faster, because they spend the
// machine's memory bandwidth.
func (s *storeTuner) endTrial(sample time.Duration) {
	cached, nonTemporal := sample, s.settled
	if s.nonTemporal {
		cached, nonTemporal = s.settled, sample
	}
	better := nonTemporal < cached-cached/8
	if better == s.nonTemporal {
		s.gap = minTrialGap
	} else {
		s.gap = min(2*max(s.gap, minTrialGap), maxTrialGap)
	}
	s.nonTemporal, s.trial = better, false
}
