package progress

import (
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// workers counts the goroutines of all movers that are moving bytes. A long spin leaves each of them a P, since a P
// that spins never looks for goroutines whose sockets have become ready.
var workers recentCount

// NoteWorkers says that the connection's mover has n goroutines that are moving bytes. They count in this tick
// and the next, so a mover that is stuck need not take them back.
func (m *Member) NoteWorkers(n int) {
	now := sys.Now()
	if period := int64(now / tick); m.workedIn.Load() != period && m.workedIn.Swap(period) != period {
		workers.add(now, n)
	}
}

// recentCount is a sum that begins again with each tick. It has a word for the even ticks and one for the odd,
// each with the tick's number above countBits bits of the sum.
type recentCount [2]atomic.Int64

const countBits = 20

func (c *recentCount) add(now time.Duration, n int) {
	period := int64(now / tick)
	word := &c[period%2]
	if old := word.Load(); old>>countBits < period {
		word.CompareAndSwap(old, period<<countBits) // If this fails, another caller has begun the tick.
	}
	word.Add(int64(n))
}

// at returns the larger of the sums of this tick and the last.
func (c *recentCount) at(now time.Duration) (sum int32) {
	for i := range c {
		if word := c[i].Load(); word>>countBits >= int64(now/tick)-1 {
			sum = max(sum, int32(word&(1<<countBits-1)))
		}
	}
	return sum
}
