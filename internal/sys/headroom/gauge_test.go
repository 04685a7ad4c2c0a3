package headroom

import (
	"errors"
	"testing"
)

// A list of mappings is slow to read, so filling the limit must read it only a few dozen times.
func TestGaugeMeasuresSeldomAndSeesTheProgram(t *testing.T) {
	const limit, byProgram = 65530, 20000
	used, measured := 0, 0
	g := gauge{reserve: mappings.reserve, explain: mappings.explain}
	g.measure = func(int) measurement {
		measured++
		return measurement{used: used, limit: limit, entries: 1 << 30} // It does not expire during the test.
	}
	for i := range 2 * limit {
		if i == 100 {
			used += byProgram
		}
		err := g.take(1, Required)
		if err == nil {
			used++
		} else if !errors.Is(err, ErrLimit) {
			t.Fatal(err)
		}
	}
	if want := limit - limit/8; used != want || measured > 32 {
		t.Fatalf("%d are in use after %d measurements, want %d after at most 32", used, measured, want)
	}
	g.give(1)
	if err := g.take(1, Required); err != nil {
		t.Fatalf("what was given back cannot be taken: %v", err)
	}
}
