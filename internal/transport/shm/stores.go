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

	// A lap is timed in stretches. Their median ignores the program's pauses,
	// and the first few after a switch, which meet the other kind's lines.
	stretchBytes = 256 << 10
	lapStretches = 11

	// Cached stores that take less than this for a stretch (12 GB/s) cannot be
	// beaten, so nothing else is tried.
	fastStretch = 22 * time.Microsecond

	// Each trial that changes nothing doubles the laps until the next.
	minTrialGap = 2
	maxTrialGap = 64
)

// stores copies large payloads into the area with the faster kind of store.
type stores struct {
	uncached bool
	trial    bool          // uncached is the opposite of the settled choice
	settled  time.Duration // a stretch under the settled choice
	laps     int           // since the last trial
	gap      int

	reach reach

	bytes     int
	began     time.Duration
	stretches [lapStretches]time.Duration
	timed     int
}

// copy fills dst with the pieces.
func (s *stores) copy(dst []byte, pieces [][]byte) {
	s.bytes += len(dst)
	if len(pieces) == 1 && !s.uncached {
		mem.Copy(dst, pieces[0])
	} else {
		chain := mem.Chain{NonTemporal: s.uncached}
		for _, p := range pieces {
			chain.Add(dst[:len(p)], p)
			dst = dst[len(p):]
		}
		chain.Finish()
	}
	if s.bytes >= stretchBytes {
		now := sys.Now()
		s.record(min(now-s.began, time.Second) * stretchBytes / time.Duration(s.bytes))
		s.bytes, s.began = 0, now
	}
}

// record takes the time of one stretch.
func (s *stores) record(took time.Duration) {
	s.stretches[s.timed] = took
	s.timed++
	if s.timed < lapStretches {
		return
	}
	s.timed = 0
	slices.Sort(s.stretches[:])
	lap := s.stretches[lapStretches/2]
	if s.trial {
		s.judge(lap)
		return
	}
	s.settled = lap
	if !s.uncached {
		s.reach.record(lap)
	}
	s.laps++
	if s.laps >= max(s.gap, minTrialGap) && (s.uncached || lap > fastStretch && !s.reach.trying()) {
		s.uncached, s.trial, s.laps = !s.uncached, true, 0
	}
}

// judge ends a trial. Uncached stores must be clearly faster, because they
// spend the machine's memory bandwidth.
func (s *stores) judge(lap time.Duration) {
	cached, uncached := lap, s.settled
	if s.uncached {
		cached, uncached = s.settled, lap
	}
	better := uncached < cached-cached/8
	if better == s.uncached {
		s.gap = minTrialGap
	} else {
		s.gap = min(2*max(s.gap, minTrialGap), maxTrialGap)
	}
	s.uncached, s.trial = better, false
}
