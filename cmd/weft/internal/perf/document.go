package perf

import (
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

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
	if r.SendMemory != Host || r.RecvMemory != Host {
		d.doc.Config.Buffers = "as each result says"
	}
}

func (d *document) End() error {
	d.doc.Machine = results.ThisMachine() // This is read last, so that reading it disturbs no measurement.
	return d.write(d.doc)
}
