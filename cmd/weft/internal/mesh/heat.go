package mesh

import (
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/config/units"
)

// shade is how bad a cell of a heat map is. A cell of several pairs has the worst of their shades.
type shade int

const (
	shadeSelf shade = iota
	shadeSkipped
	shadeGood
	shadeFair
	shadePoor
	shadeBad
	shadeSlow
	shadeFailed
)

// shades gives each shade its look in a terminal, its class in the page, and its words in a legend.
var shades = [...]struct{ glyph, colour, class, meaning string }{
	shadeSelf:    {" ", "", "self", ""},
	shadeSkipped: {"-", "38;5;244", "skipped", "not measured"},
	shadeGood:    {".", "38;5;16;48;5;153", "good", "usual"},
	shadeFair:    {":", "38;5;16;48;5;229", "fair", "1.5× worse"},
	shadePoor:    {"o", "38;5;16;48;5;221", "poor", "2×"},
	shadeBad:     {"O", "38;5;16;48;5;208", "bad", "3×"},
	shadeSlow:    {"#", "1;38;5;231;48;5;160", "accused", "found slow"},
	shadeFailed:  {"x", "1;38;5;231;48;5;238", "failed", "failed"},
}

// heatMap is a square of cells, with senders down and receivers across.
type heatMap struct {
	report *Report
	metric metric
	title  string
	fold   int // A cell covers this many members in each direction.
	cells  [][]cell
}

// cell shows the worst of its pairs. It has none where no members meet.
type cell struct {
	shade shade
	pair  *Pair
}

func (c cell) hasFigure() bool { return c.shade >= shadeGood && c.shade < shadeFailed }

// heatMaps returns a map for each metric, with no more than across cells in a row.
func (r *Report) heatMaps(across int) []heatMap {
	c, n := r.Config, len(r.members)
	fold := (n + across - 1) / across
	in := " in " + r.unit.Name + ", with messages of " + units.FormatSize(c.BandwidthSize)
	maps := []heatMap{
		{metric: byBandwidth, title: "Bandwidth" + in},
		{metric: byLatency, title: "Median latency in µs, with messages of " + units.FormatSize(c.LatencySize)},
	}
	switch c.Pattern {
	case BothWays:
		maps[0].title = "Bandwidth of each direction while both run," + in
	case Incast:
		maps = append(maps, heatMap{metric: byShare, title: "Each sender's part of an incast" + in})
	default:
	}
	for i := range maps {
		h := &maps[i]
		h.report, h.fold, h.cells = r, fold, make([][]cell, (n+fold-1)/fold)
		for row := range h.cells {
			h.cells[row] = make([]cell, len(h.cells))
		}
		for j := range r.Pairs {
			p := &r.Pairs[j]
			if at, s := &h.cells[p.edge.from/fold][p.edge.to/fold], r.shade(h.metric, p); s > at.shade {
				*at = cell{s, p}
			}
		}
	}
	return maps
}

func (r *Report) shade(m metric, p *Pair) shade {
	switch {
	case p.Status == Failed:
		return shadeFailed
	case !p.measured() || m.of(p) == nil:
		return shadeSkipped
	case m == byShare:
		return shadeOf(p.equalShare / *p.share)
	}
	slowness, c := r.slowness(m, p), r.Config
	above := func(figure, most *float64) bool { return figure != nil && most != nil && *figure > *most }
	missed := p.accused
	if m == byLatency {
		missed = above(p.Latency.Mean, c.MaxLatency) || above(p.Latency.P99, c.MaxP99)
	}
	if factor := r.factor(m, r.kind(p)); p.Status == Slow && (missed || factor > 0 && slowness >= factor) {
		return shadeSlow
	}
	return shadeOf(slowness)
}

func shadeOf(slowness float64) shade {
	steps, _ := slices.BinarySearch([]float64{1.5, 2, 3}, math.Nextafter(slowness, math.Inf(1)))
	return shadeGood + shade(steps)
}

// text returns a cell's figure in up to 6 characters, or its glyph if it has no figure.
func (h heatMap) text(c cell) string {
	if !c.hasFigure() {
		return shades[c.shade].glyph
	}
	switch v := h.report.number(h.metric, *h.metric.of(c.pair)); {
	case v >= 99_999_500:
		return fmt.Sprintf("%.0fM", v/1e6)
	case v >= 99_999.5:
		return fmt.Sprintf("%.0fk", v/1e3)
	default:
		return results.Figure(v)
	}
}

// label is the first member of a row or a column.
func (h heatMap) label(i int) string { return strconv.Itoa(i * h.fold) }

// caption says how to read the map.
func (h heatMap) caption() string {
	text, members := "Rows send, and columns receive.", "ranks"
	if h.report.byCard() {
		text, members = text+" They are numbered as in the table of cards.", "cards"
	}
	if h.fold > 1 {
		text += fmt.Sprintf(" A cell is the worst of %d by %[1]d %s.", h.fold, members)
	}
	return text
}

// title says what was measured.
func (r *Report) title() string {
	hosts, c := r.Hosts, r.Config
	where, memory := results.Count(len(hosts), "host"), c.SendMemory
	if len(hosts) == 1 {
		where = results.Printable(hosts[0].Name)
	}
	if c.RecvMemory != memory {
		memory += " to " + c.RecvMemory
	}
	how := map[Layout]string{ByRail: ", rail by rail", ByCard: ", card by card"}[c.By] +
		map[Pattern]string{BothWays: ", both ways at once", Incast: ", with incast"}[c.Pattern]
	return fmt.Sprintf("%s on %s, %s memory%s", results.Count(len(r.Ranks), "rank"), where, memory, how)
}
