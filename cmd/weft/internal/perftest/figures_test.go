package perftest

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func near(a, b float64) bool { return math.Abs(a-b) <= 2e-4*math.Abs(b) }

func TestPeakIsTheBestOfAllSpans(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		var p peak
		var starts []moment
		var now time.Duration
		var posted, done int64
		best := 0.0
		for i := range 400 {
			now += time.Duration(1 + random.IntN(1000>>(i/40%5)))
			done += random.Int64N(posted - done + 1)
			for _, s := range starts {
				best = max(best, s.rateTo(moment{now, done}))
			}
			p.end(moment{now, done})
			p.start(moment{now, posted})
			starts, posted = append(starts, moment{now, posted}), done+max(posted-done, random.Int64N(20))
		}
		if !near(p.rate, best) {
			t.Fatalf("seed %d: the peak is %v, and the best span has %v", seed, p.rate, best)
		}
	}
}

func TestSpreadIsPerftestsArithmetic(t *testing.T) {
	for _, n := range []int{3, 4, 5, 100, 999, 5000} {
		got, gaps := newTimings(&Settings{Program: Program{Send, true}}), make([]float64, n)
		for i := range gaps {
			noise := rand.New(rand.NewPCG(uint64(n), uint64(i))).ExpFloat64() * 300
			gap := time.Duration(2000 + noise + 1e9*float64(bit(i == 1)))
			got.add(gap)
			gaps[i] = float64(gap) / 2000
		}
		slices.Sort(gaps)
		m := n - 2
		want := latencyStats{least: gaps[0], most: gaps[m], typical: (gaps[(m-1)/2] + gaps[m/2]) / 2}
		want.p99, want.p999 = gaps[int(math.Ceil(0.99*float64(m)))], gaps[int(math.Ceil(0.999*float64(m)))]
		for _, g := range gaps[:m] {
			want.mean += g / float64(m)
		}
		for _, g := range gaps[:m] {
			want.deviation += (g - want.mean) * (g - want.mean) / float64(m)
		}
		want.deviation = math.Sqrt(want.deviation)
		list := func(s latencyStats) []float64 {
			return []float64{s.least, s.most, s.typical, s.mean, s.deviation, s.p99, s.p999}
		}
		if !slices.EqualFunc(list(got.stats()), list(want), near) {
			t.Errorf("%d samples give %+v, want %+v", n, got.stats(), want)
		}
		all, _ := got.stored()
		if *all.Max != gaps[n-1] || !near(*all.Mean, (want.mean*float64(m)+gaps[m]+gaps[m+1])/float64(n)) {
			t.Errorf("%d samples are stored with a mean of %v and a maximum of %v", n, *all.Mean, *all.Max)
		}
	}
}

// A month at 200 million messages of 1 MiB a second is far past 2^32 messages and 2^64 bytes.
func TestALongRunDoesNotOverflow(t *testing.T) {
	const day, rate = 24 * time.Hour, 200_000_000
	s := Defaults(Program{Verb: Write})
	s.Server, s.Duration, s.Margin = "peer", 32*day, day
	m := &monitor{Settings: &s, control: &control{ctx: context.Background()}, maxStall: time.Minute}
	m.begin(moment{at: 1})
	now, err := moment{at: 1}, error(nil)
	for i := 0; err == nil && i < 1e6; i++ {
		now = moment{now.at + 10*time.Second, now.count + 10*rate*int64(1+bit(i == 100_000))}
		if m.counting() {
			m.peak.end(now)
			m.peak.start(now)
		}
		err = m.check(now, false)
	}
	r := m.row()
	r.size = 1 << 20
	f := s.figures(r)
	if !errors.Is(err, errOver) || r.iterations != (30*86400+10)*rate ||
		!near(f.average, rate) || !near(f.peak, 2*rate) || !near(f.mpps, 200) {
		t.Errorf("it ended with %v and %+v", err, f)
	}
	if back, err := f.row(r.size); err != nil || back.iterations != r.iterations || !near(back.peak, r.peak) {
		t.Errorf("the peer gets %+v, %v", back, err)
	}
}

func TestThePeersFiguresNeedNotShareTheUnit(t *testing.T) {
	sent := row{size: 4096, iterations: 10, rate: 2e6, peak: 3e6}
	got, err := (&Settings{Gigabits: true}).figures(sent).row(4096)
	if err != nil || !near(got.rate, 2e6) || !near(got.peak, 3e6) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, c := range [][5]float64{
		{8, 1, 1, 1, 1}, {4096, 1 << 63, 1, 1, 1}, {4096, 1, math.NaN(), 1, 1},
		{4096, 1, 1, 1, math.Inf(1)}, {4096, 1, 1, 1, -1},
	} {
		f := figures{size: uint64(c[0]), iterations: uint64(c[1]), peak: c[2], average: c[3], mpps: c[4]}
		if r, err := f.row(4096); err == nil {
			t.Errorf("%+v was taken as %+v", f, r)
		}
	}
}

func TestASlowLinkIsNotTakenForAStall(t *testing.T) {
	s := resolved(t, Program{Verb: Write}, func(s *Settings) { s.Server, s.All, s.Pairs = "peer", true, 64 })
	for size, stalled := range map[int]bool{8 << 20: false, 2: true} {
		m := &monitor{Settings: s, control: &control{ctx: context.Background()}, maxStall: s.stallTimeout(size)}
		m.begin(moment{at: 1})
		// At 10 Gb/s, 100 messages of 8 MiB on each queue pair take 43 s.
		err := errors.Join(m.check(moment{at: 2}, false), m.check(moment{at: 45 * time.Second}, false))
		if (err != nil) != stalled {
			t.Errorf("at %d bytes: got %v", size, err)
		}
	}
}

func TestDirectionsOfTwoSizesAddUp(t *testing.T) {
	r := row{size: 1 << 20, rate: 1, firstPort: 1}
	r.add(row{size: 2 << 20, rate: 3})
	f := new(Settings).figures(r)
	if !near(f.average, 7) || !near(f.mpps, 4e-6) || !near(f.ports[1], 1e-6) || r.halves[0].rate != 1 {
		t.Errorf("got %+v", f)
	}
}
