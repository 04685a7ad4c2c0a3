package main

import (
	"fmt"
	"os"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/weftcomm/weft/internal/perf"
	"github.com/weftcomm/weft/internal/units"
)

// stepsPerCase is the progress bar's resolution.
const stepsPerCase = 100

// view shows a client's run: results in the report, and below them a progress
// bar if standard error is a terminal. A bar that cannot be drawn harms
// nothing, so its errors are dropped.
type view struct {
	report  perf.Report
	bar     *progressbar.ProgressBar
	results int
	skipped string // the last transport that was reported as skipped
}

func newView(report perf.Report, cases []perf.Case) *view {
	v := &view{report: report}
	if len(cases) == 0 || !term.IsTerminal(int(os.Stderr.Fd())) {
		return v
	}
	steps := len(cases)*stepsPerCase + 1 // one spare, since a full bar stops drawing
	if cases[0].Iterations == 0 && cases[0].Duration == 0 {
		steps = -1
	}
	v.bar = progressbar.NewOptions(steps,
		progressbar.OptionSetWriter(os.Stderr),
		progressbar.OptionSetWidth(30),
		progressbar.OptionSetPredictTime(false),
		progressbar.OptionSetSpinnerChangeInterval(0),
	)
	return v
}

func (v *view) Progress(i int, c perf.Case, share float64) {
	if v.bar != nil {
		v.bar.Describe(fmt.Sprintf("%-4s %-12s %8s", c.Transport, c.Test, units.FormatSize(c.Size)))
		_ = v.bar.Set(i*stepsPerCase + int(share*stepsPerCase))
	}
}

func (v *view) Result(r perf.Result) {
	v.clear()
	v.results++
	v.report.Add(r)
}

func (v *view) Skipped(c perf.Case, why error) {
	if v.clear(); c.Transport != v.skipped {
		v.skipped = c.Transport
		fmt.Fprintf(os.Stderr, "Skipping %s: %v\n", c.Transport, why)
	}
}

func (v *view) end() error {
	v.clear()
	return v.report.End()
}

func (v *view) clear() {
	if v.bar != nil {
		_ = v.bar.Clear()
	}
}
