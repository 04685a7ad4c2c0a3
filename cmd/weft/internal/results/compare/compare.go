// Package compare finds what changed between two result files, and how sure that is.
//
// It first matches the cases of the two files (match.go, or mesh.go for weft mesh), and estimates each change and
// its noise (stats.go). It then judges the cases one by one (judge.go), and group by group (trend.go).
package compare

import (
	"math"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Options says what is compared.
type Options struct {
	Threshold float64         // The least change that matters, in percent.
	Metric    *results.Metric // If it is nil, each case is compared by its main metric.

	// AllowMissing makes it no regression that the new file lacks cases, or that its run ended early.
	AllowMissing bool
}

// File is a result file's content, and the name that the user knows it by.
type File struct {
	Name string
	results.Stored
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
	Trends        []Trend      `json:"trends"`
	LeftOut       []Omission   `json:"left_out"`

	// EndedEarly says why the new run ended early, if that counts as a regression.
	EndedEarly string `json:"ended_early,omitempty"`
	Regressed  bool   `json:"regressed"`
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
	Pair   string `json:"pair,omitempty"` // In a mesh, this names the sender and the receiver.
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
	runs     [2][]float64 // These are the old and the new figure of each run.
	groups   []string     // These name the groups in which the case is also judged.
	erratic  bool         // Such a change can come by chance, whatever the noise of the others.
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

	// Lost says that the new file should have had the case, so that its absence is a regression.
	Lost bool `json:"lost"`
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

// Files compares two files, of which both or neither must be from weft mesh. If they have no case in common, the
// report has no Changes.
func Files(before, after File, o Options) Report {
	r := Report{
		FormatVersion: 1, Old: before.source(), New: after.source(), Threshold: o.Threshold, Confidence: Confidence,
		Differences: differences(before, after), Changes: []Change{}, Trends: []Trend{}, LeftOut: []Omission{},
	}
	if before.Mesh != nil {
		r.matchPairs(before.Mesh, after.Mesh, o.Metric)
	} else {
		r.matchCases(before, after, o.Metric)
	}
	r.judgeCases()
	r.judgeGroups()
	if o.AllowMissing {
		for i := range r.LeftOut {
			r.LeftOut[i].Lost = false
		}
	} else if before.Failure == "" {
		r.EndedEarly = results.Printable(after.Failure)
	}
	r.Regressed = r.Count(Regression) > 0 || r.lost() > 0 || r.EndedEarly != ""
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

// lost returns the number of cases whose absence is a regression.
func (r Report) lost() (n int) {
	for _, o := range r.LeftOut {
		if o.Lost {
			n++
		}
	}
	return n
}

// newChange compares the runs of a case. The metric must be above zero in every run.
func newChange(name Name, before, after results.Case, m results.Metric) Change {
	c := Change{
		Name: name, Metric: m.Name, Unit: m.Unit, Old: sideOf(before, m), New: sideOf(after, m),
		metric: m, runs: [2][]float64{before.Values(m.Of), after.Values(m.Of)},
	}
	c.estimate = estimateOf(before, after, m)
	c.Percent, c.Basis = percent(c.estimate.shift), c.estimate.basis
	if c.Basis != Unknown {
		c.setInterval(c.estimate.margin())
	}
	return c
}

func (c *Change) setInterval(margin float64) {
	c.Interval = &[2]float64{percent(c.estimate.shift - margin), percent(c.estimate.shift + margin)}
}

// hasFigure reports whether a run can be compared by the metric.
func hasFigure(run results.Result, m results.Metric) bool { return m.Of(run) != nil && *m.Of(run) > 0 }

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
