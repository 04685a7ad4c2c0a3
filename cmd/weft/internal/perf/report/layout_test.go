package report

import (
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Two threads each send 1,000 messages of 1 MiB in their first second, and 4,000 in the next.
func TestFinalCSVRowOfThreads(t *testing.T) {
	const header = "iterations,50.0_percentile_lat,avg_lat,overall_lat,"
	for _, c := range []struct {
		style         LayoutStyle
		header, final string
	}{
		{LayoutStyle{}, "avg_bw,overall_bw", "5000,300.000,250.000,400.000,8000.00,5000.00,8000,5000"},
		{LayoutStyle{Gigabits: true}, "avg_bw_gbps,overall_bw_gbps", "5000,300.000,250.000,400.000,67.11,41.94,8000,5000"},
		{LayoutStyle{ShortCSV: true}, "avg_bw,overall_bw", "5000,400.000,5000.00,5000"},
	} {
		var text strings.Builder
		c.style.CSV = true
		l := NewLayout(&text, c.style)
		l.Started(perf.Case{Test: "tag_bw", Size: 1 << 20, Threads: 2})
		for thread := range 2 {
			l.Reading(perf.Reading{Thread: thread, Iterations: 1000, Elapsed: time.Second})
		}
		l.Add(results.Result{
			Iterations: 10000, Seconds: 2, Rate: new(5000.0), Bandwidth: new(5000.0),
			Latency: results.Latency{Mean: new(400.0), P50: new(300.0)},
		})
		lines := strings.Split(text.String(), "\n")
		if lines[0] != header+c.header+",avg_mr,overall_mr" || lines[3] != c.final {
			t.Errorf("with %+v it printed\n%s", c.style, &text)
		}
	}
}
