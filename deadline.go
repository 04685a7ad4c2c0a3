package weft

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/proto"
)

// deadline is the deadline of one direction of a Conn. Servers move theirs for every request, so the
// endpoint's lock is taken only when it passes.
type deadline struct {
	// passed is read under the endpoint's lock before an operation begins, and set
	// before that lock is taken to fail those that have.
	passed atomic.Bool

	mu      sync.Mutex // It is taken before the endpoint's lock.
	at      time.Time
	timer   *time.Timer
	stopped bool
}

// set moves the deadline, unless it has been stopped. When it passes, cancel
// fails what waits on ep.
func (d *deadline) set(t time.Time, ep *Endpoint, cancel func(*proto.Stream, error)) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopped {
		return false
	}
	d.at = t
	d.update(ep, cancel)
	return true
}

func (d *deadline) update(ep *Endpoint, cancel func(*proto.Stream, error)) {
	left := time.Duration(0)
	if !d.at.IsZero() {
		left = time.Until(d.at)
	}
	passed := !d.at.IsZero() && left <= 0
	d.passed.Store(passed)
	if passed {
		ep.member.Lock()
		cancel(&ep.conn.Stream, os.ErrDeadlineExceeded)
		ep.member.Unlock()
	}
	switch {
	case left > 0 && d.timer == nil:
		d.timer = time.AfterFunc(left, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.update(ep, cancel) // The deadline may have moved since the timer fired.
		})
	case left > 0:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
}

// stop keeps a far deadline from holding on to an endpoint that has closed.
func (d *deadline) stop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stopped, d.at = true, time.Time{}
	if d.timer != nil {
		d.timer.Stop()
	}
}
