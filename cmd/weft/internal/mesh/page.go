package mesh

import (
	"cmp"
	"embed"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

//go:embed mesh.html mesh.css
var pageFiles embed.FS

const (
	maxAcross      = 128 // The most cells across a map.
	maxWithFigures = 16  // The most cells across that leave room for a figure in each.
	maxBeside      = 8   // The most cells across at which the two maps fit side by side.
	maxRows        = 56  // The most rows in the table of pairs, which is enough for 8 ranks.
)

// page is what mesh.html shows.
type page struct {
	Title, Subtitle, Verdict, Command string
	Healthy, Beside, AllPairs         bool
	Findings, Notes                   []string
	Groups                            []pageGroup
	Maps                              []pageMap
	Legend                            []pageCell
	Hosts, Machine, Run               []results.Fact
	Pairs                             []pagePair
	Tables                            []table
	Unit, Counters                    string
}

type pageGroup struct{ Name, Bandwidth, Latency, Pairs string }

type pageMap struct {
	Title, Caption string
	Figures        bool
	Labels         []string // The labels of both the rows and the columns. In a large map, some are empty.
	Rows           [][]pageCell
}

type pageCell struct{ Class, Text, Tip string }

type pagePair struct {
	Name, Ports, Status string
	Marked              bool
	Cells               []string
}

// WriteHTML writes one page that needs no other file, no network and no script.
func (r *Report) WriteHTML(w io.Writer) error {
	t, err := results.PageTemplate(pageFiles, "mesh.html", "mesh.css")
	if err != nil {
		return err
	}
	when := results.Document{Time: r.Time}.When()
	p := page{
		Title: r.title(), Verdict: r.verdict(), Command: results.ShellLine(r.Config.Command),
		Subtitle: fmt.Sprintf("%s · weft %s · %s s", when, r.Config.Version, results.Figure(r.Seconds)),
		Healthy:  r.Healthy, Beside: len(r.members) <= maxBeside, AllPairs: len(r.Pairs) <= maxRows,
		Findings: r.listed(), Notes: r.Notes, Pairs: r.worstPairs(),
		Hosts: r.hostFacts(), Machine: r.Machine.Facts(), Run: r.Config.facts(),
		Tables: r.tables(), Unit: r.unit.Name, Counters: r.counterSummary(),
	}
	for _, g := range r.Groups {
		p.Groups = append(p.Groups, pageGroup{
			g.String(), r.bare(byBandwidth, g.Bandwidth), results.Figure(g.Latency), results.Count(g.Pairs, "pair"),
		})
	}
	for _, h := range r.heatMaps(maxAcross) {
		p.Maps = append(p.Maps, r.pageMap(h))
	}
	for _, s := range legendOrder {
		p.Legend = append(p.Legend, pageCell{Class: shades[s].class, Text: shades[s].meaning})
	}
	return t.Execute(w, p)
}

func (r *Report) pageMap(h heatMap) pageMap {
	n := len(h.cells)
	m := pageMap{Title: h.title, Caption: h.caption(), Figures: n <= maxWithFigures, Labels: make([]string, n)}
	for i, cells := range h.cells {
		if n <= 32 || i%4 == 0 {
			m.Labels[i] = h.label(i)
		}
		row := make([]pageCell, len(cells))
		for j, c := range cells {
			row[j].Class = shades[c.shade].class
			if c.pair == nil {
				continue
			}
			if m.Figures {
				row[j].Text = strings.NewReplacer("x", "✕", "-", "–").Replace(h.text(c))
			}
			about := c.pair.Reason
			if c.hasFigure() {
				about = r.figure(h.metric, *h.metric.of(c.pair)) + " over " + *c.pair.Transport
			} else if c.pair.measured() {
				about = "it was in no incast"
			}
			row[j].Tip = r.describeLink(c.pair.edge, Out) + ": " + about
		}
		m.Rows = append(m.Rows, row)
	}
	return m
}

// worstPairs returns the rows of the table: the failed pairs, then the measured ones from the slowest on, and
// then the rest.
func (r *Report) worstPairs() (rows []pagePair) {
	type scored struct {
		*Pair
		score float64
	}
	pairs := make([]scored, len(r.Pairs))
	for i := range r.Pairs {
		pairs[i].Pair = &r.Pairs[i]
		if pairs[i].measured() {
			pairs[i].score = r.worse(pairs[i].Pair)
		} else if pairs[i].Status == Failed {
			pairs[i].score = math.Inf(1)
		}
	}
	slices.SortStableFunc(pairs, func(a, b scored) int { return cmp.Compare(b.score, a.score) })
	for _, p := range pairs[:min(len(pairs), maxRows)] {
		row := pagePair{
			Name: r.describeLink(p.edge, Out), Status: string(p.Status),
			Marked: p.Status == Slow || p.Status == Failed, Cells: []string{""},
		}
		if p.Reason != "" {
			row.Status += ": " + p.Reason
		}
		if p.Transport != nil {
			row.Cells[0] = *p.Transport
		}
		if p.measured() && !r.byCard() {
			row.Ports = some(p.ports())
		}
		var bandwidth *float64
		if v := byBandwidth.of(p.Pair); v != nil {
			bandwidth = new(r.unit.Of(*v))
		}
		for _, v := range []*float64{bandwidth, p.Latency.P50, p.Latency.Mean, p.Latency.P99, p.Latency.Max} {
			row.Cells = append(row.Cells, "")
			if v != nil {
				row.Cells[len(row.Cells)-1] = results.Figure(*v)
			}
		}
		row.Cells = append(row.Cells, fmt.Sprint(p.Measurements))
		rows = append(rows, row)
	}
	return rows
}

func (r *Report) hostFacts() (facts []results.Fact) {
	for _, h := range r.Hosts {
		about := nameRanks(h.Ranks)
		for _, p := range h.Ports {
			if p.active() {
				about += fmt.Sprintf("\n%s: %s at %g Gb/s", p.Name, p.Layer, p.Rate)
			} else {
				about += fmt.Sprintf("\n%s: %s", p.Name, strings.ToLower(p.State))
			}
		}
		for _, rank := range h.Ranks {
			if g := r.Ranks[rank].GPU; g != nil {
				about += fmt.Sprintf("\n%d: %s at %s", rank, g.Name, g.Address)
			}
		}
		facts = append(facts, results.Fact{Name: results.Printable(h.Name), Value: about})
	}
	return facts
}

func (c Config) facts() (facts []results.Fact) {
	add := func(name string, v *float64, unit string) {
		if v != nil {
			facts = append(facts, results.Fact{Name: name, Value: fmt.Sprintf("%.6g%s", *v, unit)})
		}
	}
	facts = append(facts, results.Fact{Name: "Launcher", Value: c.Launcher})
	add("Links at once", new(float64(c.Parallel)), "")
	add("Time for each figure", &c.Duration, " s")
	add("Timeout", &c.Timeout, " s")
	add("Slow means", c.SlowFactor, " times worse than its kind")
	add("For a network's bandwidth", c.NetworkFactor, " times")
	if c.Senders > 0 {
		add("Most senders in an incast", new(float64(c.Senders)), "")
	}
	if c.Transport != "" {
		facts = append(facts, results.Fact{Name: "Expected transport", Value: c.Transport})
	}
	if c.Floor != "" {
		facts = append(facts, results.Fact{Name: "Least bandwidth", Value: c.Floor})
	}
	add("Most mean latency", c.MaxLatency, " µs")
	add("Most p99 latency", c.MaxP99, " µs")
	return facts
}
