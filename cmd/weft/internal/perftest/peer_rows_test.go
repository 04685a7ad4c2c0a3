package perftest

import (
	"testing"
	"time"
)

func TestAClientsTurnsShowWhetherItRanFirst(t *testing.T) {
	const ms = time.Millisecond
	short, long := figures{iterations: 1000, mpps: 10}, figures{iterations: 5e6, mpps: 1}
	for _, c := range []struct {
		name  string
		turns clientTurns
		run   figures
		want  bool
	}{
		{"a run shorter than the round trip", clientTurns{230 * ms, 40 * ms}, short, true},
		{"a long run, and late figures", clientTurns{5300 * ms, 900 * ms}, long, true},
		{"a client that could not time its run", clientTurns{5300 * ms, 900 * ms}, figures{iterations: 9}, true},
		{"-b", clientTurns{ms, 230 * ms}, short, false},
		{"-b after a long warm-up", clientTurns{9000 * ms, 5220 * ms}, long, false},
		{"-b with a stall before a short run", clientTurns{900 * ms, 220 * ms}, short, false},
		{"a peer that is not timed", clientTurns{}, long, false},
	} {
		if got := c.turns.ranFirst(c.run); got != c.want {
			t.Errorf("%s: got %t", c.name, got)
		}
	}
}
