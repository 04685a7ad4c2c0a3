package progress

import (
	"testing"
	"time"
)

func TestWorkersAreSummedAndCountForTwoTicks(t *testing.T) {
	var c recentCount
	for _, step := range []struct {
		now       time.Duration
		add, want int
	}{
		{10 * tick, 4, 4}, {10*tick + tick/2, 3, 7}, {11 * tick, 4, 7}, {12 * tick, 0, 4}, {13 * tick, 0, 0},
		{100 * tick, 2, 2},
	} {
		c.add(step.now, step.add)
		if got := c.at(step.now); int(got) != step.want {
			t.Errorf("%+v: got %d", step, got)
		}
	}
}
