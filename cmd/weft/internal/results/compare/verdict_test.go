package compare

import (
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// says requires a report's verdict, and phrases in its text.
func says(t *testing.T, r Report, regressed bool, phrases ...string) {
	t.Helper()
	var text strings.Builder
	err := r.WriteText(&text, quantity.Mebibytes)
	lacks := func(phrase string) bool { return !strings.Contains(text.String(), phrase) }
	if err != nil || r.Regressed != regressed || slices.ContainsFunc(phrases, lacks) {
		t.Errorf("want regressed to be %v, and %q, in (%v)\n%s", regressed, phrases, err, &text)
	}
}

// noisySweep has 20 sizes, whose repeats differ by so much that no size shows a change by itself.
func noisySweep(test string, factor func(size int) float64, noise ...float64) (all []results.Result) {
	for size := range 20 {
		for _, n := range noise {
			all = append(all, runs(test, 1<<size, 100*n*factor(size))...)
		}
	}
	return all
}

func TestASweepThatIsSlowerAtEverySizeHasRegressed(t *testing.T) {
	same := func(int) float64 { return 1 }
	slower := func(size int) float64 { return 1.13 + 0.49*float64(size)/19 }
	for _, noise := range [][]float64{{0.7, 1.4}, {0.6, 1, 1.6}, {0.5, 0.8, 1, 1.3, 2}} {
		before, after := noisySweep("lat", same, noise...), noisySweep("lat", slower, noise...)
		says(t, atFive(before, after), true, "lat over shm: 20 of 20 cases are 13% to 62% worse", "20 regressions")
		says(t, Files(file("a", before), file("b", after), Options{Threshold: 70}), false)
		says(t, atFive(after, before), false)

		// A higher figure is better in a stream.
		before, after = noisySweep("bw", slower, noise...), noisySweep("bw", same, noise...)
		says(t, atFive(before, after), true, "bw over shm: 20 of 20 cases are 12% to 38% worse")
		says(t, atFive(after, before), false)
	}
	mixed := func(size int) float64 { return []float64{0.8, 1.3}[size%2] }
	says(t, atFive(noisySweep("lat", same, 0.7, 1.4), noisySweep("lat", mixed, 0.7, 1.4)), false, "20 inconclusive")
}

func TestAPathThatIsSlowerInEveryTestHasRegressed(t *testing.T) {
	var before, after []results.Result
	for i := range 12 {
		test := strings.Repeat("x", i) + "lat"
		before, after = append(before, runs(test, 8, 70, 140)...), append(after, runs(test, 8, 91, 182)...)
	}
	says(t, atFive(before, after), true, "the path over shm: 12 of 12 cases are 30% to 30% worse")
}

func TestALostCaseIsARegressionAndOneNotAskedForIsNone(t *testing.T) {
	changed := func(r []results.Result, change func(*results.Result)) []results.Result {
		change(&r[0])
		return r
	}
	over := func(transport string, r []results.Result) []results.Result {
		return changed(r, func(r *results.Result) { r.Transport = transport })
	}
	lat, bw, large := runs("lat", 8, 1), runs("bw", 8, 1), runs("bw", 64, 1)
	verbsLat, verbsBW := over("verbs", runs("lat", 8, 1)), over("verbs", runs("bw", 8, 1))
	onGPU := changed(runs("bw", 8, 1), func(r *results.Result) { r.RecvMemory = "cuda" })
	cut := changed(runs("bw", 64, 1), func(r *results.Result) { r.Interrupted = true })
	before := file("a", lat, bw, large, verbsLat, verbsBW, onGPU)
	before.Config.Command = strings.Fields("weft perf --spawn --save old.json --repeat 3")
	const same, narrower = "./weft perf --json --spawn --save=new.json", "weft perf --spawn -s 8"
	for _, c := range []struct {
		after            File
		command, failure string
		lost             bool
		want             string
	}{
		{file("b", lat, bw, large, onGPU), narrower, "", true, "no case of the path over verbs"},
		{file("b", lat, bw, large, verbsLat, verbsBW), narrower, "", true, "the path over shm with GPU memory"},
		{file("b", over("tcp", runs("lat", 8, 1))), narrower, "", true, "lat over verbs: in the new file it ran over tcp"},
		{file("b", lat, bw, verbsLat, verbsBW, onGPU), same, "", true, "the same command no longer gives it: 64 B"},
		{file("b", lat, bw, verbsLat, verbsBW, onGPU), narrower, "it broke", true, "the new run ended before it: 64 B"},
		{file("b", before.Results), same, "wrong bytes", true, "the new run ended early: wrong bytes"},
		{file("b", lat, bw, cut, verbsLat, verbsBW, onGPU), same, "", true, "interrupted in the new file: 64 B"},
		{file("b", lat, bw, runs("bw", 64, 0), verbsLat, verbsBW, onGPU), same, "", true, "no bandwidth in the new file"},
		{file("b", lat, bw, verbsLat, verbsBW, onGPU), narrower, "", false, "only in the old file: 64 B"},
		{file("b", before.Results, runs("bw", 99, 1)), same, "", false, "only in the new file: 99 B"},
	} {
		c.after.Config.Command, c.after.Failure = strings.Fields(c.command), c.failure
		says(t, Files(before, c.after, Options{Threshold: 5}), c.lost, c.want)
		says(t, Files(before, c.after, Options{Threshold: 5, AllowMissing: true}), false)
	}
}
