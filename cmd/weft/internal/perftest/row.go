package perftest

import (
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

	cpu         float64 // CPU use, in percent of one core for each thread.
	lost        int64
	interrupted bool
}

// bandwidth converts a rate of messages to the unit of the rows.
func (s *Settings) bandwidth(size int, rate float64) float64 {
	if s.Gigabits {
		return rate * float64(size) * 8 / 1e9
	}
	return rate * float64(size) / (1 << 20)
}

func (s *Settings) figures(r row) figures {
	return figures{
		size: uint64(r.size), iterations: uint64(r.iterations),
		peak: s.bandwidth(r.size, r.peak), average: s.bandwidth(r.size, r.rate), mpps: r.rate / 1e6,
	}
}

// row converts the peer's figures to a row. It goes by their message rate, because the peer's unit of
// bandwidth may differ from this end's.
func (f figures) row(size int) (row, error) {
	if f.size != uint64(size) {
		return row{}, otherSize(size, f.size)
	}
	r := row{size: size, iterations: int64(f.iterations), rate: f.mpps * 1e6}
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
	for i := range r.slices {
		r.slices[i] *= 1 + theirs.rate/max(r.rate, 1e-9)
	}
	if r.peak > 0 {
		r.peak += max(theirs.peak, theirs.rate)
	}
	r.rate += theirs.rate
}

// missedFloor checks -w and -y.
func (s *Settings) missedFloor(r row) error {
	if got := s.bandwidth(r.size, r.rate); got < s.MinBandwidth {
		return fmt.Errorf("at %d bytes the bandwidth is %.2f %s, below the limit (-w) of %g",
			r.size, got, s.unit(), s.MinBandwidth)
	}
	if got := r.rate / 1e6; got < s.MinRate {
		return fmt.Errorf("at %d bytes the message rate is %.6f Mpps, below the limit (-y) of %g", r.size, got, s.MinRate)
	}
	return nil
}
