package loops

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

func TestPeakIsTheFastestSpanThatThePathCarried(t *testing.T) {
	const step, mean = 10 * time.Millisecond, 900
	for name, c := range map[string]struct {
		posted func(step int64) int64 // This many messages are posted in each step of one second.
		want   float64
	}{
		"steady":                       {func(int64) int64 { return 10 }, 1000},
		"faster for 0.3 s":             {func(i int64) int64 { return 10 + 20*isIn(i, 40, 70) }, 3000},
		"buffers that fill at first":   {func(i int64) int64 { return 10 + 5000*isIn(i, 0, 1) }, 1000},
		"one window that ends at once": {func(i int64) int64 { return 8 * isIn(i, 50, 51) }, mean},
	} {
		p := newPeakMeter(perf.Plan{Case: perf.Case{Window: 8, Threads: 1}}, 1)
		var messages int64
		for i := range int64(100) {
			messages += c.posted(i)
			p.note(time.Duration(i+1)*step, messages)
		}
		r := results.Result{Rate: new(float64(mean)), Bandwidth: new(2.0 * mean)}
		p.addTo(&r)
		if math.Abs(*r.PeakRate-c.want) > 1e-6 || math.Abs(*r.PeakBandwidth-2*c.want) > 1e-6 {
			t.Errorf("%s: the peak is %v, with a bandwidth of %v, want %v", name, *r.PeakRate, *r.PeakBandwidth, c.want)
		}
	}
}

// Each of 100 threads on one core has 10 messages that it has not yet counted, until all end together.
func TestThreadsThatTakeTurnsShowNoFalsePeak(t *testing.T) {
	p := newPeakMeter(perf.Plan{Case: perf.Case{Window: 1, Threads: 100}}, 1)
	for i := range int64(3000) {
		p.note(time.Duration(i)*10*time.Millisecond, 10*i)
	}
	p.note(30*time.Second, 31000)
	if p.best < 1000 || p.best > 1101 {
		t.Errorf("1,000 messages a second have a peak of %v", p.best)
	}
}

func isIn(i, from, to int64) int64 {
	if i >= from && i < to {
		return 1
	}
	return 0
}

func TestEachSidesCPUUseIsOverItsOwnTime(t *testing.T) {
	server := CPUClock{Used: 3 * time.Second, At: 14 * time.Second}
	g := &Group{ServerClock: func(context.Context) (CPUClock, error) { return server, nil }}
	before := cpuClocks{ReadCPUClock(), CPUClock{Used: time.Second, At: 10 * time.Second}}
	before.client.At -= 1000 * time.Hour
	before.client.Used -= 2500 * time.Hour
	var r results.Result
	err := g.addCPU(t.Context(), &r, before)
	if err != nil || math.Abs(r.CPUUse.Client-250) > 0.1 || *r.CPUUse.Server != 50 {
		t.Fatalf("%+v, %v", r.CPUUse, err)
	}
	server.At = before.server.At // JSON could not hold the share that this gives.
	if g.addCPU(t.Context(), &r, before) == nil {
		t.Error("it took a clock that had stood still")
	}
}
