package compare

import (
	"math"
	"slices"
)

// Trend is a group of cases that has regressed as a whole: a sweep, all the cases of a path, or in a mesh the pairs
// of a host or a device. Each of its cases may be too noisy to show that by itself.
type Trend struct {
	Group string `json:"group"`
	Cases int    `json:"cases"`
	Worse int    `json:"worse"` // This many of the cases are worse by more than the threshold.

	// Least and Most are how much worse those cases are, in percent.
	Least float64 `json:"least_percent"`
	Most  float64 `json:"most_percent"`
}

const (
	// groupAlarms is the share of comparisons in which noise alone may pass each of the two tests of a group.
	groupAlarms = 0.01

	// plausible is the probability above which the repeats count as an explanation of a group's change.
	plausible = 0.05
)

// group is some of a report's changes.
type group struct {
	name    string
	changes []*Change
}

// judgeGroups finds the groups that have regressed. In those, each case that is past the threshold becomes a
// regression. A group must be past the threshold on average, and pass one of two tests.
//
// The test over repeats holds with any noise, but needs several repeats. The test over cases needs none, but
// cannot see noise that moves all cases at once. So it asks for twice the threshold, and it yields to repeats
// that show such noise, unless every single case is past the threshold.
func (r *Report) judgeGroups() {
	groups := r.groups()
	overRepeats, overCases := make([]float64, len(groups)), make([]float64, len(groups))
	for i, g := range groups {
		p, repeated := g.pOverRepeats()
		overRepeats[i], overCases[i] = p, 1
		if !repeated || p <= plausible || slices.Min(g.excess(r.Threshold, 1)) > 0 {
			overCases[i] = aboveZeroP(g.excess(r.Threshold, 2))
		}
	}
	repeatsCutoff, casesCutoff := cutoff(overRepeats, groupAlarms), cutoff(overCases, groupAlarms)
	for i, g := range groups {
		shown := overRepeats[i] <= repeatsCutoff || overCases[i] <= casesCutoff
		if shown && summarize(g.excess(r.Threshold, 1)).mean > 0 {
			r.condemn(g)
		}
	}
}

// groups returns the groups of two cases or more, smallest first.
func (r *Report) groups() (all []group) {
	index := map[string]int{}
	for i := range r.Changes {
		for _, name := range r.Changes[i].groups {
			if _, seen := index[name]; !seen {
				index[name], all = len(all), append(all, group{name: name})
			}
			g := &all[index[name]]
			g.changes = append(g.changes, &r.Changes[i])
		}
	}
	all = slices.DeleteFunc(all, func(g group) bool { return len(g.changes) < 2 })
	slices.SortStableFunc(all, func(a, b group) int { return len(a.changes) - len(b.changes) })
	return slices.CompactFunc(all, func(a, b group) bool { return slices.Equal(a.changes, b.changes) })
}

// excess returns by how much each case is worse than that many steps of the threshold, as a logarithm.
func (g group) excess(threshold, steps float64) (all []float64) {
	for _, c := range g.changes {
		step := math.Log1p(max(c.worse()*threshold/100, -1))
		all = append(all, c.worse()*(c.estimate.shift-steps*step))
	}
	return all
}

// pOverRepeats returns the probability that noise alone makes the group this much worse. It takes the geometric
// mean of the cases in each repeat as one figure, so it holds even if a disturbance slows a whole repeat.
func (g group) pOverRepeats() (p float64, repeated bool) {
	var means [2][]float64
	for side := range means {
		repeats := math.MaxInt
		for _, c := range g.changes {
			repeats = min(repeats, len(c.runs[side]))
		}
		for repeat := range repeats {
			sum := 0.0
			for _, c := range g.changes {
				sum += c.worse() * math.Log(c.runs[side][repeat])
			}
			means[side] = append(means[side], math.Exp(sum/float64(len(g.changes))))
		}
	}
	e := fromRepeats(means[0], means[1])
	if e.basis == Unknown || e.shift <= 0 {
		return 1, e.basis != Unknown
	}
	return e.pValue() / 2, true
}

// condemn makes regressions of a group's cases that are past the threshold. It records the trend if that changes
// a verdict.
func (r *Report) condemn(g group) {
	t, changed := Trend{Group: g.name, Cases: len(g.changes), Least: math.Inf(1)}, false
	for _, c := range g.changes {
		if c.loss() > r.Threshold {
			t.Worse, t.Least, t.Most = t.Worse+1, min(t.Least, c.loss()), max(t.Most, c.loss())
			changed, c.Verdict = changed || c.Verdict != Regression, Regression
		}
	}
	if changed {
		r.Trends = append(r.Trends, t)
	}
}
