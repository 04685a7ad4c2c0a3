package perftest

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// row is one line of results.
type row struct {
	size       int
	iterations int64
	elapsed    time.Duration // It is 0 in a row that the peer has measured.

	rate, peak float64 // In messages per second. A peak that was not measured is 0.
	slices     []float64
	timings    *timings // It is set only in a latency test.

	// With -b, halves has this end's row and the peer's, and meanSize the mean size of the messages of both.
	halves   *[2]row
	meanSize float64

	firstPort float64  // The share of the messages that the first port has carried.
	missed    []string // The floors that the row is below.

	cpu         float64 // CPU use, in percent of one core for each thread.
	lost        int64
	interrupted bool
}

// bytes converts a rate of the row's messages to one of bytes.
func (r row) bytes(rate float64) float64 { return rate * cmp.Or(r.meanSize, float64(r.size)) }

// inUnit converts bytes per second to Gb/s, or else to units of 2^20 bytes a second.
func inUnit(bytes float64, gigabits bool) float64 {
	if gigabits {
		return bytes * 8 / 1e9
	}
	return bytes / (1 << 20)
}

func (s *Settings) figures(r row) figures {
	f := figures{
		size: uint64(r.size), iterations: uint64(r.iterations), mpps: r.rate / 1e6, perPort: s.ReportPerPort,
		peak: inUnit(r.bytes(r.peak), s.Gigabits), average: inUnit(r.bytes(r.rate), s.Gigabits),
	}
	second := 1 - r.firstPort
	f.ports = [...]float64{f.average * r.firstPort, f.mpps * r.firstPort, f.average * second, f.mpps * second}
	return f
}

// unit finds the unit of the figures from their size and rate. If neither unit fits, they are no measurement.
func (f figures) unit() (gigabits, measured bool) {
	for _, gigabits := range [...]bool{false, true} {
		want := inUnit(float64(f.size)*f.mpps*1e6, gigabits)
		if f.size <= MaxSize && want > 0 && math.Abs(f.average/want-1) < 0.01 {
			return gigabits, true
		}
	}
	return false, false
}

// row converts the peer's figures to a row. It goes by their message rate, because the peer's unit of
// bandwidth may differ from this end's.
func (f figures) row(size int) (row, error) {
	if f.size != uint64(size) {
		return row{}, otherSize(size, f.size)
	}
	r := row{size: size, iterations: int64(f.iterations), rate: f.mpps * 1e6}
	if share := f.ports[1] / f.mpps; share >= 0 && share <= 1 {
		r.firstPort = share
	}
	if f.average > 0 {
		r.peak = r.rate * f.peak / f.average
	}
	if !(r.iterations >= 0 && r.rate >= 0 && r.peak >= 0 && r.rate+r.peak < math.MaxInt64) {
		return row{}, fmt.Errorf("the peer's results make no sense: %d iterations at %g Mpps, with a peak of %g",
			f.iterations, f.mpps, f.peak)
	}
	return r, nil
}

// add makes r the total of both directions.
func (r *row) add(theirs row) {
	r.halves = &[2]row{*r, theirs}
	if total := r.rate + theirs.rate; total > 0 {
		r.firstPort = (r.firstPort*r.rate + theirs.firstPort*theirs.rate) / total
		r.meanSize = (r.bytes(r.rate) + theirs.bytes(theirs.rate)) / total
	}
	for i := range r.slices {
		r.slices[i] *= 1 + theirs.rate/max(r.rate, 1e-9)
	}
	if r.peak > 0 {
		r.peak += max(theirs.peak, theirs.rate)
	}
	r.rate += theirs.rate
}
