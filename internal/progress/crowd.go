package progress

import "sync/atomic"

// The crowd score rises with each wake-up that shows a crowd, and falls with each that does not, and with
// each tick.
const (
	crowdedFrom = 8
	maxCrowd    = 24
)

// wakeUps counts the wake-ups of all nodes, since they share the Ps.
var wakeUps atomic.Uint64

// crowd tells whether more goroutines wait on a node in turn than could spin at once.
type crowd struct{ score atomic.Int32 }

// Crowded reports whether a goroutine that must wait is to park at once.
func (d *Driver) Crowded() bool { return d.crowd.score.Load() >= crowdedFrom }

// noteWakeUp scores the wake-up of w. It shows a crowd if more goroutines than there are Ps have been woken
// since w last was. A goroutine gets the same Waiter again from the pool of its P, unless others have come between.
func (d *Driver) noteWakeUp(w *Waiter) {
	now := wakeUps.Add(1)
	if now-w.lastWakeUp > uint64(d.procs.Load()) {
		d.crowd.change(1)
	} else {
		d.crowd.change(-1)
	}
	w.lastWakeUp = now
}

// change may lose an update to a concurrent one, which does no harm.
func (c *crowd) change(by int32) {
	if score := c.score.Load() + by; score >= 0 && score <= maxCrowd {
		c.score.Store(score)
	}
}
