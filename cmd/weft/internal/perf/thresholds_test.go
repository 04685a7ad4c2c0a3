package perf

import (
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

func TestAMissIsToldInTheUnitTyped(t *testing.T) {
	r := results.Result{Bandwidth: new(11920.9), Rate: new(3.21e6), Latency: results.Latency{Mean: new(1.25)}}
	for typed, want := range map[string]string{
		"bandwidth 390Gb/s":     "the bandwidth is 100 Gb/s, and --min-bandwidth is 390 Gb/s",
		"bandwidth 100Gbit/s":   "the bandwidth is 99.9998 Gbit/s, and --min-bandwidth is 100 Gbit/s",
		"bandwidth 12.345GB/s":  "the bandwidth is 11.64 GB/s, and --min-bandwidth is 12.345 GB/s",
		"bandwidth 20000":       "the bandwidth is 11,920 MiB/s, and --min-bandwidth is 20,000 MiB/s",
		"bandwidth 99.99Gbit/s": "",
		"rate 5M":               "the rate is 3.21 M messages/s, and --min-rate is 5 M messages/s",
		"rate 3.3Mpps":          "the rate is 3.21 Mpps, and --min-rate is 3.3 Mpps",
		"latency 800ns":         "the mean latency is 1,250 ns, and --max-latency is 800 ns",
		"latency 1.25":          "",
		"p99 0.3ms":             "the p99 latency was not measured, and --max-p99 is 0.3 ms",
	} {
		var f Thresholds
		var err error
		switch figure, text, _ := strings.Cut(typed, " "); figure {
		case "bandwidth":
			f.Bandwidth, f.BandwidthUnit, err = quantity.ParseTyped(text, quantity.ParseBandwidth)
		case "rate":
			f.Rate, f.RateUnit, err = quantity.ParseTyped(text, quantity.ParseRate)
		case "latency":
			f.Latency, f.LatencyUnit, err = quantity.ParseTyped(text, quantity.ParseLatency)
		default:
			f.P99, f.P99Unit, err = quantity.ParseTyped(text, quantity.ParseLatency)
		}
		if got := strings.Join(f.Misses(r), "; "); got != want || err != nil {
			t.Errorf("%s: got %q and %v, want %q", typed, got, err, want)
		}
	}
}
