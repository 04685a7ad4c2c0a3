package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/report"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// perfOutput is all that a run prints and writes.
type perfOutput struct {
	reports []report.Report
	layout  *report.Layout // If it is set, it is also among the reports.
	text    io.Writer
	notes   io.Writer
	tabled  bool // One of Weft's tables is among the reports.

	failure       error    // This is why the run ended early, if it did.
	skippedMisses []string // These are the thresholds of the cases that were skipped.
	rises         []counters.Rise
}

// output returns the reports that the flags ask for. With --json, all other text goes to standard
// error.
func (f *perfFlags) output(s results.Settings, a runList) *perfOutput {
	o := &perfOutput{text: os.Stdout, notes: os.Stderr}
	if f.json {
		o.text = os.Stderr
	}
	if f.quiet {
		o.notes = io.Discard
	}
	unit := quantity.Shown(f.layout.Gigabits)
	switch {
	case f.ucx && s.Role == "server": // ucx_perftest's server prints only a banner.
	case f.ucx || f.layout.Final || f.layout.CSV:
		o.layout = report.NewLayout(o.text, f.style(a))
		o.reports = append(o.reports, o.layout)
	case f.json:
	case s.Role == "client" && f.test == "" && f.batches == nil:
		o.reports, o.tabled = append(o.reports, report.NewSuiteTable(o.text, unit)), true
	default:
		o.reports, o.tabled = append(o.reports, report.NewTable(o.text, a.cases, unit)), true
	}
	if f.json || f.save != "" || f.html != "" {
		s.Version, s.Spawn, s.CPUs, s.Command = version(), f.spawn, f.cpus, os.Args
		o.reports = append(o.reports, report.NewDocument(s, func(doc results.Document) error {
			doc.Fail(o.failure)
			doc.Missed, doc.Counters, doc.Unit = o.skippedMisses, o.rises, unit
			return f.writeDocument(doc, o.notes)
		}))
	}
	if len(f.files()) > 0 {
		catchSIGPIPE()
	}
	return o
}

// style completes the choices of layout that the flags made.
func (f *perfFlags) style(a runList) report.LayoutStyle {
	style := f.layout
	for _, path := range f.batches {
		style.Batches = append(style.Batches, filepath.Base(path))
	}
	style.Mixed, style.Banner = f.test == "" && f.batches != nil, f.ucx && f.loopback
	style.Sweep, style.ShortCSV = a.sweep, f.ucx
	return style
}

func (f *perfFlags) files() []resultFile[results.Document] {
	return requestedFiles(f.set, f.save, f.html, results.Document.WriteJSON, results.Document.WriteHTML)
}

// checkFiles returns an error if a result file cannot be written. It runs before anything is measured.
func (f *perfFlags) checkFiles() error {
	taken := map[string]string{}
	for _, path := range f.batches {
		full, _ := filepath.Abs(path) // Without a working directory, no file can be opened either.
		taken[full] = "-b"
	}
	return checkResultFiles(f.files(), taken)
}

// writeDocument writes to every destination, even if one fails. Standard output comes last, since a
// closed pipe there may end the process. With no result, the files stay as they were.
func (f *perfFlags) writeDocument(doc results.Document, notes io.Writer) (err error) {
	if len(doc.Results) > 0 {
		err = writeResultFiles(f.files(), doc, notes)
	}
	if f.json {
		err = errors.Join(err, doc.WriteJSON(os.Stdout))
	}
	return err
}

// note prints a line that is not a result. An error in writing it does no harm, and is dropped.
func (o *perfOutput) note(format string, args ...any) {
	_, _ = fmt.Fprintf(o.notes, format+"\n", args...)
}

func (o *perfOutput) Started(c perf.Case) {
	if o.layout != nil {
		o.layout.Started(c)
	}
}

func (o *perfOutput) Result(result results.Result) {
	for _, r := range o.reports {
		r.Add(result)
	}
}

func (o *perfOutput) Counters(rises []counters.Rise) { o.rises = append(o.rises, rises...) }

// printRises names the counters that rose, below a table. Other forms of output are read by programs, so there
// it is a note.
func (o *perfOutput) printRises() error {
	if len(o.rises) == 0 {
		return nil
	}
	text := "Port counters that rose during the run, for all of a host's programs:"
	for _, rise := range o.rises {
		text += "\n  " + rise.String()
	}
	if !o.tabled {
		o.note("%s", text)
		return nil
	}
	_, err := fmt.Fprintf(o.text, "\n%s\n", text)
	return err
}

// End ends every report. The argument is why the run ended early, or nil.
func (o *perfOutput) End(failure error) (err error) {
	o.failure = failure
	for _, r := range o.reports {
		err = errors.Join(err, r.End())
	}
	return errors.Join(err, o.printRises())
}
