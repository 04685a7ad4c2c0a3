package compare

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// alarmRate returns the share of 400 comparisons that report a regression.
func alarmRate(t *testing.T, compare func(*rand.Rand) Report) (share float64) {
	t.Helper()
	if testing.Short() {
		t.Skip("it is thousands of comparisons")
	}
	const trials = 400
	random, alarms := rand.New(rand.NewPCG(3, 4)), 0
	for range trials {
		if compare(random).Regressed {
			alarms++
		}
	}
	return float64(alarms) / trials
}

// Each trial compares two sweeps of 20 sizes. A run varies by own percent, and all the runs of a repeat by shared
// percent more. The sizes of the second sweep are slower by factors from least to most.
func TestRatesForWholeSweeps(t *testing.T) {
	const sizes = 20
	for _, c := range []struct {
		repeats     int
		own, shared float64
		least, most float64
		low, high   float64 // the share of trials with a regression
	}{
		{2, 20, 0, 1, 1, 0, 0.05},
		{3, 20, 0, 1, 1, 0, 0.05},
		{5, 20, 0, 1, 1, 0, 0.05},
		{5, 3, 3, 1, 1, 0, 0.05},
		{3, 10, 10, 1, 1, 0, 0.05},
		{5, 10, 10, 1, 1, 0, 0.05},
		{2, 20, 0, 1.13, 1.62, 0.85, 1},
		{3, 20, 0, 1.13, 1.62, 0.99, 1},
		{3, 10, 10, 1.13, 1.62, 0.85, 1},
		{5, 10, 0, 1.1, 1.1, 0.95, 1},
	} {
		share := alarmRate(t, func(random *rand.Rand) Report {
			sweep := func(least, most float64) (all []results.Result) {
				for range c.repeats {
					shared := random.NormFloat64() * c.shared
					for size := range sizes {
						factor := least + (most-least)*float64(size)/(sizes-1)
						all = append(all, runs("lat", size, factor*math.Exp((shared+random.NormFloat64()*c.own)/100))...)
					}
				}
				return all
			}
			return atFive(sweep(1, 1), sweep(c.least, c.most))
		})
		t.Logf("%+v: a regression in %.1f%%", c, 100*share)
		if share < c.low || share > c.high {
			t.Fail()
		}
	}
}

// Each trial compares two meshes of 8 hosts, whose pairs vary by 5%. In the second, some pairs are slower.
func TestRatesForMeshes(t *testing.T) {
	for _, c := range []struct {
		what      string
		slowed    func(from, to int) bool
		factor    float64
		low, high float64
	}{
		{"none", func(int, int) bool { return false }, 1, 0, 0.05},
		{"one pair", func(from, to int) bool { return from == 3 && to == 5 }, 0.5, 0.99, 1},
		{"one host", func(from, to int) bool { return from == 3 || to == 3 }, 0.8, 0.95, 1},
		{"all", func(int, int) bool { return true }, 0.85, 0.99, 1},
	} {
		share := alarmRate(t, func(random *rand.Rand) Report {
			noisy := func(factor float64) File {
				return meshOf("a b c d e f g h", func(p *results.MeshPair) {
					*p.Latency.P50 *= math.Exp(random.NormFloat64() * 0.05)
					*p.Bandwidth *= math.Exp(random.NormFloat64() * 0.05)
					if c.slowed(p.From, p.To) {
						*p.Bandwidth *= factor
					}
				})
			}
			return Files(noisy(1), noisy(c.factor), Options{Threshold: 5})
		})
		t.Logf("%s at %v of the bandwidth: a regression in %.1f%%", c.what, c.factor, 100*share)
		if share < c.low || share > c.high {
			t.Fail()
		}
	}
}
