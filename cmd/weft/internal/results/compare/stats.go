package compare

import (
	"cmp"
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
	Pairs       Basis = "pairs"               // The spread of the changes among a mesh's pairs of one kind.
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
	logarithms := make([]float64, len(values))
	for i, v := range values {
		logarithms[i] = math.Log(v)
	}
	return summarize(logarithms)
}

func summarize(logarithms []float64) sample {
	s := sample{n: float64(len(logarithms))}
	for _, v := range logarithms {
		s.mean += v / s.n
	}
	for _, v := range logarithms {
		s.variance += (v - s.mean) * (v - s.mean) / max(s.n-1, 1)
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
	e := fromRepeats(before.Values(m.Of), after.Values(m.Of))
	if e.basis == Unknown && m.Sliced {
		a, hasA := withinRun(before[0])
		if b, hasB := withinRun(after[0]); hasA && hasB {
			e.basis = Slices
			e.stderr, e.degree = welch(a, b)
		}
	}
	return e
}

// fromRepeats compares the figures of two sets of runs. The basis is Unknown if each set has only one.
func fromRepeats(before, after []float64) estimate {
	a, b := sampleOf(before), sampleOf(after)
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
	}
	return e
}

// robustSpread estimates the standard deviation of at least two values, even if half of them have been shifted.
// It is Rousseeuw and Croux's Qn: the first quartile of the distances between values, scaled for a normal
// distribution. Of many values it takes an even sample.
func robustSpread(values []float64) float64 {
	const scale, maxValues = 2.2191, 256
	sorted, step := slices.Sorted(slices.Values(values)), (len(values)+maxValues-1)/maxValues
	var distances []float64
	for i := 0; i < len(sorted); i += step {
		for j := i + step; j < len(sorted); j += step {
			distances = append(distances, sorted[j]-sorted[i])
		}
	}
	slices.Sort(distances)
	return max(scale*distances[len(distances)/4], resolution)
}

// aboveZeroP returns the probability that values which scatter evenly around zero lie as far above it as these
// do. It takes the lesser of two tests that mostly agree: Student's, which a few far values blunt, and
// Wilcoxon's, which needs more values. A handful of values may agree by chance, so they show nothing.
func aboveZeroP(values []float64) float64 {
	const leastValues = 6
	if len(values) < leastValues {
		return 1
	}
	p := signedRankP(values)
	if s := summarize(values); s.mean > 0 {
		p = min(p, estimate{shift: s.mean, stderr: math.Sqrt(s.variance / s.n), degree: s.n - 1}.pValue()/2)
	}
	return p
}

// signedRankP is Wilcoxon's signed-rank test, in the normal approximation, which errs towards a greater
// probability.
func signedRankP(values []float64) float64 {
	nearestFirst := func(a, b float64) int { return cmp.Compare(math.Abs(a), math.Abs(b)) }
	n, sum := float64(len(values)), 0.0
	for i, v := range slices.SortedFunc(slices.Values(values), nearestFirst) {
		if v > 0 {
			sum += float64(i + 1)
		}
	}
	z := (sum - n*(n+1)/4) / math.Sqrt(n*(n+1)*(2*n+1)/24)
	return math.Erfc(z/math.Sqrt2) / 2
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
// the given share of sweeps, and is more lenient the more cases have changed.
func cutoff(pValues []float64, share float64) float64 {
	for i, p := range slices.Backward(slices.Sorted(slices.Values(pValues))) {
		if p <= share*float64(i+1)/float64(len(pValues)) {
			return p
		}
	}
	return -1
}
