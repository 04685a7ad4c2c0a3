package shm

import "time"

// reaches lists how far into the area a writer may go before it begins again.
// The first is where it starts. The shortest stays in a core's cache beside a
// large message, and must hold two frames beside what the reader has not
// reported. With the longest, lines leave the writer's core before they are
// read, and on some processors they come faster from the shared cache. Which is
// best depends on the processor and on the program, so a writer tries them.
var reaches = [...]uint32{1 << 20, areaSize, 256 << 10}

// These count the laps of stores.
const (
	// A trial lets the caches settle, and then times two laps.
	settleLaps = 3
	trialLaps  = settleLaps + 2

	// Each trial that changes nothing doubles the laps until the next.
	minReachGap = trialLaps
	maxReachGap = 256
)

// reach picks one of reaches.
type reach struct {
	chosen int
	step   int // from chosen to the one on trial, or 0
	trials int

	laps, gap     int
	last, settled time.Duration // one lap, and the two before the trial
}

func (r *reach) bytes() uint32 { return reaches[(r.chosen+r.step)%len(reaches)] }

func (r *reach) trying() bool { return r.step != 0 }

// record takes the time of one lap.
func (r *reach) record(lap time.Duration) {
	two := r.last + lap
	r.last = lap
	r.laps++
	switch {
	case !r.trying() && r.laps >= max(r.gap, minReachGap):
		r.step, r.settled, r.laps = 1+r.trials%(len(reaches)-1), two, 0
		r.trials++
	case r.trying() && r.laps == trialLaps:
		r.gap = min(2*max(r.gap, minReachGap), maxReachGap)
		if two < r.settled-r.settled/16 {
			r.chosen, r.gap = (r.chosen+r.step)%len(reaches), minReachGap
		}
		r.step, r.laps = 0, 0
	}
}
