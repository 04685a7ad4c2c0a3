package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/report"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// perfOutput is all that a run prints and writes.
type perfOutput struct {
	reports []report.Report
	layout  *report.Layout // If it is set, it is also among the reports.
	text    io.Writer
	notes   io.Writer
	failure error // This is why the run ended early, if it did.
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
	switch {
	case f.ucx && s.Role == "server": // ucx_perftest's server prints only a banner.
	case f.ucx || f.layout.Final || f.layout.CSV:
		o.layout = report.NewLayout(o.text, f.style(a))
		o.reports = append(o.reports, o.layout)
	case f.json:
	case s.Role == "client" && f.test == "" && f.batches == nil:
		o.reports = append(o.reports, report.NewSuiteTable(o.text))
	default:
		o.reports = append(o.reports, report.NewTable(o.text, a.cases))
	}
	if f.json || f.save != "" || f.html != "" {
		s.Version, s.Spawn, s.CPUs, s.Command = version(), f.spawn, f.cpus, os.Args
		o.reports = append(o.reports, report.NewDocument(s, func(doc results.Document) error {
			doc.Fail(o.failure)
			return f.writeDocument(doc)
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
	style.Sweep = a.sweep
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
func (f *perfFlags) writeDocument(doc results.Document) (err error) {
	if len(doc.Results) > 0 {
		err = writeResultFiles(f.files(), doc)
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

// End ends every report. The argument is why the run ended early, or nil.
func (o *perfOutput) End(failure error) (err error) {
	o.failure = failure
	for _, r := range o.reports {
		err = errors.Join(err, r.End())
	}
	return err
}
