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
	metric metric
	title  string
	fold   int // A cell covers this many ranks in each direction.
	cells  [][]cell
}

// cell shows the worst of its pairs. On the diagonal it may have none.
type cell struct {
	shade shade
	pair  *Pair
}

// heatMaps returns a map for each metric, with no more than across cells in a row.
func (r *Report) heatMaps(across int) []heatMap {
	c, n := r.Config, len(r.Ranks)
	fold := (n + across - 1) / across
	maps := []heatMap{
		{metric: byBandwidth, title: "Bandwidth in MiB/s, with messages of " + units.FormatSize(c.BandwidthSize)},
		{metric: byLatency, title: "Median latency in µs, with messages of " + units.FormatSize(c.LatencySize)},
	}
	for i := range maps {
		h := &maps[i]
		h.fold, h.cells = fold, make([][]cell, (n+fold-1)/fold)
		for row := range h.cells {
			h.cells[row] = make([]cell, len(h.cells))
		}
		for j := range r.Pairs {
			p := &r.Pairs[j]
			if at, s := &h.cells[p.From/fold][p.To/fold], r.shade(h.metric, p); s > at.shade {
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
	case !p.measured():
		return shadeSkipped
	}
	slowness, c := r.slowness(m, p), r.Config
	above := func(figure, most *float64) bool { return figure != nil && most != nil && *figure > *most }
	missed := above(c.MinBandwidth, p.Bandwidth)
	if m == byLatency {
		missed = above(p.Latency.Mean, c.MaxLatency) || above(p.Latency.P99, c.MaxP99)
	}
	if p.Status == Slow && (missed || above(&slowness, c.SlowFactor)) {
		return shadeSlow
	}
	steps, _ := slices.BinarySearch([]float64{1.5, 2, 3}, math.Nextafter(slowness, math.Inf(1)))
	return shadeGood + shade(steps)
}

// text returns a cell's figure in up to 6 characters, or its glyph if it has no figure.
func (h heatMap) text(c cell) string {
	if c.pair == nil || !c.pair.measured() {
		return shades[c.shade].glyph
	}
	switch v := *h.metric.of(c.pair); {
	case v >= 99_999_500:
		return fmt.Sprintf("%.0fM", v/1e6)
	case v >= 99_999.5:
		return fmt.Sprintf("%.0fk", v/1e3)
	default:
		return results.Figure(v)
	}
}

// label is the first rank of a row or a column.
func (h heatMap) label(i int) string { return strconv.Itoa(i * h.fold) }

// caption says how to read the map.
func (h heatMap) caption() string {
	if h.fold > 1 {
		return fmt.Sprintf("Rows send, and columns receive. A cell is the worst of %d by %[1]d ranks.", h.fold)
	}
	return "Rows send, and columns receive."
}

// hostRanks is the ranks of one host.
type hostRanks struct {
	name  string // This is safe to print.
	ranks []int
}

// hosts lists the hosts of the ranks that joined, in the order of their lowest ranks.
func (r *Report) hosts() (list []hostRanks) {
	index := map[string]int{}
	for _, rank := range r.Ranks {
		if rank.Host == nil {
			continue
		}
		i, seen := index[*rank.Host]
		if !seen {
			i, index[*rank.Host] = len(list), len(list)
			list = append(list, hostRanks{name: results.Printable(*rank.Host)})
		}
		list[i].ranks = append(list[i].ranks, rank.Rank)
	}
	return list
}

// title says what was measured.
func (r *Report) title() string {
	hosts, c := r.hosts(), r.Config
	where, memory := results.Count(len(hosts), "host"), c.SendMemory
	if len(hosts) == 1 {
		where = hosts[0].name
	}
	if c.RecvMemory != memory {
		memory += " to " + c.RecvMemory
	}
	return fmt.Sprintf("%s on %s, %s memory", results.Count(len(r.Ranks), "rank"), where, memory)
}
