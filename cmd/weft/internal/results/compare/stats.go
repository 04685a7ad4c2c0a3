package compare

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/mathext"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Confidence is that of every interval.
const Confidence = 0.95

// Basis is where an uncertainty comes from.
type Basis string

// The bases, best first.
const (
	Repeats     Basis = "repeats"             // the spread of the runs in each file
	RepeatsOnce Basis = "repeats in one file" // the other file's single run is taken to vary as much
	Slices      Basis = "slices"              // the spread within single runs, which understates that between them
	Unknown     Basis = "unknown"
)

const (
	// resolution is the least spread that is believed. Percentiles have three digits,
	// so runs can agree exactly by chance.
	resolution = 0.001

	// Neighbouring slices are alike, and so count for less than independent samples.
	// Merged into this many batches, they are nearer to that. Fewer slices say nothing.
	batches = 4
)

// sample is measurements of one figure, as logarithms, since noise and change are both
// in proportion to it.
type sample struct{ mean, variance, n float64 }

func sampleOf(values []float64) sample {
	s := sample{n: float64(len(values))}
	for _, v := range values {
		s.mean += math.Log(v) / s.n
	}
	for _, v := range values {
		d := math.Log(v) - s.mean
		s.variance += d * d / max(s.n-1, 1)
	}
	s.variance = max(s.variance, resolution*resolution)
	return s
}

// withinRun is the sample of a run's batches of slices, if it has one.
func withinRun(r results.Result) (s sample, ok bool) {
	if len(r.Slices) < batches {
		return s, false
	}
	var means [batches]float64
	for i := range means {
		part := r.Slices[i*len(r.Slices)/batches : (i+1)*len(r.Slices)/batches]
		for _, rate := range part {
			means[i] += rate / float64(len(part))
		}
	}
	return sampleOf(means[:]), slices.Min(means[:]) > 0
}

// estimate is the logarithm of the ratio of a new figure to an old one.
type estimate struct {
	shift          float64
	basis          Basis
	stderr, degree float64 // with its degrees of freedom; not set if the basis is Unknown
}

// estimateOf compares runs, all of which have the metric above zero.
func estimateOf(before, after results.Case, m results.Metric) estimate {
	a, b := sampleOf(before.Values(m.Of)), sampleOf(after.Values(m.Of))
	e := estimate{shift: b.mean - a.mean, basis: Unknown}
	switch {
	case a.n > 1 && b.n > 1:
		e.basis = Repeats
		e.stderr, e.degree = welch(a, b)
	case a.n > 1 || b.n > 1:
		if b.n > 1 {
			a = b
		}
		e.basis, e.stderr, e.degree = RepeatsOnce, math.Sqrt(a.variance*(1+1/a.n)), a.n-1
	case m.Sliced:
		a, hasA := withinRun(before[0])
		if b, hasB := withinRun(after[0]); hasA && hasB {
			e.basis = Slices
			e.stderr, e.degree = welch(a, b)
		}
	}
	return e
}

// welch returns the standard error of the difference of two means, and its degrees of freedom.
func welch(a, b sample) (stderr, degree float64) {
	va, vb := a.variance/a.n, b.variance/b.n
	return math.Sqrt(va + vb), (va + vb) * (va + vb) / (va*va/(a.n-1) + vb*vb/(b.n-1))
}

// margin is half the width of the interval around shift, from Student's t.
func (e estimate) margin() float64 {
	x := mathext.InvRegIncBeta(e.degree/2, 0.5, 1-Confidence)
	return e.stderr * math.Sqrt(e.degree*(1-x)/x)
}

// chance is how often noise alone would give a shift so large, either way.
func (e estimate) chance() float64 {
	t := e.shift / e.stderr
	return mathext.RegIncBeta(e.degree/2, 0.5, e.degree/(e.degree+t*t))
}

// cutoff returns the greatest of the chances that still counts as a real change. At 5% each,
// most sweeps would show one where nothing changed. Benjamini and Hochberg's rule keeps
// that to 5% of sweeps, and is more lenient the more cases have moved.
func cutoff(chances []float64) float64 {
	for i, chance := range slices.Backward(slices.Sorted(slices.Values(chances))) {
		if chance <= (1-Confidence)*float64(i+1)/float64(len(chances)) {
			return chance
		}
	}
	return -1
}
