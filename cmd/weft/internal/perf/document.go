package perf

import (
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

type document struct {
	doc   Document
	write func(Document) error
}

// NewDocument returns a report that gathers its results, and passes them to write at its end.
func NewDocument(s Settings, write func(Document) error) Report {
	s.Buffers = "Go slices"
	doc := Document{FormatVersion: results.FormatVersion, Time: time.Now(), Config: s, Results: []Result{}}
	return &document{doc, write}
}

func (d *document) Add(r Result) {
	d.doc.Results = append(d.doc.Results, r)
	if r.SendMemory != Host || r.RecvMemory != Host {
		d.doc.Config.Buffers = "as each result says"
	}
}

func (d *document) End() error {
	d.doc.Machine = results.ThisMachine() // This is read last, so that reading it disturbs no measurement.
	return d.write(d.doc)
}
