package quantity

import (
	"math"
	"testing"
)

func TestQuantities(t *testing.T) {
	const gigabit = 1e9 / 8 / (1 << 20)
	for name, c := range map[string]struct {
		parse   func(string) (float64, error)
		good    map[string]float64
		unclear []string
	}{
		"bandwidth": {ParseBandwidth, map[string]float64{
			"900": 900, "900MiB/s": 900, "900 MB/s": 900, "1.5GB/s": 1536, "2GiB": 2048, "2gib/s": 2048, "1GBps": 1024,
			"512kB/sec": 0.5,
			"100Gbit/s": 100 * gigabit, "100 Gb/s": 100 * gigabit, "100gbps": 100 * gigabit, "25Gbits/sec": 25 * gigabit,
			"8Gibit/s": 1024,
		}, []string{"100G", "10gb/s", "10Gb", "5us"}},
		"rate": {ParseRate, map[string]float64{
			"250000": 250e3, "500k": 500e3, "5M/s": 5e6, "5m": 5e6, "1.5Mpps": 1.5e6, "1e6": 1e6, "2 M msg/s": 2e6,
			"7 msg/s": 7, "7messages/s": 7,
		}, []string{"5MB/s", "5Mi"}},
		"latency": {ParseLatency, map[string]float64{
			"2": 2, "800ns": 0.8, "2.5us": 2.5, "2.5 µs": 2.5, "3μs": 3, "4usec": 4, "1ms": 1e3, ".5s": 5e5,
		}, []string{"2m", "2MB"}},
	} {
		for text, want := range c.good {
			if got, err := c.parse(text); err != nil || math.Abs(got/want-1) > 1e-12 {
				t.Errorf("the %s %q is %v, %v; want %v", name, text, got, err, want)
			}
		}
		for _, text := range append(c.unclear, "", "0", "-1", "fast", "1,500", "NaN", "Inf", "1e999") {
			if got, err := c.parse(text); err == nil {
				t.Errorf("the %s %q is %v", name, text, got)
			}
		}
	}
}
