package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// perfOutput is all that a run prints and writes.
type perfOutput struct {
	reports []perf.Report
	layout  *perf.Layout // among the reports, if it is wanted
	text    io.Writer
	notes   io.Writer
	failure error // has ended the run early
}

// output returns what the flags ask for. JSON keeps standard output to itself.
func (f *perfFlags) output(s perf.Settings, a agenda) *perfOutput {
	o := &perfOutput{text: os.Stdout, notes: os.Stderr}
	if f.json {
		o.text = os.Stderr
	}
	if f.quiet {
		o.notes = io.Discard
	}
	switch {
	case f.ucx && s.Role == "server": // it has only a banner
	case f.ucx || f.layout.Final || f.layout.CSV:
		o.layout = perf.NewLayout(o.text, f.style(a))
		o.reports = append(o.reports, o.layout)
	case f.json:
	case s.Role == "client" && f.test == "" && f.batches == nil:
		o.reports = append(o.reports, perf.NewSuiteTable(o.text))
	default:
		o.reports = append(o.reports, perf.NewTable(o.text, a.cases))
	}
	if f.json || f.save != "" || f.html != "" {
		s.Version, s.Spawn, s.CPUs, s.Command = version(), f.spawn, f.cpus, os.Args
		o.reports = append(o.reports, perf.NewDocument(s, func(doc perf.Document) error {
			doc.Fail(o.failure)
			return f.writeDocument(doc)
		}))
	}
	if len(f.files()) > 0 {
		outliveReader()
	}
	return o
}

// style completes the choices of layout that the flags made.
func (f *perfFlags) style(a agenda) perf.LayoutStyle {
	style := f.layout
	for _, path := range f.batches {
		style.Batches = append(style.Batches, filepath.Base(path))
	}
	style.Mixed, style.Banner = f.test == "" && f.batches != nil, f.ucx && f.loopback
	style.Sweep = a.sweep
	return style
}

func (f *perfFlags) files() []resultFile[perf.Document] {
	return askedFor(f.set, f.save, f.html, perf.Document.WriteJSON, perf.Document.WriteHTML)
}

// checkFiles says why a result could not be written, while there is none to lose.
func (f *perfFlags) checkFiles() error {
	taken := map[string]string{}
	for _, path := range f.batches {
		full, _ := filepath.Abs(path) // without a working directory, nothing can be opened either
		taken[full] = "-b"
	}
	return checkResultFiles(f.files(), taken)
}

// writeDocument tries every destination, and standard output last, where a
// reader that has gone ends the process. With no result, the files stay as they were.
func (f *perfFlags) writeDocument(doc perf.Document) (err error) {
	if len(doc.Results) > 0 {
		err = writeResultFiles(f.files(), doc)
	}
	if f.json {
		err = errors.Join(err, doc.WriteJSON(os.Stdout))
	}
	return err
}

// note prints a line that is no result. One that cannot be printed harms nothing.
func (o *perfOutput) note(format string, args ...any) {
	_, _ = fmt.Fprintf(o.notes, format+"\n", args...)
}

func (o *perfOutput) Started(c perf.Case) {
	if o.layout != nil {
		o.layout.Started(c)
	}
}

func (o *perfOutput) Result(result perf.Result) {
	for _, r := range o.reports {
		r.Add(result)
	}
}

// End takes why the run ended early, if it did.
func (o *perfOutput) End(failure error) (err error) {
	o.failure = failure
	for _, r := range o.reports {
		err = errors.Join(err, r.End())
	}
	return err
}
