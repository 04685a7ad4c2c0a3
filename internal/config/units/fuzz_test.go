package units

import (
	"math/big"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// A size is exactly its number times its unit, and survives being written out.
func FuzzSize(f *testing.F) {
	seeds := []string{
		"0", "4096", " 64 kb", "1MiB", "1.5G", "1.000", "0.0009765625k", "8388607.75T", "9223372036854775807", "1\x1b",
	}
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		n, err := ParseSize(text)
		testtext.Printable(t, err)
		if err != nil {
			return
		}
		if again, err := ParseSize(FormatSize(n)); n < 0 || again != n || err != nil {
			t.Fatalf("%q is %d, which is written %q and read as %d, %v", text, n, FormatSize(n), again, err)
		}
		unit := strings.TrimLeft(strings.TrimSpace(text), "0123456789.")
		exact, _ := new(big.Rat).SetString(strings.TrimSuffix(strings.TrimSpace(text), unit))
		for i, prefix := range prefixes {
			if strings.ContainsRune(strings.ToUpper(unit), prefix) {
				exact.Mul(exact, big.NewRat(1024<<(10*i), 1))
			}
		}
		// A fraction is taken to a float64's precision.
		if off, _ := exact.Sub(exact, big.NewRat(int64(n), 1)).Float64(); off < -1e-3 || off > 1e-3 {
			t.Fatalf("%q is read as %d, which is off by %g", text, n, off)
		}
	})
}
