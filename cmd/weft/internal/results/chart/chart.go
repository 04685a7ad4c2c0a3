// Package chart lays out line charts, with positions in percentages of the chart's area.
//
// A template that draws such a chart fits any width, and its text keeps one size. A plotting library's picture
// does not, because it has a fixed size for which its text is placed.
package chart

import (
	"math"
	"slices"
)

// MaxCurves is how many curves one chart can tell apart.
const MaxCurves = 6

// Curve is a named line through points, from left to right.
type Curve struct {
	Name   string
	Points []Point
}

// Point is a measurement, with the least and the greatest of its repeats.
type Point struct {
	X, Y, Low, High float64
	Tip             string // The tooltip.
	Hollow          bool
}

// Plot is a chart that is ready to draw. Its places are percentages, from the top left.
type Plot struct {
	XTicks, YTicks []Tick
	Curves         []Curve
	LogY           bool
}

// Tick is a line of the grid. Narrow and Wide say at which widths its label has room.
type Tick struct {
	At           float64
	Label        string
	Narrow, Wide bool
}

// These are the least widths of a plot's area in the narrow and wide layouts, and the width of a character, in
// CSS pixels.
const narrowWidth, wideWidth, characterWidth = 240, 400, 6.2

// Lay lays out curves in as many plots as it takes to tell them apart, all with the same axes. Each curve must
// have a point, and its values must be finite and not negative.
func Lay(curves []Curve, xScale, yScale Scale) (plots []Plot) {
	var xs, ys []float64
	for _, c := range curves {
		for _, p := range c.Points {
			xs, ys = append(xs, p.X), append(ys, p.Low, p.High)
		}
	}
	n := (len(curves) + MaxCurves - 1) / MaxCurves
	for i := range n {
		plots = append(plots, lay(curves[i*len(curves)/n:(i+1)*len(curves)/n], xScale(xs), yScale(ys)))
	}
	return plots
}

func lay(curves []Curve, x, y Axis) Plot {
	across := func(v float64) float64 { return percent(x.place(v)) }
	down := func(v float64) float64 { return percent(1 - y.place(v)) }

	plot := Plot{LogY: y.log}
	for _, c := range curves {
		c.Points = slices.Clone(c.Points)
		for i, p := range c.Points {
			c.Points[i] = Point{across(p.X), down(p.Y), down(p.Low), down(p.High), p.Tip, p.Hollow}
		}
		plot.Curves = append(plot.Curves, c)
	}
	for _, t := range y.ticks {
		plot.YTicks = append(plot.YTicks, Tick{down(t.value), t.label, true, true})
	}
	for _, t := range x.ticks {
		plot.XTicks = append(plot.XTicks, Tick{At: across(t.value), Label: t.label})
	}
	plot.XTicks = thin(plot.XTicks)
	return plot
}

func percent(fraction float64) float64 { return math.Round(fraction*1e4) / 100 }

// thin keeps the first and the last tick, and each one between them whose label has room in either layout.
// Every label is given the room of the longest, so that evenly spaced ticks stay so.
func thin(ticks []Tick) []Tick {
	longest := 0
	for _, t := range ticks {
		longest = max(longest, len(t.Label))
	}
	room := 100 * (characterWidth*float64(longest) + 4)
	last := len(ticks) - 1
	fits := func(i int, previous, width float64) bool {
		return i == 0 || i == last || min(ticks[i].At-previous, ticks[last].At-ticks[i].At) >= room/width
	}
	var narrow, wide float64
	for i, t := range ticks {
		if fits(i, narrow, narrowWidth) {
			ticks[i].Narrow, narrow = true, t.At
		}
		if fits(i, wide, wideWidth) {
			ticks[i].Wide, wide = true, t.At
		}
	}
	return slices.DeleteFunc(ticks, func(t Tick) bool { return !t.Narrow && !t.Wide })
}
