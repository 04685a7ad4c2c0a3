package compare

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/config/units"
)

// WriteJSON writes r as one object.
func (r Report) WriteJSON(w io.Writer) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(r)
}

// WriteText writes r for a terminal.
func (r Report) WriteText(w io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "old: %s\nnew: %s\n", r.Old, r.New)
	if len(r.Differences) > 0 {
		b.WriteString("\nThe machines or their settings differ, which may be what moved the figures:\n")
	}
	for _, d := range r.Differences {
		fmt.Fprintf(&b, "  %s: %s → %s\n", d.Name, d.Old, d.New)
	}
	r.printChanges(&b)
	r.printLeftOut(&b)
	if len(r.Changes) > 0 {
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
	{Unknown, "?", "The uncertainty is unknown, so the verdict takes the two figures as exact.\n" +
		"  Measure both sides with --repeat 5."},
}

func (r Report) printChanges(b *strings.Builder) {
	const row = "%8s %11s %11s %8s %19s%-1s %6s  %s\n"
	last := ""
	for _, c := range r.Changes {
		if title := fmt.Sprintf("%s: %s in %s", c.Series, c.metric.Title, c.Unit); title != last {
			last = title
			interval := fmt.Sprintf("%.0f%% interval", 100*Confidence)
			fmt.Fprintf(b, "\n%s\n"+row, title, "size", "old", "new", "change", interval, "", "runs", "verdict")
		}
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
		fmt.Fprintf(b, row, units.FormatSize(c.Size), results.Figure(c.Old.Value), results.Figure(c.New.Value),
			signed(c.Percent), interval, mark, fmt.Sprint(c.Old.Runs, "/", c.New.Runs), verdict)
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

// printLeftOut puts neighbouring sizes with the same reason on one line.
func (r Report) printLeftOut(b *strings.Builder) {
	if len(r.LeftOut) == 0 {
		return
	}
	b.WriteString("\nLeft out:")
	last := ""
	for _, o := range r.LeftOut {
		if line := fmt.Sprintf("\n  %s: %s: ", o.Series, o.Reason); line != last {
			last = line
			b.WriteString(line)
		} else {
			b.WriteString(", ")
		}
		b.WriteString(units.FormatSize(o.Size))
	}
	b.WriteString("\n")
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
	regressedInRepeats := func(c Change) bool { return c.Verdict == Regression && c.Interval != nil && c.Basis != Slices }
	if slices.ContainsFunc(r.Changes, regressedInRepeats) {
		b.WriteString("Repeats show the noise during each command, and not a load that came or went between the two.\n")
	}
	if r.Count(Inconclusive) > 0 {
		b.WriteString("An inconclusive case is too noisy to show a regression or to rule one out. More repeats would tell.\n")
	}
}
