package headroom

import (
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// keepPerEntry is how long a measurement stays good for each entry of the list that it had to read.
// An entry takes about half a microsecond, so measuring takes at most some 5% of the time.
const keepPerEntry = 10 * time.Microsecond

// measurement is the whole process's use of one resource.
type measurement struct {
	used    int
	limit   int
	entries int // This is the length of the list that was read, or 0 if the kernel gave a count.
}

// gauge tracks the use of one resource. Between measurements it counts what Weft takes and gives back. The
// caller of its methods holds its lock.
type gauge struct {
	measure func(estimate int) measurement // It returns the estimate where the use cannot be read.
	reserve func(limit int) int
	explain func(used, limit, reserve int) string

	sync.Mutex
	last    measurement
	expires time.Duration
	taken   int // This is what Weft has taken since the last measurement, less what it gave back.
}

// take counts n more units as used, unless that would cut into the reserve for need.
func (g *gauge) take(n int, need Need) error {
	// The program may have grown since the last measurement, so measure again after a quarter of the reserve.
	if sys.Now() >= g.expires || g.taken > g.reserve(g.last.limit)/4 {
		g.last = g.measure(g.last.used + g.taken)
		g.taken = 0
		g.expires = sys.Now() + time.Duration(g.last.entries)*keepPerEntry
	}
	used := g.last.used + g.taken
	reserve := g.reserveFor(need)
	if n > g.last.limit-reserve-used {
		return limitError(g.explain(used, g.last.limit, reserve))
	}
	g.taken += n
	return nil
}

// reserveFor returns how much a caller with that need must leave.
func (g *gauge) reserveFor(need Need) int {
	if need == Optional {
		return 2 * g.reserve(g.last.limit)
	}
	return g.reserve(g.last.limit)
}

// give undoes take.
func (g *gauge) give(n int) { g.taken -= n }
