package quantity

import (
	"fmt"
	"math"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// A quantity is finite and above zero, and is the same as a bare number.
func FuzzQuantity(f *testing.F) {
	for _, seed := range []string{
		"900MiB/s", "12 GB/sec", "100Gbit/s", "10gb/s", "1Kibps", "1.5Mpps", "5M msgs/s", ".8e3ns", "2.5µsec",
		"1e308T", "1e-323ns", "1\u212aB",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for i, parse := range []func(string) (float64, error){ParseBandwidth, ParseRate, ParseLatency} {
			v, err := parse(text)
			testtext.Printable(t, err)
			if err != nil {
				continue
			}
			if again, err := parse(fmt.Sprint(v)); !(v > 0) || math.IsInf(v, 0) || again != v || err != nil {
				t.Fatalf("parser %d reads %q as %v, and that as %v, %v", i, text, v, again, err)
			}
		}
	})
}
