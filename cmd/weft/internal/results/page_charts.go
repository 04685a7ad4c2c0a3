package results

import (
	"fmt"
	"maps"
	"slices"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results/chart"
	"github.com/weftcomm/weft/internal/config/units"
)

// figure is a chart on the page. It has a Plot or Bars.
type figure struct {
	Title, Note    string
	Series         string // It is shown in place of Title if the whole chart is of one series.
	XTitle, YTitle string
	Plot           *chart.Plot
	Bars           []bar
}

// bar is one bar of a bar chart. Its lengths are percentages of the chart's width, and From and Span give the
// range of its repeats.
type bar struct {
	Name, Value        string
	Length, From, Span float64
	Hollow             bool
}

// headline is one of the large figures at the top of the page.
type headline struct{ Title, Value, Unit, Also, Where string }

// shown returns the runs that a chart uses for a case: the complete ones, or else the interrupted ones.
func (c Case) shown() Case {
	if whole := c.Whole(); len(whole) > 0 {
		return whole
	}
	return c
}

func (c Case) size() string { return units.FormatSize(c[0].Size) }

// spread returns the median of some values, with the least and the greatest.
func spread(values []float64) chart.Point {
	v := slices.Sorted(slices.Values(values))
	return chart.Point{Y: v[(len(v)-1)/2]/2 + v[len(v)/2]/2, Low: v[0], High: v[len(v)-1]}
}

// point returns a case's place on a curve over size, if it has one.
func (c Case) point(m Metric) (p chart.Point, ok bool) {
	runs := c.shown()
	values := runs.Values(m.Of)
	if len(values) == 0 {
		return p, false
	}
	p = spread(values)
	p.X, p.Hollow = float64(c[0].Size), runs[0].Interrupted
	p.Tip = fmt.Sprintf("%s: %s %s", c.size(), Figure(p.Y), m.Unit)
	if len(values) > 1 {
		p.Tip += fmt.Sprintf(" (%s to %s in %d runs)", Figure(p.Low), Figure(p.High), len(values))
	} else if p.Hollow {
		p.Tip += " (interrupted)"
	}
	return p, true
}

// split separates the series of ping-pongs from those of streams.
func split(series []Series) (pingPongs, streams []Series) {
	for _, s := range series {
		if s.Cases[0][0].PingPong {
			pingPongs = append(pingPongs, s)
		} else {
			streams = append(streams, s)
		}
	}
	return pingPongs, streams
}

// typical returns the metric to show for latency: the median, or the mean if some run has only that.
func typical(series []Series) Metric {
	for _, s := range series {
		for _, c := range s.Cases {
			if len(c.Values(P50.Of)) < len(c.Values(Mean.Of)) {
				return Mean
			}
		}
	}
	return P50
}

func headlines(series []Series, unit quantity.Unit) (all []headline) {
	single := len(series) == 1 && len(series[0].Cases) == 1
	best := func(among []Series, m Metric, title string, also func(Case, float64) string) {
		var top *headline
		var record float64
		for _, s := range among {
			for _, c := range s.Cases {
				p, ok := c.point(m)
				// An interrupted run is too short to count as the best, unless it is the only case.
				if ok && p.Y > 0 && (single || !p.Hollow) && (top == nil || (p.Y > record) == m.Speed) {
					record, top = p.Y, &headline{title + m.Title, Figure(p.Y), m.Unit, also(c, p.Y), s.Name + ", " + c.size()}
				}
			}
		}
		if top != nil {
			all = append(all, *top)
		}
	}
	lowest, highest := "lowest ", "highest "
	if single {
		lowest, highest = "", ""
	}
	pingPongs, forRates := split(series)
	if len(forRates) == 0 {
		forRates = pingPongs // The charts make the same choice.
	}
	best(pingPongs, typical(pingPongs), lowest, func(c Case, _ float64) string {
		if p, ok := c.point(P99); ok {
			return "p99 " + Figure(p.Y) + " µs"
		}
		return ""
	})
	best(forRates, Bandwidth.In(unit), highest, func(c Case, v float64) string {
		other := otherUnit(unit)
		text := Figure(other.Of(v*unit.MiBs)) + " " + other.Name
		if peak, ok := c.point(PeakBandwidth.In(unit)); ok {
			text += " · peak " + Figure(peak.Y) + " " + unit.Name
		}
		return text
	})
	best(forRates, Rate, highest, func(_ Case, v float64) string { return "one every " + Figure(1e9/v) + " ns" })
	return all
}

// otherUnit returns the unit in which a page repeats a bandwidth.
func otherUnit(unit quantity.Unit) quantity.Unit { return quantity.Shown(unit != quantity.Gigabits) }

func curves(series []Series, unit quantity.Unit) []figure {
	pingPongs, streams := split(series)
	const oneMessage = "One message at a time."
	forRates, flow := streams, "A stream of messages."
	if len(streams) == 0 {
		forRates, flow = pingPongs, oneMessage
	}
	latency := typical(pingPongs)
	all := slices.Concat(
		overSize(pingPongs, latency, chart.Wide, oneMessage+" Lower is better."),
		overSize(forRates, Bandwidth.In(unit), chart.Linear, flow+" Higher is better."),
		overSize(pingPongs, P99, chart.Wide, "One message in 100 takes longer. Lower is better."),
		overSize(streams, Rate, chart.Wide, flow+" Higher is better."),
	)
	return append(all, overTime(series)...)
}

// overSize draws a metric as curves, or as bars if no series has two sizes.
func overSize(series []Series, m Metric, scale chart.Scale, note string) []figure {
	var lines []chart.Curve
	swept := false
	for _, s := range series {
		line := chart.Curve{Name: s.Name}
		for _, c := range s.Cases {
			if p, ok := c.point(m); ok {
				line.Points = append(line.Points, p)
			}
		}
		if len(line.Points) > 0 {
			lines, swept = append(lines, line), swept || len(line.Points) > 1
		}
	}
	f := figure{Title: m.Title, Note: note, XTitle: "message size", YTitle: m.Unit}
	switch {
	case swept:
		return f.panels(lines, chart.Sizes, scale)
	case len(lines) < 2:
		return nil // A single bar would say no more than its number.
	}
	longest := 1e-9
	for _, line := range lines {
		longest = max(longest, line.Points[0].High)
	}
	length := func(v float64) float64 { return float64(int(v/longest*1000)) / 10 }
	for _, line := range lines {
		p := line.Points[0]
		f.Bars = append(f.Bars, bar{
			Name: line.Name + ", " + units.FormatSize(int(p.X)), Value: Figure(p.Y),
			Length: length(p.Y), From: length(p.Low), Span: length(p.High - p.Low), Hollow: p.Hollow,
		})
	}
	return []figure{f}
}

// panels draws lines in as many copies of f as it takes to tell them apart.
func (f figure) panels(lines []chart.Curve, x, y chart.Scale) (all []figure) {
	plots := chart.Lay(lines, x, y)
	for i := range plots {
		panel := f
		panel.Plot = &plots[i]
		if len(plots) > 1 {
			panel.Title += fmt.Sprintf(" (%d of %d)", i+1, len(plots))
		}
		all = append(all, panel)
	}
	return all
}

// overTime draws the rate of each run over time, if the runs are few enough for one chart.
func overTime(series []Series) []figure {
	var lines []chart.Curve
	for _, s := range series {
		for _, c := range s.Cases {
			for i, r := range c {
				line := chart.Curve{Name: s.Name + ", " + c.size()}
				if len(c) > 1 {
					line.Name += fmt.Sprint(", run ", i+1)
				}
				for j, rate := range r.Slices {
					if at := r.Seconds * (float64(j) + 0.5) / float64(len(r.Slices)); isFigure(rate) && isFigure(at) {
						line.Points = append(line.Points, chart.Point{
							X: at, Y: rate, Low: rate, High: rate,
							Hollow: r.Interrupted, Tip: Figure(rate) + " " + Rate.Unit,
						})
					}
				}
				if len(line.Points) > 2 {
					lines = append(lines, line)
				}
			}
		}
	}
	if len(lines) > chart.MaxCurves {
		return nil
	}
	f := figure{Title: "rate during the run", Note: "A steady run is a flat line.", XTitle: "seconds", YTitle: Rate.Unit}
	return f.panels(lines, chart.Linear, chart.Wide)
}

// distributions draws the ping-pongs' latencies or, if there are none, the streams' gaps.
func distributions(series []Series) []figure {
	pingPongs, streams := split(series)
	if all := distributionsOf(pingPongs, "Latency"); all != nil {
		return all
	}
	return distributionsOf(streams, "Time between the operations of a stream")
}

// distributionsOf draws a chart for each series with several sizes, and a shared one for the other series.
func distributionsOf(series []Series, what string) (all []figure) {
	const note = "The time that each share of the samples stayed within."
	f := figure{Title: what, Note: note, XTitle: "percentile", YTitle: "µs"}
	var singles []chart.Curve
	for _, s := range series {
		var lines []chart.Curve
		for _, c := range s.Cases {
			if points := c.distribution(); len(points) > 0 {
				lines = append(lines, chart.Curve{Name: c.size(), Points: points})
			}
		}
		if len(lines) == 1 {
			singles = append(singles, chart.Curve{Name: s.Name + ", " + lines[0].Name, Points: lines[0].Points})
			continue
		}
		sweep := f
		sweep.Series, sweep.Note = s.Name, what+"."
		if n := len(lines); n > chart.MaxCurves {
			for i := range chart.MaxCurves {
				lines[i] = lines[i*(n-1)/(chart.MaxCurves-1)]
			}
			lines, sweep.Note = lines[:chart.MaxCurves], fmt.Sprintf("%s, at %d of the %d sizes.", what, chart.MaxCurves, n)
		}
		all = append(all, sweep.panels(lines, chart.Percentiles, chart.Wide)...)
	}
	return append(all, f.panels(singles, chart.Percentiles, chart.Wide)...)
}

func (c Case) distribution() (points []chart.Point) {
	runs, at := c.shown(), map[float64][]float64{}
	for _, r := range runs {
		for _, q := range r.Distribution {
			if isFigure(q.Percent) && isFigure(q.Micros) && q.Micros > 0 {
				at[q.Percent] = append(at[q.Percent], q.Micros)
			}
		}
	}
	for _, percent := range slices.Sorted(maps.Keys(at)) {
		// A percentile is drawn only if every run is long enough to have it. The median of fewer runs could
		// bend the curve down.
		if len(at[percent]) == len(runs) {
			p := spread(at[percent])
			p.X, p.Hollow, p.Tip = percent, runs[0].Interrupted, fmt.Sprintf("%v%%: %s µs", percent, Figure(p.Y))
			points = append(points, p)
		}
	}
	return points
}
