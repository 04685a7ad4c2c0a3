package retry

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestPausesDoubleUpToTheLongestUntilTheContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const s = time.Second
		ctx, cancel := context.WithTimeout(t.Context(), 12*s)
		defer cancel()
		began := time.Now()
		got := slices.Collect(Attempts(ctx, s, 4*s))
		want := []time.Duration{0, s, 3 * s, 7 * s, 11 * s}
		if !slices.Equal(got, want) || time.Since(began) != 12*s {
			t.Fatalf("attempts at %v until %v, want %v until 12s", got, time.Since(began), want)
		}
	})
}
