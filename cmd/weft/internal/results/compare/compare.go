// Package compare finds what changed between two result files, and how sure that is.
package compare

import (
	"fmt"
	"math"
	"slices"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Options says what is compared.
type Options struct {
	Threshold float64         // The least change that matters, in percent.
	Metric    *results.Metric // If it is nil, each case is compared by its main metric.
}

// File is a Document and the name that the user knows it by.
type File struct {
	Name string
	results.Document
}

// Report is a comparison. All of its text is printable.
type Report struct {
	FormatVersion int          `json:"format_version"`
	Old           Source       `json:"old"`
	New           Source       `json:"new"`
	Threshold     float64      `json:"threshold_percent"`
	Confidence    float64      `json:"confidence"`
	Differences   []Difference `json:"differences"`
	Changes       []Change     `json:"changes"`
	LeftOut       []Omission   `json:"left_out"`
}

// Source says which run a file holds.
type Source struct {
	File    string `json:"file"`
	Host    string `json:"host"`
	Version string `json:"weft_version"`
	Time    string `json:"time"`
}

// Difference is a property in which the two machines, or the two runs' settings, differ.
type Difference struct {
	Name string `json:"name"`
	Old  string `json:"old"`
	New  string `json:"new"`
}

// Name names a case.
type Name struct {
	Series string `json:"series"`
	Size   int    `json:"size"`
}

// Change is a case that both files have. Its figures are geometric means of the runs.
type Change struct {
	Name
	Metric   string      `json:"metric"`
	Unit     string      `json:"unit"`
	Old      Side        `json:"old"`
	New      Side        `json:"new"`
	Percent  float64     `json:"change_percent"`
	Interval *[2]float64 `json:"interval_percent"` // It is nil if Basis is Unknown.
	Basis    Basis       `json:"uncertainty"`
	Verdict  Verdict     `json:"verdict"`

	metric   results.Metric
	estimate estimate
}

// Side is a case in one file.
type Side struct {
	Value float64 `json:"value"`
	Runs  int     `json:"runs"`
	Route string  `json:"route"`
}

// Omission is a case, or some of its runs, that could not be compared.
type Omission struct {
	Name
	Reason string `json:"reason"`
}

// Verdict is the judgement on a change.
type Verdict string

// The verdicts.
const (
	Regression   Verdict = "regression"   // Worse by more than the threshold, and by more than noise.
	Improvement  Verdict = "improvement"  // Better by more than the threshold, and by more than noise.
	Inconclusive Verdict = "inconclusive" // A regression is neither shown nor ruled out.
	OK           Verdict = "ok"
)

// Files compares two files. If they have no case in common, the report has no Changes.
func Files(before, after File, o Options) Report {
	r := Report{
		FormatVersion: 1, Old: before.source(), New: after.source(), Threshold: o.Threshold, Confidence: Confidence,
		Differences: differences(before.facts(), after.facts()), Changes: []Change{}, LeftOut: []Omission{},
	}
	inOld := map[results.Key]int{}
	for _, run := range before.Results {
		inOld[run.Key()]++
	}
	for _, s := range results.Group(slices.Concat(before.Results, after.Results)) {
		for _, c := range s.Cases {
			n := inOld[c[0].Key()] // Grouping keeps the order, so the old runs come first.
			r.add(Name{s.Name, c[0].Size}, c[:n], c[n:], o.Metric)
		}
	}
	r.judge()
	return r
}

// Count returns the number of changes with a verdict.
func (r Report) Count(v Verdict) (n int) {
	for _, c := range r.Changes {
		if c.Verdict == v {
			n++
		}
	}
	return n
}

func (r *Report) add(name Name, before, after results.Case, chosen *results.Metric) {
	switch {
	case len(after) == 0:
		r.LeftOut = append(r.LeftOut, Omission{name, "only in the old file"})
		return
	case len(before) == 0:
		r.LeftOut = append(r.LeftOut, Omission{name, "only in the new file"})
		return
	}
	m := after[0].Main()
	if chosen != nil {
		m = *chosen
	}
	before, after = r.usable(name, before, m, "old"), r.usable(name, after, m, "new")
	if len(before) == 0 || len(after) == 0 {
		return
	}
	e := estimateOf(before, after, m)
	c := Change{
		Name: name, Metric: m.Name, Unit: m.Unit, Old: sideOf(before, m), New: sideOf(after, m),
		Percent: percent(e.shift), Basis: e.basis, metric: m, estimate: e,
	}
	if e.basis != Unknown {
		c.Interval = &[2]float64{percent(e.shift - e.margin()), percent(e.shift + e.margin())}
	}
	r.Changes = append(r.Changes, c)
}

// usable returns the runs that can be compared, and notes the others.
func (r *Report) usable(name Name, runs results.Case, m results.Metric, file string) results.Case {
	whole := runs.Whole()
	kept := slices.DeleteFunc(slices.Clone(whole), func(run results.Result) bool {
		return m.Of(run) == nil || *m.Of(run) <= 0
	})
	note := func(n int, why string) {
		if n == 0 {
			return
		}
		reason := fmt.Sprintf("%s in the %s file", why, file)
		if n < len(runs) {
			reason += fmt.Sprintf(" (%d of %d runs)", n, len(runs))
		}
		r.LeftOut = append(r.LeftOut, Omission{name, reason})
	}
	note(len(runs)-len(whole), "interrupted")
	note(len(whole)-len(kept), "no "+m.Title)
	return kept
}

func sideOf(runs results.Case, m results.Metric) Side {
	s := Side{*m.Of(runs[0]), len(runs), runs.Variants(results.Result.Route)}
	if len(runs) > 1 {
		s.Value = math.Exp(sampleOf(runs.Values(m.Of)).mean)
	}
	return s
}

// percent converts the logarithm of a ratio to a change in percent. The result is rounded, so that 100 to 105
// is not past a threshold of 5, and it is finite, so that JSON can hold it.
func percent(shift float64) float64 { return math.Round(1e6*math.Expm1(min(shift, 600))) / 1e4 }

// judge gives each change its verdict, which depends on the others too.
func (r *Report) judge() {
	var pValues []float64
	for _, c := range r.Changes {
		if c.Basis != Unknown {
			pValues = append(pValues, c.estimate.pValue())
		}
	}
	most := cutoff(pValues)
	for i := range r.Changes {
		c := &r.Changes[i]
		sign := 1.0
		if c.metric.Speed {
			sign = -1
		}
		// With nothing known of the noise, the figures are taken as they stand.
		loss, worst, shown := sign*c.Percent, sign*c.Percent, true
		if c.Basis != Unknown {
			worst, shown = max(sign*c.Interval[0], sign*c.Interval[1]), c.estimate.pValue() <= most
		}
		switch {
		case shown && loss > r.Threshold:
			c.Verdict = Regression
		case shown && -loss > r.Threshold:
			c.Verdict = Improvement
		case worst > r.Threshold:
			c.Verdict = Inconclusive
		default:
			c.Verdict = OK
		}
	}
}
