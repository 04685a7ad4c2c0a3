package results

import "time"

// storedPercentiles lists the percentiles of a distribution, other than 0 and 100, in parts per million.
var storedPercentiles = [...]int64{
	10_000, 50_000, 100_000, 250_000, 500_000, 750_000, 800_000,
	900_000, 950_000, 980_000, 990_000, 995_000, 998_000, 999_000, 999_500, 999_800,
	999_900, 999_950, 999_980, 999_990, 999_995, 999_998, 999_999,
}

// Quantiles returns a Distribution, from 0 to 100 percent. It leaves out each percentile
// that has less than one sample beyond it, and is nil if there are no samples.
func Quantiles(at func(percent float64) (micros float64), samples int64) []Quantile {
	if samples <= 0 {
		return nil
	}
	const million = 1_000_000
	quantiles := []Quantile{{0, at(0)}}
	for _, parts := range storedPercentiles {
		if min(samples, million)*min(parts, million-parts) >= million {
			percent := float64(parts) / (million / 100)
			quantiles = append(quantiles, Quantile{percent, at(percent)})
		}
	}
	return append(quantiles, Quantile{100, at(100)})
}

// Slicer computes Result.Slices for a run of any length, in fixed memory. The zero value is ready to use. It
// is not safe for concurrent use.
type Slicer struct {
	// marks holds n notes. They are at least gap apart, except for the last, which is always the latest note.
	// When the array is full, every other mark is dropped and gap grows.
	marks [16 * MaxSlices]mark
	n     int
	gap   time.Duration
}

type mark struct {
	elapsed  time.Duration
	messages int64
}

// fromEnd returns the mark that is i places before the last, or the start of the run if there is none.
func (s *Slicer) fromEnd(i int) mark {
	if i >= s.n {
		return mark{}
	}
	return s.marks[s.n-1-i]
}

// Note records the totals since the run began. Call it about every 10 ms, and at the
// end. It does not allocate.
func (s *Slicer) Note(elapsed time.Duration, messages int64) {
	last := s.fromEnd(0)
	switch {
	case elapsed <= 0 || elapsed < last.elapsed:
		return
	case elapsed == last.elapsed || last.elapsed-s.fromEnd(1).elapsed < s.gap:
		s.n--
	case s.n == len(s.marks):
		s.n /= 2
		for i := range s.n {
			s.marks[i] = s.marks[2*i+1]
		}
		s.gap = last.elapsed / time.Duration(s.n)
	}
	s.marks[s.n] = mark{elapsed, messages}
	s.n++
}

// Rates returns the messages per second in up to MaxSlices parts of the run, of about equal
// time. Each part ends at a note, since interpolating would make the run look steadier
// than it was. So a short run has fewer parts, and one with no notes has none.
func (s *Slicer) Rates() []float64 {
	if s.n == 0 {
		return nil
	}
	marksEach := (s.n + MaxSlices - 1) / MaxSlices
	parts, end := s.n/marksEach, s.fromEnd(0)
	length := end.elapsed / time.Duration(parts)
	var rates []float64
	var from mark
	cut := func(to mark) {
		rates, from = append(rates, float64(to.messages-from.messages)/(to.elapsed-from.elapsed).Seconds()), to
	}
	for part, i := 1, 0; part < parts; part++ {
		due := length * time.Duration(part)
		for i+1 < s.n && (s.marks[i+1].elapsed-due).Abs() < (s.marks[i].elapsed-due).Abs() {
			i++
		}
		if to := s.marks[i]; min(to.elapsed-from.elapsed, end.elapsed-to.elapsed) > length/2 {
			cut(to)
		}
	}
	cut(end)
	return rates
}
