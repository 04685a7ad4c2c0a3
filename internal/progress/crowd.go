package progress

import (
	"sync/atomic"
	"time"
)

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

// In a crowd, spinning is paid for by work: each goroutine that is woken earns spinPerWakeUp. That bounds the CPU
// time that a light load spends on it, while a heavy load bridges the gaps between its batches. A spin that is
// shorter than the peer's wake-up is wasted, so once the savings are spent, there is none until they reach minSavings.
const (
	spinPerWakeUp = time.Microsecond
	minSavings    = 100 * time.Microsecond
	maxSavings    = 400 * time.Microsecond
)

// savings is how long the background poller may spin in a crowd.
type savings struct {
	balance  time.Duration
	spending bool
	wakeUps  uint64 // This many wake-ups have been paid in.
}

// allowSpin takes out the time that has been spun, and reports whether the spin may go on.
func (s *savings) allowSpin(wakeUps uint64, spun time.Duration) bool {
	earned := time.Duration(wakeUps-s.wakeUps) * spinPerWakeUp
	s.balance, s.wakeUps = max(min(s.balance+earned, maxSavings)-spun, 0), wakeUps
	s.spending = s.balance >= minSavings || s.spending && s.balance > 0
	return s.spending
}
