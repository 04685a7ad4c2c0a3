package compare

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/config/units"
)

// WriteJSON writes r as one object.
func (r Report) WriteJSON(w io.Writer) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(r)
}

// WriteText writes r for a terminal, with bandwidths in the unit.
func (r Report) WriteText(w io.Writer, unit quantity.Unit) error {
	var b strings.Builder
	fmt.Fprintf(&b, "old: %s\nnew: %s\n", r.Old, r.New)
	if len(r.Differences) > 0 {
		b.WriteString("\nThe machines or their settings differ, which may be what moved the figures:\n")
	}
	for _, d := range r.Differences {
		fmt.Fprintf(&b, "  %s: %s → %s\n", d.Name, d.Old, d.New)
	}
	for _, table := range r.tables() {
		printTable(&b, table, unit)
	}
	r.printTrends(&b)
	r.printLeftOut(&b, "Missing from the new file, which is a REGRESSION:", true)
	r.printLeftOut(&b, "Left out:", false)
	if len(r.Changes) > 0 || r.Regressed {
		r.printSummary(&b)
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func (s Source) String() string {
	parts := []string{s.File, s.Host, s.Time}
	if s.Version != "" {
		parts = append(parts, "weft "+s.Version)
	}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

// caveats has a mark and a footnote for each basis that is weaker than repeats in both files.
var caveats = []struct {
	basis      Basis
	mark, text string
}{
	{RepeatsOnce, "^", "One file has a single run, which is taken to vary as much as the other's repeats."},
	{Slices, "*", "From the variation within single runs. Runs differ by more than that, so the interval\n" +
		"  is too narrow and the verdict too sure. Measure both sides with --repeat 5."},
	{Pairs, "~", "From how much the changes of alike pairs differ. It does not cover noise that moves them all."},
	{Unknown, "?", "The uncertainty is unknown, so the verdict takes the two figures as exact.\n" +
		"  With weft perf, measure both sides with --repeat 5."},
}

// maxPairRows is the most pairs of a mesh that a table shows, and maxListed the most trends, or pairs that are
// left out for one reason. The JSON object has them all.
const maxPairRows, maxListed = 32, 16

// table is the changes of one series in one metric.
type table []Change

func (r Report) tables() (all []table) {
	for _, c := range r.Changes {
		if n := len(all); n == 0 || all[n-1][0].Series != c.Series || all[n-1][0].Metric != c.Metric {
			all = append(all, nil)
		}
		all[len(all)-1] = append(all[len(all)-1], c)
	}
	return all
}

// shown returns the rows to print. Of a large mesh those are the worst, with the regressions first.
func (t table) shown() table {
	if t[0].Pair == "" || len(t) <= maxPairRows {
		return t
	}
	order := func(c Change) int {
		return slices.Index([]Verdict{Regression, Inconclusive, OK, Improvement}, c.Verdict)
	}
	return slices.SortedStableFunc(slices.Values(t), func(a, b Change) int {
		return cmp.Or(cmp.Compare(order(a), order(b)), cmp.Compare(b.loss(), a.loss()))
	})[:maxPairRows]
}

// label tells a case from the others of its series.
func (n Name) label() string { return cmp.Or(n.Pair, units.FormatSize(n.Size)) }

// title names the series, and in a mesh also its size.
func (n Name) title() string {
	if n.Pair != "" {
		return n.Series + ", " + units.FormatSize(n.Size)
	}
	return n.Series
}

func printTable(b *strings.Builder, t table, unit quantity.Unit) {
	const row = "%*s %11s %11s %8s %19s%-1s %6s  %s\n"
	if t[0].Metric != results.Bandwidth.Name {
		unit = quantity.Unit{Name: t[0].Unit, MiBs: 1}
	}
	rows, width, heading := t.shown(), 8, "size"
	for _, c := range rows {
		if c.Pair != "" {
			width, heading = max(width, 2+utf8.RuneCountInString(c.Pair)), "pair"
		}
	}
	fmt.Fprintf(b, "\n%s: %s in %s\n", t[0].title(), t[0].metric.Title, unit.Name)
	interval := fmt.Sprintf("%.0f%% interval", 100*Confidence)
	fmt.Fprintf(b, row, width, heading, "old", "new", "change", interval, "", "runs", "verdict")
	for _, c := range rows {
		interval, mark, verdict := "unknown", "", string(c.Verdict)
		if c.Interval != nil {
			interval = signed(c.Interval[0]) + " to " + signed(c.Interval[1])
		}
		for _, caveat := range caveats {
			if caveat.basis == c.Basis {
				mark = caveat.mark
			}
		}
		if c.Verdict == Regression {
			verdict = strings.ToUpper(verdict)
		}
		if c.Old.Route != c.New.Route {
			verdict += fmt.Sprintf(" (%s → %s)", c.Old.Route, c.New.Route)
		}
		fmt.Fprintf(b, row, width, c.label(), results.Figure(unit.Of(c.Old.Value)), results.Figure(unit.Of(c.New.Value)),
			signed(c.Percent), interval, mark, fmt.Sprint(c.Old.Runs, "/", c.New.Runs), verdict)
	}
	if len(rows) < len(t) {
		fmt.Fprintf(b, "  These are the worst %d of %d pairs, and --json has them all.\n", len(rows), len(t))
	}
}

func signed(percent float64) string {
	switch {
	case percent >= 1e4:
		return ">+9999%"
	case percent >= 100:
		return fmt.Sprintf("%+.0f%%", percent)
	}
	return fmt.Sprintf("%+.1f%%", percent)
}

func (r Report) printTrends(b *strings.Builder) {
	if len(r.Trends) > 0 {
		b.WriteString("\nWorse as a whole, by more than noise explains:\n")
	}
	for _, t := range r.Trends[:min(len(r.Trends), maxListed)] {
		fmt.Fprintf(b, "  %s: %d of %d cases are %.0f%% to %.0f%% worse\n",
			t.Group, t.Worse, t.Cases, min(t.Least, 9999), min(t.Most, 9999))
	}
	if more := len(r.Trends) - maxListed; more > 0 {
		fmt.Fprintf(b, "  and %d more\n", more)
	}
}

// printLeftOut lists the omissions that are lost, or the others. The cases of a series that have the same reason
// share a line.
func (r Report) printLeftOut(b *strings.Builder, heading string, lost bool) {
	var lines []string
	cases := map[string][]Name{}
	for _, o := range r.LeftOut {
		if o.Lost != lost {
			continue
		}
		line := o.title() + ": " + o.Reason
		if cases[line] == nil {
			lines = append(lines, line)
		}
		cases[line] = append(cases[line], o.Name)
	}
	if len(lines) > 0 {
		fmt.Fprintf(b, "\n%s\n", heading)
	}
	for _, line := range lines {
		var labels []string
		for i, name := range cases[line] {
			if i == maxListed && name.Pair != "" {
				labels = append(labels, fmt.Sprintf("and %d more", len(cases[line])-i))
				break
			}
			labels = append(labels, name.label())
		}
		fmt.Fprintf(b, "  %s: %s\n", line, strings.Join(labels, ", "))
	}
}

func (r Report) printSummary(b *strings.Builder) {
	b.WriteString("\n")
	for _, caveat := range caveats {
		if slices.ContainsFunc(r.Changes, func(c Change) bool { return c.Basis == caveat.basis }) {
			fmt.Fprintf(b, "%s %s\n", caveat.mark, caveat.text)
		}
	}
	fmt.Fprintf(b, "%s at a threshold of %v%%: %s, %s, %d inconclusive, %d ok.\n",
		results.Count(len(r.Changes), "case"), r.Threshold, results.Count(r.Count(Regression), "regression"),
		results.Count(r.Count(Improvement), "improvement"), r.Count(Inconclusive), r.Count(OK))
	if n := r.lost(); n > 0 {
		fmt.Fprintf(b, "REGRESSION: the new file lacks %s of the old one. If that is meant, give --allow-missing.\n",
			results.Count(n, "case"))
	}
	if r.EndedEarly != "" {
		fmt.Fprintf(b, "REGRESSION: the new run ended early: %s\n", r.EndedEarly)
	}
	regressedInRepeats := func(c Change) bool {
		return c.Verdict == Regression && (c.Basis == Repeats || c.Basis == RepeatsOnce)
	}
	if slices.ContainsFunc(r.Changes, regressedInRepeats) {
		b.WriteString("Repeats show the noise during each command, and not a load that came or went between the two.\n")
	}
	if r.Count(Inconclusive) > 0 {
		cure := "More repeats would tell."
		if r.Changes[0].Pair != "" {
			cure = "A longer --duration may tell."
		}
		fmt.Fprintf(b, "An inconclusive case is too noisy to show a regression or to rule one out. %s\n", cure)
	}
}
