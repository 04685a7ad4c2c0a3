package latency

import (
	"testing"
	"time"
)

func TestDurationFallsInTheFirstBucketThatHoldsIt(t *testing.T) {
	for d, want := range map[time.Duration]int{
		0: 0, 1000: 0, 1001: 1, 2000: 1, 2001: 2, Bound(Buckets - 1): Buckets - 1, time.Hour: Buckets,
	} {
		var h Histogram
		h.Add(d, 3)
		if counts, sum := h.Read(); counts[want] != 3 || sum != 3*d {
			t.Errorf("%v gave the counts %v and the sum %v", d, counts, sum)
		}
	}
}

func TestSamplerCountsEveryRunAndTimesAllThatAreSlow(t *testing.T) {
	const runs = 1000
	for each, mostTimed := range map[time.Duration]int{100: runs / 64, denseGap: runs} {
		s, now, timed := Sampler{Into: new(Histogram)}, time.Second, 0
		for range runs {
			if !s.Skip() {
				timed++
				s.Add(now, now+each)
			}
			now += each
		}
		s.Pause()
		if _, sum := s.Into.Read(); sum != runs*each || timed > mostTimed || timed < mostTimed*3/4 {
			t.Errorf("%d runs of %v were timed, and all sum to %v", timed, each, sum)
		}
	}
}
