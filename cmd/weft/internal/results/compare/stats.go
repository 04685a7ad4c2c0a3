package compare

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/mathext"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Confidence is the confidence level of every interval.
const Confidence = 0.95

// Basis says what the uncertainty of a change is estimated from.
type Basis string

// The bases, best first.
const (
	Repeats     Basis = "repeats"             // The spread of the runs in each file.
	RepeatsOnce Basis = "repeats in one file" // The other file's single run is taken to vary as much.
	Slices      Basis = "slices"              // The spread within single runs, which is less than between runs.
	Unknown     Basis = "unknown"
)

const (
	// resolution is the least relative spread that a sample is given. Percentiles are stored to three digits,
	// so runs can agree exactly by chance.
	resolution = 0.001

	// batches is the number of batches into which a run's slices are merged. Neighbouring slices are
	// correlated, and the means of batches are nearer to independent. A run with fewer slices gives no estimate.
	batches = 4
)

// sample summarizes the logarithms of the measurements of one figure. Logarithms are used because both noise
// and change are proportional to the figure.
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

// withinRun returns the sample of a run's batch means. ok is false if it has too few slices, or a batch with
// no messages.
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
	stderr, degree float64 // The standard error and its degrees of freedom, unless basis is Unknown.
}

// estimateOf compares two sets of runs. The metric must be above zero in every run.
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

// margin returns half the width of the confidence interval around shift, from Student's t.
func (e estimate) margin() float64 {
	x := mathext.InvRegIncBeta(e.degree/2, 0.5, 1-Confidence)
	return e.stderr * math.Sqrt(e.degree*(1-x)/x)
}

// pValue returns the two-sided probability that noise alone gives a shift at least this large.
func (e estimate) pValue() float64 {
	t := e.shift / e.stderr
	return mathext.RegIncBeta(e.degree/2, 0.5, e.degree/(e.degree+t*t))
}

// cutoff returns the greatest p-value that counts as a real change, or -1 if none does. With a test at 5% for
// each case, most sweeps would show a change where there is none. Benjamini and Hochberg's rule keeps that to
// 5% of sweeps, and is more lenient the more cases have changed.
func cutoff(pValues []float64) float64 {
	for i, p := range slices.Backward(slices.Sorted(slices.Values(pValues))) {
		if p <= (1-Confidence)*float64(i+1)/float64(len(pValues)) {
			return p
		}
	}
	return -1
}
