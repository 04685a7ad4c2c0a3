package gpu

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// The rules of park.go cannot bind other libraries. So while streams are parked, a
// watchdog looks for work that is stuck, and ends what is most likely a deadlock.

// stallLimit is how long work may be stuck before parked streams fail with ErrStalled.
const stallLimit = 10 * time.Second

// SetStallLimit changes that, for a test, and returns what it was.
func (d *Device) SetStallLimit(limit time.Duration) (old time.Duration) {
	d.parking.mu.Lock()
	defer d.parking.mu.Unlock()
	old, d.watchdog.limit = d.watchdog.limit, limit
	return old
}

// ErrStalled is the error of a stream that was released to end a deadlock.
var ErrStalled = errors.New("it was released to end a deadlock, since other work made no progress while it was parked; " +
	"either a call that waits for the whole GPU, such as cuMemFree or the first launch of a kernel, was waiting for it, " +
	"or so many streams were busy that some shared its hardware queue (AdoptStream avoids both)")

const stallLooks = 10

// watchdog is under the lock of parking, but for calls.
type watchdog struct {
	calls atomic.Pointer[atomic.Int32] // those under way that began since the last look

	limit   time.Duration
	timer   *time.Timer
	crowded time.Duration // since when there are too many streams, or 0
	older   []oldCalls
	queues  map[*Queue]progress // those with work at the last look
}

type oldCalls struct {
	count *atomic.Int32
	since time.Duration
}

type progress struct {
	reached uint64
	since   time.Duration
}

// enter counts a call of the driver, until 1 is taken from the result.
func (w *watchdog) enter() *atomic.Int32 {
	count := w.calls.Load()
	count.Add(1)
	return count
}

// watch starts the watchdog, which runs for as long as it finds streams parked.
func (d *Device) watch() {
	if d.watchdog.timer == nil {
		d.watchdog.timer = time.AfterFunc(d.watchdog.limit/stallLooks, d.look)
	}
}

func (d *Device) look() {
	p, w := &d.parking, &d.watchdog
	p.mu.Lock()
	defer p.mu.Unlock()
	now := sys.Now()
	stalled := now-d.stuckSince(now) >= w.limit
	for s := range p.parked {
		// A stream's operations get until the next look to let go of their buffers.
		if s.stalled {
			s.released.Store(s.parkedOn)
			p.dismiss(s)
		} else {
			s.stalled = stalled
			if stalled {
				s.onStall()
			}
		}
	}
	if len(p.parked) > 0 {
		w.timer.Reset(w.limit / stallLooks)
		return
	}
	w.timer, w.queues, w.crowded = nil, nil, 0
}

// stuckSince returns when the oldest call, copy or wait that has not moved was first seen.
func (d *Device) stuckSince(now time.Duration) time.Duration {
	w, since := &d.watchdog, now
	w.older = append(w.older, oldCalls{w.calls.Swap(new(atomic.Int32)), now})
	// The latest stays for one more look, since enter may be about to count in it.
	w.older = slices.DeleteFunc(w.older, func(c oldCalls) bool { return c.since != now && c.count.Load() == 0 })
	since = min(since, w.older[0].since)

	queues := map[*Queue]progress{}
	d.pool.mu.Lock()
	for q := range d.pool.queues {
		if reached := q.reached.Load(); reached != q.issued.Load() {
			last, seen := w.queues[q]
			if !seen || last.reached != reached {
				last = progress{reached, now}
			}
			queues[q], since = last, min(since, last.since)
		}
	}
	d.pool.mu.Unlock()
	w.queues = queues

	// Streams that were opened after one had parked may be behind it. With few
	// streams, a long wait is only a long kernel.
	if d.parking.streams <= MaxStreams {
		w.crowded = 0
	} else {
		w.crowded = cmp.Or(w.crowded, now)
		since = min(since, max(d.poller.oldest(now), w.crowded))
	}
	return since
}
