package chart

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestScales(t *testing.T) {
	for _, c := range []struct {
		scale  Scale
		values []float64
		want   string // each tick's label and place
	}{
		{Linear, []float64{3, 9.5}, "0:0 2:20 4:40 6:60 8:80 10:100"},
		{Linear, []float64{0.24}, "0:0 0.05:20 0.1:40 0.15:60 0.2:80 0.25:100"},
		{Linear, []float64{1.9e6}, "0:0 500k:25 1M:50 1.5M:75 2M:100"},
		{Wide, []float64{0, 0, 0}, "0:0 0.2:20 0.4:40 0.6:60 0.8:80 1:100"},
		{Wide, []float64{0.2, 70}, "0.1:0 1:33.33 10:66.67 100:100"},
		{Wide, []float64{0, 200}, "0:0 50:25 100:50 150:75 200:100"},
		{Wide, []float64{150, 200}, "0:0 50:25 100:50 150:75 200:100"},
		{Sizes, []float64{1024, 0, 128, 128}, "0 B:0 128 B:25 1 KiB:100"},
		{Sizes, []float64{0}, "0 B:50"},
		{Percentiles, []float64{0, 99.95, 100}, "min:0 50:20 90:40 99:60 99.9:80 max:100"},
		{Percentiles, []float64{0, 99, 100}, "min:0 50:25 90:50 99:75 max:100"},
	} {
		var got []string
		axis := c.scale(c.values)
		for _, t := range axis.ticks {
			got = append(got, fmt.Sprint(t.label, ":", percent(axis.place(t.value))))
		}
		if got := strings.Join(got, " "); got != c.want {
			t.Errorf("%v gives %s, want %s", c.values, got, c.want)
		}
	}
}

func TestAPointIsPlacedFromTheTopLeft(t *testing.T) {
	points := []Point{{X: 1, Y: 2, Low: 1, High: 10}, {X: 4, Y: 5, Low: 5, High: 5}}
	plot := Lay([]Curve{{Points: points}}, Sizes, Linear)[0]
	p := plot.Curves[0].Points
	if p[0] != (Point{X: 0, Y: 80, Low: 90, High: 0}) || p[1] != (Point{X: 100, Y: 50, Low: 50, High: 50}) {
		t.Errorf("the points are at %v", p)
	}
}

func TestManyCurvesShareTheirAxesEvenly(t *testing.T) {
	var curves []Curve
	for i := range MaxCurves + 2 {
		curves = append(curves, Curve{Points: []Point{{Y: float64(i), High: float64(i)}}})
	}
	p := Lay(curves, Sizes, Linear)
	if len(p) != 2 || len(p[0].Curves) != len(p[1].Curves) || !slices.Equal(p[0].YTicks, p[1].YTicks) {
		t.Errorf("the plots are %v", p)
	}
}

func TestALongSweepHasFewerLabelsWhenItIsNarrow(t *testing.T) {
	var sweep Curve
	for size := 2.0; size <= 8<<20; size *= 2 {
		sweep.Points = append(sweep.Points, Point{X: size})
	}
	var narrow, wide string
	for _, t := range Lay([]Curve{sweep}, Sizes, Linear)[0].XTicks {
		if t.Narrow {
			narrow += t.Label + ";"
		}
		if t.Wide {
			wide += t.Label + ";"
		}
	}
	if narrow != "2 B;64 B;2 KiB;64 KiB;8 MiB;" || wide != "2 B;16 B;128 B;1 KiB;8 KiB;64 KiB;512 KiB;8 MiB;" {
		t.Errorf("the labels are %s and %s", narrow, wide)
	}
}
