package mesh

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Thresholds is what each pair must reach. A field that is zero does not apply.
type Thresholds struct {
	Bandwidth    Floor
	Latency, P99 float64 // These are the greatest mean and 99th percentile, in microseconds.
}

// Floor is a least bandwidth: a figure, or a percentage of the rate of the ports in use.
type Floor struct {
	quantity.Floor
	Percent float64
}

// ParseFloor reads a bandwidth such as 90Gbit/s, or a share such as 90%.
func ParseFloor(text string) (Floor, error) {
	number, isShare := strings.CutSuffix(strings.TrimSpace(text), "%")
	if !isShare {
		floor, err := quantity.ParseFloor(text)
		return Floor{Floor: floor}, err
	}
	if percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64); err == nil && percent > 0 && percent <= 100 {
		return Floor{Percent: percent}, nil
	}
	return Floor{}, fmt.Errorf("%q is not a share of the port's rate above 0%% and up to 100%%, such as 90%%", text)
}

// String gives the floor in the unit that it was typed in. It is empty if there is none.
func (f Floor) String() string {
	switch {
	case f.Percent > 0:
		return fmt.Sprintf("%g%% of the port's rate", f.Percent)
	case f.MiBs > 0:
		return f.Floor.String()
	}
	return ""
}

// miss says how a bandwidth through that end misses the floor, or returns "". A share does not apply to an end that
// has no port. One whose rate is unknown misses it.
func (f Floor) miss(mibs float64, through *end) string {
	least, unit, of := f.MiBs, f.Unit, ""
	if f.Percent > 0 && len(through.Ports) > 0 {
		ports := strings.Join(through.Ports, " and ")
		if through.Rate == 0 {
			return fmt.Sprintf("the rate of %s is unknown, and --min-bandwidth is %v", ports, f)
		}
		unit = quantity.Gigabits
		rate := through.Rate * unit.MiBs
		least, of = rate*f.Percent/100, fmt.Sprintf(", or %.4g%% of the %s of %s", 100*mibs/rate, unit.Text(rate), ports)
	}
	if mibs >= least {
		return ""
	}
	got := unit.Text(mibs)
	if got == unit.Text(least) { // Rounding would hide the miss.
		got = strconv.FormatFloat(unit.Of(mibs), 'f', -1, 64) + " " + unit.Name
	}
	return fmt.Sprintf("the bandwidth is %s%s, and --min-bandwidth is %v", got, of, f)
}

// misses describes the thresholds that a measured pair does not reach.
func (t Thresholds) misses(p *Pair) string {
	misses := perf.Thresholds{Latency: t.Latency, P99: t.P99}.Misses(results.Result{Latency: p.Latency})
	if miss := t.Bandwidth.miss(*byBandwidth.of(p), p.slowerEnd()); miss != "" {
		misses = append([]string{miss}, misses...)
	}
	return strings.Join(misses, "; ")
}
