package compare

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// runs returns repeats of a case whose every figure is the value. It is a ping-pong if
// the test's name says so.
func runs(test string, size int, values ...float64) (all []results.Result) {
	for _, v := range values {
		all = append(all, results.Result{
			Test: test, Transport: "shm", Size: size, PingPong: strings.HasSuffix(test, "lat"), Protocol: "eager",
			Latency: results.Latency{Mean: &v, P99: &v}, Bandwidth: &v, Rate: &v,
		})
	}
	return all
}

func file(name string, cases ...[]results.Result) File {
	return File{name, results.Stored{Document: results.Document{Results: slices.Concat(cases...)}}}
}

func atFive(before, after []results.Result) Report {
	return Files(file("a", before), file("b", after), Options{Threshold: 5})
}

func sliced(r []results.Result, rates ...float64) []results.Result {
	r[0].Slices = rates
	return r
}

func TestVerdicts(t *testing.T) {
	steady := []float64{99, 100, 101, 100}
	for _, c := range []struct {
		test          string
		before, after []float64
		basis         Basis
		verdict       Verdict
	}{
		{"lat", steady, []float64{109, 110, 111}, Repeats, Regression},
		{"bw", steady, []float64{109, 110, 111}, Repeats, Improvement},
		{"lat", steady, []float64{89, 90, 91}, Repeats, Improvement},
		{"bw", steady, []float64{89, 90, 91}, Repeats, Regression},
		{"lat", steady, []float64{102, 103, 102}, Repeats, OK}, // real, but small
		{"lat", steady, []float64{90, 140, 120}, Repeats, Inconclusive},
		{"bw", steady, []float64{80, 100, 125}, Repeats, Inconclusive},
		{"lat", []float64{7, 7}, []float64{7, 7}, Repeats, OK},
		{"lat", steady, []float64{110}, RepeatsOnce, Regression},
		{"lat", []float64{100}, []float64{90, 140, 120}, RepeatsOnce, Inconclusive},
		{"lat", []float64{100}, []float64{105}, Unknown, OK},
		{"lat", []float64{100}, []float64{105.1}, Unknown, Regression},
		{"bw", []float64{100}, []float64{95}, Unknown, OK},
		{"lat", []float64{1e-300}, []float64{1e300}, Unknown, Regression},
	} {
		r := atFive(runs(c.test, 8, c.before...), runs(c.test, 8, c.after...))
		got := r.Changes[0]
		err := r.WriteJSON(new(strings.Builder))
		if err != nil || got.Basis != c.basis || got.Verdict != c.verdict || (got.Interval == nil) != (c.basis == Unknown) {
			t.Errorf("%+v gives %+v, %v", c, got, err)
		}
	}
}

// The logarithms are 1, 2, 3 and 2, 3, 4, so the standard error is √(2/3). At four degrees
// of freedom the tables give t as 2.7764, and at two as 4.3027.
func TestIntervalsAgreeWithTheTables(t *testing.T) {
	e := math.Exp
	for margin, after := range map[float64][]float64{
		2.7764 * math.Sqrt(2.0/3): {e(2), e(3), e(4)},
		4.3027 * math.Sqrt(4.0/3): {e(3)},
	} {
		c := atFive(runs("lat", 8, e(1), e(2), e(3)), runs("lat", 8, after...)).Changes[0]
		for i, want := range []float64{1 - margin, 1 + margin} {
			if got := math.Log1p(c.Interval[i] / 100); math.Abs(got-want) > 1e-3 {
				t.Errorf("%s: end %d is %v, want %v", c.Basis, i, got, want)
			}
		}
	}
}

func TestSlicesStandInOnlyForWhatTheyMeasure(t *testing.T) {
	before := file("a", sliced(runs("lat", 8, 100), 99, 100, 101, 100))
	for _, c := range []struct {
		rates   []float64
		metric  results.Metric
		basis   Basis
		verdict Verdict
	}{
		{[]float64{99, 100, 101, 100}, results.Mean, Slices, Regression},
		{[]float64{70, 70, 130, 130, 100, 100, 100, 100}, results.Mean, Slices, Inconclusive},
		{[]float64{99, 100, 101, 100}, results.P99, Unknown, Regression},
		{[]float64{99, 100, 101}, results.Mean, Unknown, Regression},
		{[]float64{0, 100, 101, 100}, results.Mean, Unknown, Regression},
	} {
		options := Options{Threshold: 5, Metric: &c.metric}
		got := Files(before, file("b", sliced(runs("lat", 8, 110), c.rates...)), options).Changes[0]
		if got.Basis != c.basis || got.Verdict != c.verdict {
			t.Errorf("%v of %s gives %s from %s", c.rates, c.metric.Name, got.Verdict, got.Basis)
		}
	}
}

// Each trial compares two sweeps, whose runs vary by some percent. The first cases of the
// second sweep are slower by a factor.
func TestRatesOfFalseAlarmsAndOfDetection(t *testing.T) {
	if testing.Short() {
		t.Skip("it is thousands of comparisons")
	}
	const trials = 400
	for _, c := range []struct {
		cases, oldRuns, newRuns int
		noise                   float64
		slowed                  int
		factor                  float64
		least, most             float64 // the share of trials with a regression
	}{
		{1, 5, 5, 20, 0, 1, 0.005, 0.045},
		{24, 2, 2, 20, 0, 1, 0, 0.045},
		{24, 5, 5, 20, 0, 1, 0.005, 0.045},
		{24, 5, 1, 20, 0, 1, 0.005, 0.045},
		{24, 5, 5, 3, 0, 1, 0, 0.045},
		{24, 5, 5, 1, 24, 1.02, 0, 0.01}, // real, but under the threshold
		{1, 5, 5, 3, 1, 1.1, 0.95, 1},
		{24, 5, 5, 3, 1, 1.1, 0.5, 1},
		{24, 5, 5, 3, 1, 1.2, 0.97, 1},
		{24, 10, 10, 3, 1, 1.1, 0.97, 1},
		{24, 3, 3, 3, 24, 1.1, 0.95, 1},
	} {
		random := rand.New(rand.NewPCG(1, 2))
		sweep := func(repeats int, factor float64) (all []results.Result) {
			for size := range c.cases {
				if size == c.slowed {
					factor = 1
				}
				for range repeats {
					all = append(all, runs("lat", size, factor*math.Exp(random.NormFloat64()*c.noise/100))...)
				}
			}
			return all
		}
		var alarms, covered float64
		for range trials {
			r := atFive(sweep(c.oldRuns, 1), sweep(c.newRuns, c.factor))
			alarms += float64(min(r.Count(Regression), 1)) / trials
			if truth, i := 100*(c.factor-1), r.Changes[0].Interval; i[0] <= truth && truth <= i[1] {
				covered += 1.0 / trials
			}
		}
		t.Logf("%+v: a regression in %.1f%%, and the truth in %.1f%% of intervals", c, 100*alarms, 100*covered)
		if alarms < c.least || alarms > c.most+1e-9 || covered < 0.92 || covered > 0.99 {
			t.Fail()
		}
	}
}

func TestTheReportNamesAllThatItLeftOut(t *testing.T) {
	cut, blank, other := runs("lat", 16, 1, 900), runs("bw", 4, 0), runs("bw", 8, 50)
	cut[0].Interrupted, cut[1].Interrupted, cut[1].Size, other[0].Protocol = true, true, 8, "rendezvous"
	before := file("a.json", runs("lat", 8, 9.9, 10, 10.1), runs("lat", 16, 1), runs("lat", 32, 1), runs("lat", 64, 1),
		runs("bw", 0, 5e6), runs("bw", 4, 1), sliced(runs("bw", 8, 100), 99, 100, 101, 100))
	after := file("b.json", runs("lat", 8, 9.9, 10, 10.1), cut, runs("new_lat", 8, 1), runs("bw", 0, 6e6), blank,
		sliced(other, 49, 50, 51, 50))
	before.Machine = results.Machine{Host: "one", CPU: "same"}
	before.Config = results.Settings{Peer: "far:1", Version: "v1"}
	after.Machine = results.Machine{Host: "two", CPU: "same"}
	after.Config = results.Settings{Peer: "far:2", CPUs: []int{1}}
	var text strings.Builder
	const want = `old: a.json, one, weft v1
new: b.json, two

The machines or their settings differ, which may be what moved the figures:
  Host: one → two
  Pinned to CPUs: none → [1]

lat over shm: mean latency in µs
    size         old         new   change        95% interval    runs  verdict
     8 B       10.00       10.00    +0.0%      -2.2% to +2.3%     3/3  ok

bw over shm: message rate in messages/s
    size         old         new   change        95% interval    runs  verdict
     0 B   5,000,000   6,000,000   +20.0%             unknown?    1/1  improvement

bw over shm: bandwidth in MiB/s
    size         old         new   change        95% interval    runs  verdict
     8 B         100        50.0   -50.0%    -51.2% to -48.8%*    1/1  REGRESSION (eager → rendezvous)

Missing from the new file, which is a REGRESSION:
  lat over shm: interrupted in the new file: 16 B
  lat over shm: the new run ended before it: 32 B, 64 B
  bw over shm: no bandwidth in the new file: 4 B

Left out:
  lat over shm: interrupted in the new file (1 of 4 runs): 8 B
  new_lat over shm: only in the new file: 8 B

* From the variation within single runs. Runs differ by more than that, so the interval
  is too narrow and the verdict too sure. Measure both sides with --repeat 5.
? The uncertainty is unknown, so the verdict takes the two figures as exact.
  With weft perf, measure both sides with --repeat 5.
3 cases at a threshold of 5%: 1 regression, 1 improvement, 0 inconclusive, 1 ok.
REGRESSION: the new file lacks 4 cases of the old one. If that is meant, give --allow-missing.
`
	err := Files(before, after, Options{Threshold: 5}).WriteText(&text, quantity.Mebibytes)
	if err != nil || text.String() != want {
		t.Errorf("%v, and the report is\n%s", err, &text)
	}
}

func TestNoControlCharacterReachesATerminal(t *testing.T) {
	const hostile = "\x1b]0;x\a\r\x7f\u009b\u202e"
	var files [2]File
	for i, mark := range []string{hostile, hostile + "2"} {
		r := runs(hostile, 8+i, 1, 1)
		r[0].Size, r[0].Protocol, r[0].Rails = 1, mark, []results.Rail{{Name: mark}}
		r[1].Label, r[1].Options = mark, []string{mark}
		files[i] = file(mark, r)
		files[i].Machine = results.Machine{Host: mark, RDMA: []results.RDMADevice{{Name: mark, Firmware: mark}}}
		files[i].Config = results.Settings{Version: mark, Peer: mark}
	}
	r := Files(files[0], files[1], Options{})
	var text, object strings.Builder
	if r.WriteText(&text, quantity.Mebibytes) != nil || r.WriteJSON(&object) != nil ||
		!json.Valid([]byte(object.String())) || len(r.Changes) != 1 {
		t.Fatalf("the reports are\n%s\n%s", &text, &object)
	}
	all := text.String() + object.String()
	if strings.ContainsFunc(all, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
		t.Errorf("%q", all)
	}
}
