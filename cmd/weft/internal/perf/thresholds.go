package perf

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Thresholds is what a result must reach to pass. A field that is zero does not apply.
type Thresholds struct {
	Bandwidth float64 // This is the least bandwidth, in MiB/s.
	Rate      float64 // This is the least rate, in messages a second.
	Latency   float64 // This is the greatest mean latency, in microseconds.
	P99       float64 // This is the greatest 99th percentile, in microseconds.

	// A miss is told in the unit in which its threshold was typed, or else in that of the field.
	BandwidthUnit, RateUnit, LatencyUnit, P99Unit quantity.Typed
}

// Misses describes each threshold that r does not reach. A figure that was not measured misses its
// threshold.
func (f Thresholds) Misses(r results.Result) (misses []string) {
	if len(f.RateUnit.Name) == 1 { // It is only a prefix, as in 5M.
		f.RateUnit.Name += " messages/s"
	}
	for _, c := range []struct {
		limit
		got *float64
	}{
		{limit{"bandwidth", "--min-bandwidth", f.Bandwidth, false, orBase(f.BandwidthUnit, "MiB/s")}, r.Bandwidth},
		{limit{"rate", "--min-rate", f.Rate, false, orBase(f.RateUnit, "messages/s")}, r.Rate},
		{limit{"mean latency", "--max-latency", f.Latency, true, orBase(f.LatencyUnit, "µs")}, r.Latency.Mean},
		{limit{"p99 latency", "--max-p99", f.P99, true, orBase(f.P99Unit, "µs")}, r.Latency.P99},
	} {
		if c.bound != 0 && !c.isMetBy(c.got) {
			misses = append(misses, c.describeMiss(c.got))
		}
	}
	return misses
}

func orBase(typed quantity.Typed, base string) quantity.Typed {
	if typed.Name == "" {
		return quantity.Typed{Name: base, One: 1}
	}
	return typed
}

// limit is one of the thresholds.
type limit struct {
	figure, flag string
	bound        float64
	ceiling      bool
	unit         quantity.Typed
}

func (l limit) isMetBy(got *float64) bool {
	if got == nil {
		return false
	}
	if l.ceiling {
		return *got <= l.bound
	}
	return *got >= l.bound
}

// The significant digits of a figure in a message. The most are fewer than a float64 has, so that a bound which
// has been converted to the base unit and back reads as it was typed.
const (
	fewestDigits = 4
	mostDigits   = 13
)

func (l limit) describeMiss(got *float64) string {
	bound := l.text(l.bound, mostDigits)
	if got == nil {
		return fmt.Sprintf("the %s was not measured, and %s is %s", l.figure, l.flag, bound)
	}
	digits := fewestDigits
	for digits < mostDigits && l.text(*got, digits) == l.text(l.bound, digits) { // Rounding would hide the miss.
		digits++
	}
	return fmt.Sprintf("the %s is %s, and %s is %s", l.figure, l.text(*got, digits), l.flag, bound)
}

// text gives a value in the limit's unit, rounded to that many significant digits.
func (l limit) text(value float64, digits int) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value/l.unit.One, 'g', digits, 64), 64)
	_, fraction, _ := strings.Cut(strconv.FormatFloat(rounded, 'f', -1, 64), ".")
	return results.Grouped(rounded, len(fraction)) + " " + l.unit.Name
}
