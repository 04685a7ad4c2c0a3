package perf

import (
	"encoding/json"
	"io"
	"math"

	"github.com/weftcomm/weft/internal/results"
)

type jsonReport struct {
	w   io.Writer
	doc Document
}

// NewJSON returns a report that prints one object at its end.
func NewJSON(w io.Writer, s Settings) Report {
	s.Buffers = "Go slices"
	return &jsonReport{w, Document{FormatVersion: results.FormatVersion, Config: s, Results: []Result{}}}
}

func (j *jsonReport) Add(r Result) {
	if j.doc.Results = append(j.doc.Results, r); r.SendMemory != Host || r.RecvMemory != Host {
		j.doc.Config.Buffers = "as each result says"
	}
}

func (j *jsonReport) End() error {
	enc := json.NewEncoder(j.w)
	enc.SetIndent("", "  ")
	return enc.Encode(j.doc)
}

type finalRows struct {
	printer
	started bool
}

// NewFinalRows returns a report in the layout of ucx_perftest -f.
func NewFinalRows(w io.Writer) Report { return &finalRows{printer: printer{w: w}} }

const finalHeader = `+--------------+--------------+------------------------------+---------------------+-----------------------+
|              |              |       %8s (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |
+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
|     Test     | # iterations | 50.0%%ile | average | overall |  average |  overall |  average  |  overall  |
+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
`

// Add prints one row. Its "average" columns cover the time since the previous
// row, which is the whole run.
func (f *finalRows) Add(r Result) {
	if !f.started {
		f.started = true
		title := "overhead"
		if t, _ := FindTest(r.Test); t.pingPong {
			title = "latency"
		}
		f.printf(finalHeader, title)
	}
	mean, bandwidth, rate := orNaN(r.Latency.Mean), orNaN(r.Bandwidth), orNaN(r.Rate)
	if r.Threads > 1 {
		f.printf("%10s%18d %29.3f %22.2f %23.0f\n", "", r.Iterations/int64(r.Threads), mean, bandwidth, rate)
		return
	}
	f.printf("%10s%18d %10.3f %9.3f %9.3f %11.2f %10.2f %11.0f %11.0f\n", "",
		r.Iterations, orNaN(r.Latency.P50), mean, mean, bandwidth, bandwidth, rate, rate)
}

func (f *finalRows) End() error { return f.err }

func orNaN(v *float64) float64 {
	if v == nil {
		return math.NaN()
	}
	return *v
}
