package gpu

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// Other libraries do not follow the rules of park.go. So while streams are parked, a watchdog looks for work
// that is stuck, and releases the parked streams to end what is most likely a deadlock.

// stallLimit is how long work may be stuck before parked streams fail with ErrStalled.
const stallLimit = 10 * time.Second

// ErrStalled is the error of a stream that was released to end a deadlock.
var ErrStalled = errors.New("it was released to end a deadlock, " +
	"since other work made no progress while it was parked; " +
	"either a call that waits for the whole GPU, such as cuMemFree or the first launch of a kernel, " +
	"was waiting for it, " +
	"or so many streams were busy that some shared its hardware queue (AdoptStream avoids both)")

// checksPerLimit is how often the watchdog checks within one stall limit.
const checksPerLimit = 10

// watchdog remembers what was under way at earlier checks. parking.mu guards all of it except calls.
type watchdog struct {
	calls atomic.Pointer[atomic.Int32] // This counts the unfinished driver calls that began since the last check.

	limit          time.Duration
	timer          *time.Timer
	overLimitSince time.Duration       // This is when more than MaxStreams were first seen open, or 0.
	older          []oldCalls          // These count the unfinished calls from before each earlier check.
	queues         map[*Queue]progress // These queues had work at the last check.
}

type oldCalls struct {
	count *atomic.Int32
	since time.Duration
}

type progress struct {
	reached uint64
	since   time.Duration
}

// enter counts a driver call as under way. The caller adds -1 to the result when the call returns.
func (w *watchdog) enter() *atomic.Int32 {
	count := w.calls.Load()
	count.Add(1)
	return count
}

// startWatchdog starts the checks, which repeat for as long as they find streams parked.
func (d *Device) startWatchdog() {
	if d.watchdog.timer == nil {
		d.watchdog.timer = time.AfterFunc(d.watchdog.limit/checksPerLimit, d.checkStall)
	}
}

func (d *Device) checkStall() {
	p, w := d.parking, &d.watchdog
	p.mu.Lock()
	defer p.mu.Unlock()
	now := sys.Now()
	stalled := now-d.stuckSince(now) >= w.limit
	for s := range d.parked {
		// A stalled stream is released one check after onStall, so that its operations can stop using their
		// buffers.
		if s.stalled {
			s.released.Store(s.parkedOn)
			p.unpark(s)
		} else {
			s.stalled = stalled
			if stalled {
				s.onStall()
			}
		}
	}
	if len(d.parked) > 0 {
		w.timer.Reset(w.limit / checksPerLimit)
		return
	}
	w.timer, w.queues, w.overLimitSince = nil, nil, 0
}

// stuckSince returns when the oldest call, copy or wait that has not moved was first seen.
func (d *Device) stuckSince(now time.Duration) time.Duration {
	w, since := &d.watchdog, now
	w.older = append(w.older, oldCalls{w.calls.Swap(new(atomic.Int32)), now})
	// The latest counter stays for one more check, since enter may be about to add to it.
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
	if d.streams <= MaxStreams {
		w.overLimitSince = 0
	} else {
		w.overLimitSince = cmp.Or(w.overLimitSince, now)
		since = min(since, max(d.poller.oldest(now), w.overLimitSince))
	}
	return since
}
