package results

import (
	"fmt"
	"slices"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
)

// table holds all the figures of a series.
type table struct {
	Name, Note string
	Heads      []Fact // Each column's name and unit.
	Rows       []row
}

type row struct {
	Size, Route string
	Cells       []string
	Interrupted bool
	Missed      bool
}

type column struct {
	name, unit string
	cell       func(Case) string // It returns "" for a case that has no such figure.
}

func median(of func(Result) *float64) func(Case) string {
	return func(c Case) string {
		if values := c.Values(of); len(values) > 0 {
			return Figure(spread(values).Y)
		}
		return ""
	}
}

func aboveOne(n int) string {
	if n > 1 {
		return whole(int64(n))
	}
	return ""
}

// chosenRanks returns a column for each percentile that the user asked for, unless the
// table has it anyway.
func chosenRanks(runs Case) (all []column) {
	ranks := runs.Values(func(r Result) *float64 {
		if r.Percentile == nil || slices.Contains([]float64{50, 99, 99.9}, r.Percentile.Percent) {
			return nil
		}
		return &r.Percentile.Percent
	})
	for _, rank := range slices.Compact(slices.Sorted(slices.Values(ranks))) {
		all = append(all, column{fmt.Sprint("p", rank), "µs", median(func(r Result) *float64 {
			if r.Percentile == nil || r.Percentile.Percent != rank {
				return nil
			}
			return &r.Percentile.Micros
		})})
	}
	return all
}

func clientCPU(r Result) *float64 {
	if r.CPUUse == nil {
		return nil
	}
	return &r.CPUUse.Client
}

func serverCPU(r Result) *float64 {
	if r.CPUUse == nil {
		return nil
	}
	return r.CPUUse.Server
}

func columnOf(m Metric) column { return column{m.Title, m.Unit, median(m.Of)} }

func columns(s Series, unit quantity.Unit) []column {
	return slices.Concat([]column{
		{"runs", "", func(c Case) string { return aboveOne(len(c)) }},
		{"window", "", func(c Case) string { return aboveOne(c[0].Window) }},
		{"iterations", "", func(c Case) string {
			counts := c.Values(func(r Result) *float64 { return new(float64(max(r.Iterations, 0))) })
			return whole(int64(spread(counts).Y))
		}},
		{"mean", "µs", median(Mean.Of)},
		{"p50", "µs", median(P50.Of)},
		{"p99", "µs", median(P99.Of)},
		{"p99.9", "µs", median(P999.Of)},
	}, chosenRanks(slices.Concat(s.Cases...)), []column{
		{"max", "µs", func(c Case) string {
			if values := c.Values(func(r Result) *float64 { return r.Latency.Max }); len(values) > 0 {
				return Figure(slices.Max(values))
			}
			return ""
		}},
		columnOf(Bandwidth.In(unit)),
		columnOf(Bandwidth.In(otherUnit(unit))),
		columnOf(PeakBandwidth.In(unit)),
		{"rate", "messages/s", median(Rate.Of)},
		{"client", "% CPU", median(clientCPU)},
		{"server", "% CPU", median(serverCPU)},
		{"spread", "of runs", func(c Case) string {
			if values := c.Values(c[0].Main().Of); len(values) > 1 && slices.Min(values) > 0 {
				p := spread(values)
				return fmt.Sprintf("%.1f%%", 100*(p.High-p.Low)/p.Y)
			}
			return ""
		}},
	})
}

// tableOf builds a table with a row for each case, and a separate row for a case's interrupted runs. It leaves
// out the columns that no row fills.
func tableOf(s Series, unit quantity.Unit) table {
	t := table{Name: s.Name}
	var cases []Case
	var sampled int64
	for _, c := range s.Cases {
		for _, runs := range partition(c, func(r Result) bool { return r.Interrupted }) {
			route := Case(runs).Variants(Result.method)
			t.Rows = append(t.Rows, row{
				Size: c.size(), Route: route, Interrupted: runs[0].Interrupted, Missed: Case(runs).missed(),
			})
			cases, sampled = append(cases, runs), max(sampled, runs[0].SampleOf)
		}
	}
	for _, col := range columns(s, unit) {
		if slices.ContainsFunc(cases, func(c Case) bool { return col.cell(c) != "" }) {
			t.Heads = append(t.Heads, Fact{col.name, col.unit})
			for i, c := range cases {
				t.Rows[i].Cells = append(t.Rows[i].Cells, col.cell(c))
			}
		}
	}
	timed := slices.ContainsFunc(t.Heads, func(h Fact) bool { return h.Value == "µs" })
	if timed && !cases[0][0].PingPong {
		t.Note = "A stream: the times are between operations, and are not latencies."
	}
	if sampled > 1 {
		t.Note = joined(" ", t.Note, fmt.Sprintf("A sample is the mean of up to %d operations.", sampled))
	}
	return t
}
