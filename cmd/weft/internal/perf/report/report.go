// Package report prints the results of weft perf as they come. They go into one of Weft's tables, into
// ucx_perftest's layout, or into a document for a file.
package report

import (
	"fmt"
	"io"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Report prints results as they come.
type Report interface {
	Add(results.Result)
	// End prints what is left, and returns the first error in writing.
	End() error
}

// printer remembers the first error, so that a report need not check each line.
type printer struct {
	w   io.Writer
	err error
}

func (p *printer) printf(format string, args ...any) {
	if p.err == nil {
		_, p.err = fmt.Fprintf(p.w, format, args...)
	}
}

type document struct {
	doc   results.Document
	write func(results.Document) error
}

// NewDocument returns a report that gathers its results, and passes them to write at its end.
func NewDocument(s results.Settings, write func(results.Document) error) Report {
	s.Buffers = "Go slices"
	doc := results.Document{FormatVersion: results.FormatVersion, Time: time.Now(), Config: s, Results: []results.Result{}}
	return &document{doc, write}
}

func (d *document) Add(r results.Result) {
	d.doc.Results = append(d.doc.Results, r)
	if r.SendMemory != perf.Host || r.RecvMemory != perf.Host {
		d.doc.Config.Buffers = "as each result says"
	}
}

func (d *document) End() error {
	d.doc.Machine = results.ThisMachine() // This is read last, so that reading it disturbs no measurement.
	return d.write(d.doc)
}
