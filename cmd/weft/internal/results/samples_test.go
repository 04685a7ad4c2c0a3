package results

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestQuantilesGoNoFurtherThanTheSamples(t *testing.T) {
	for samples, finest := range map[int64]float64{
		1: 0, 2: 50, 99: 98, 100: 99, 999: 99.8, 1000: 99.9, 1e6: 99.9999, math.MaxInt64: 99.9999,
	} {
		q := Quantiles(func(percent float64) float64 { return 1 + percent }, samples)
		if q[0] != (Quantile{0, 1}) || q[len(q)-1] != (Quantile{100, 101}) || q[len(q)-2].Percent != finest {
			t.Errorf("%d samples give %v, want %v before the greatest", samples, q, finest)
		}
		for i := 1; i < len(q); i++ {
			if q[i].Percent <= q[i-1].Percent || q[i].Micros != 1+q[i].Percent {
				t.Errorf("%d samples give %v after %v", samples, q[i], q[i-1])
			}
		}
	}
	if q := Quantiles(nil, 0); q != nil {
		t.Errorf("no samples give %v", q)
	}
}

const tick = 10 * time.Millisecond

// The total is the square of the time, so a slice's rate is twice its midpoint, which gives its bounds.
func TestSlicesAreOfAboutEqualTime(t *testing.T) {
	for _, notes := range []int64{1, 2, 31, 32, 33, 40, 100, 511, 512, 513, 1025, 70_001, int64(72 * time.Hour / tick)} {
		var s Slicer
		for i := int64(1); i <= notes; i++ {
			s.Note(time.Duration(i)*tick, i*i)
		}
		rates := s.Rates()
		if len(rates) > MaxSlices || len(rates) < min(int(notes), MaxSlices/2) {
			t.Fatalf("%d notes give %d slices", notes, len(rates))
		}
		from, even := 0.0, float64(notes)/float64(len(rates))
		for i, rate := range rates {
			to := math.Round(rate*tick.Seconds() - from)
			if math.Abs(to-from-even) > max(1, even/5) {
				t.Errorf("of %d notes, slice %d has %v, want about %v", notes, i, to-from, even)
			}
			from = to
		}
		if from != float64(notes) {
			t.Errorf("the slices of %d notes end at %v", notes, from)
		}
	}
}

func TestTheLastMomentIsNoSliceOfItsOwn(t *testing.T) {
	var s Slicer
	s.Note(0, 0)
	if s.Rates() != nil {
		t.Fatalf("a run of no time has the slices %v", s.Rates())
	}
	for i := range int64(4) {
		s.Note(time.Duration(i+1)*time.Second, 1000*(i+1))
	}
	s.Note(4*time.Second+time.Nanosecond, 4010)
	if rates := s.Rates(); len(rates) != 4 || slices.Max(rates) > 1010 || slices.Max(rates) < 1009 {
		t.Errorf("the rates are %v", rates)
	}
}

func TestASteadyRunHasSteadySlicesHoweverItIsNoted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Slicer
		now := time.Duration(1)
		s.Note(now, 1)
		for _, step := range rapid.SliceOfN(rapid.Int64Range(-5, 1e10), 0, 40).Draw(t, "steps") {
			for range rapid.IntRange(1, 300).Draw(t, "times") {
				now += time.Duration(step)
				s.Note(now, int64(now))
			}
		}
		rates := s.Rates()
		if len(rates) == 0 || len(rates) > MaxSlices || !(slices.Min(rates) > 1e9-1 && slices.Max(rates) < 1e9+1) {
			t.Fatalf("the rates are %v", rates)
		}
	})
}

func TestNoteDoesNotAllocate(t *testing.T) {
	var s Slicer
	if n := testing.AllocsPerRun(1, func() {
		for range 2000 {
			s.Note(s.fromEnd(0).elapsed+tick, 1)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
