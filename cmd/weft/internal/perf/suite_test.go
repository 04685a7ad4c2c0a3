package perf

import (
	"slices"
	"testing"
)

func TestSweep(t *testing.T) {
	for _, c := range [][]int{{8}, {0, 1, 2, 4}, {8, 16, 32}, {3, 6, 12, 20}, {0, 1}} {
		if got := Sweep(c[0], c[len(c)-1]); !slices.Equal(got, c) {
			t.Errorf("got %v, want %v", got, c)
		}
	}
}
