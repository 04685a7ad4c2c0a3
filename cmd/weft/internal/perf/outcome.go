package perf

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// ErrInterrupted means that a signal stopped the run, on either side.
var ErrInterrupted = errors.New("interrupted")

// EncryptedOption is listed among a result's options if its path is encrypted.
const EncryptedOption = "encrypted"

// Reading is how far one thread has come since its run began.
type Reading struct {
	Thread     int
	Iterations int64
	Elapsed    time.Duration
	Percentile float64 // This is the case's percentile of the time for a message, in microseconds.
}

// Thresholds is what a result must reach to pass. A field that is zero does not apply.
type Thresholds struct {
	Bandwidth float64 // This is the least bandwidth, in MiB/s.
	Rate      float64 // This is the least rate, in messages a second.
	Latency   float64 // This is the greatest mean latency, in microseconds.
	P99       float64 // This is the greatest 99th percentile, in microseconds.
}

// Misses describes each threshold that r does not reach. A figure that was not measured misses its
// threshold.
func (f Thresholds) Misses(r results.Result) (misses []string) {
	for _, c := range []struct {
		name, unit, flag string
		got              *float64
		bound            float64
		most             bool
	}{
		{"bandwidth", "MiB/s", "--min-bandwidth", r.Bandwidth, f.Bandwidth, false},
		{"rate", "messages/s", "--min-rate", r.Rate, f.Rate, false},
		{"mean latency", "µs", "--max-latency", r.Latency.Mean, f.Latency, true},
		{"p99 latency", "µs", "--max-p99", r.Latency.P99, f.P99, true},
	} {
		switch {
		case c.bound == 0:
		case c.got == nil:
			const format = "the %s was not measured, and %s is %s %s"
			misses = append(misses, fmt.Sprintf(format, c.name, c.flag, results.Figure(c.bound), c.unit))
		case c.most && *c.got > c.bound || !c.most && *c.got < c.bound:
			got, bound := results.Figure(*c.got), results.Figure(c.bound)
			if got == bound { // Rounding would hide the miss.
				got, bound = strconv.FormatFloat(*c.got, 'f', -1, 64), strconv.FormatFloat(c.bound, 'f', -1, 64)
			}
			misses = append(misses, fmt.Sprintf("the %s is %s %s, and %s is %s %[3]s", c.name, got, c.unit, c.flag, bound))
		}
	}
	return misses
}
