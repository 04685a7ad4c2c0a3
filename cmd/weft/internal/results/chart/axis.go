package chart

import (
	"math"
	"slices"
	"strconv"

	"github.com/weftcomm/weft/internal/config/units"
)

// Scale makes an axis that covers the values. There must be at least one, and none may be negative.
type Scale func(values []float64) Axis

// Axis maps values to positions between 0 and 1.
type Axis struct {
	place func(float64) float64
	ticks []tick
	log   bool
}

type tick struct {
	value float64
	label string
}

// negligible is less than any figure that can be measured, in the units of a page.
const negligible = 1e-9

// Linear is a Scale that starts at zero. If there are only zeros, it ends at 1.
func Linear(values []float64) Axis {
	most := slices.Max(values)
	if most < negligible {
		most = 1
	}
	step := math.Pow10(int(math.Floor(math.Log10(most))) - 1)
	for _, factor := range []float64{2, 5, 10, 20} {
		if most <= 6*step*factor {
			step *= factor
			break
		}
	}
	steps := int(math.Ceil(most / step))
	a := Axis{place: func(v float64) float64 { return v / step / float64(steps) }}
	for i := range steps + 1 {
		a.ticks = append(a.ticks, number(float64(i)*step, most))
	}
	return a
}

// Wide is a Scale that is logarithmic if the values are far apart, and otherwise Linear.
func Wide(values []float64) Axis {
	least, most := slices.Min(values), slices.Max(values)
	if least <= 0 || most < 20*least {
		return Linear(values)
	}
	from, to := int(math.Floor(math.Log10(least))), int(math.Ceil(math.Log10(most)))
	a := Axis{log: true, place: func(v float64) float64 { return (math.Log10(v) - float64(from)) / float64(to-from) }}
	for power := from; power <= to; power += 1 + (to-from)/10 {
		a.ticks = append(a.ticks, number(math.Pow10(power), most))
	}
	return a
}

// number returns the tick for v. most is the axis's greatest value, which decides whether labels get a prefix
// such as k or M.
func number(v, most float64) tick {
	scaled, prefix := v, ""
	for _, next := range []string{"k", "M", "G"} {
		if most >= 1e5 && scaled >= 1000 {
			scaled, prefix = scaled/1000, next
		}
	}
	return tick{v, strconv.FormatFloat(scaled, 'g', 6, 64) + prefix}
}

// Sizes is a logarithmic Scale of bytes, with its ticks at the values. Zero stands a step
// before the least of the others.
func Sizes(values []float64) Axis {
	sizes := slices.Compact(slices.Sorted(slices.Values(values)))
	zero := 1.0
	if sizes[0] == 0 && len(sizes) > 1 {
		zero = sizes[1] / 2
	}
	a := spanning(sizes, func(v float64) float64 {
		if v == 0 {
			v = zero
		}
		return math.Log2(v)
	})
	for _, size := range sizes {
		a.ticks = append(a.ticks, tick{size, units.FormatSize(int(size))})
	}
	return a
}

// Percentiles is a Scale from 0 to 100 that gives the same room to each further nine.
func Percentiles(values []float64) Axis {
	stretch := func(p float64) float64 {
		switch {
		case p <= 50:
			return p / 50
		case p <= 90:
			return 1 + math.Log(50/(100-p))/math.Log(5)
		}
		return 1 + math.Log10(100/(100-p))
	}
	finest := 50.0
	for _, p := range values {
		if p < 100 {
			finest = max(finest, p)
		}
	}
	end := math.Floor(stretch(finest)+1e-6) + 1
	a := spanning([]float64{0, 100}, func(p float64) float64 { return min(stretch(min(p, 100)), end) })
	a.ticks = []tick{{0, "min"}}
	for _, p := range []float64{50, 90, 99, 99.9, 99.99, 99.999, 99.9999} {
		if p <= finest {
			a.ticks = append(a.ticks, tick{p, strconv.FormatFloat(p, 'f', -1, 64)})
		}
	}
	a.ticks = append(a.ticks, tick{100, "max"})
	return a
}

// spanning returns an axis from the first of the sorted values to the last, which is linear in stretch(v).
func spanning(sorted []float64, stretch func(float64) float64) Axis {
	from, to := stretch(sorted[0]), stretch(sorted[len(sorted)-1])
	if from == to {
		from, to = from-1, to+1
	}
	return Axis{place: func(v float64) float64 { return (stretch(v) - from) / (to - from) }}
}
