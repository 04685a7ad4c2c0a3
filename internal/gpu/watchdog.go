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
// that is stuck, and releases the parked streams to end what is most likely a deadlock. Like parking, it
// covers all of the process's GPUs.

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

// watchdog has the timer of the checks. parking.mu guards it.
type watchdog struct {
	limit time.Duration
	timer *time.Timer // It is nil between the last check that found no stream parked, and the next parking.
}

// watched remembers what was under way on one GPU at earlier checks. parking.mu guards all of it except calls.
type watched struct {
	calls atomic.Pointer[atomic.Int32] // This counts the unfinished driver calls that began since the last check.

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
func (w *watched) enter() *atomic.Int32 {
	count := w.calls.Load()
	count.Add(1)
	return count
}

// startWatchdog starts the checks, which repeat for as long as they find streams parked.
func (p *parking) startWatchdog() {
	if p.watchdog.timer == nil {
		p.watchdog.timer = time.AfterFunc(p.watchdog.limit/checksPerLimit, p.checkStall)
	}
}

func (p *parking) checkStall() {
	p.mu.Lock()
	defer p.mu.Unlock()
	w, devices, now := &p.watchdog, openDevices(), sys.Now()
	stuckSince := now
	for _, d := range devices {
		if since := d.stuckSince(now); d.failure() == nil || len(d.parked) > 0 { // A failed GPU holds up no other.
			stuckSince = min(stuckSince, since)
		}
	}
	for _, d := range devices {
		d.releaseStalled(now-min(stuckSince, d.crowdedSince(now)) >= w.limit)
	}
	if p.parked > 0 {
		w.timer.Reset(w.limit / checksPerLimit)
		return
	}
	w.timer = nil
	for _, d := range devices {
		d.watched.queues, d.watched.overLimitSince = nil, 0
	}
}

// releaseStalled releases the GPU's parked streams that the last check found stalled, and tells the others if this
// one does. The time between lets their operations stop using their buffers.
func (d *Device) releaseStalled(stalled bool) {
	for s := range d.parked {
		if s.stalled {
			s.released.Store(s.parkedOn)
			d.parking.unpark(s)
		} else {
			s.stalled = stalled
			if stalled {
				s.onStall()
			}
		}
	}
}

// stuckSince returns when the oldest call or copy that has not moved was first seen.
func (d *Device) stuckSince(now time.Duration) time.Duration {
	w, since := &d.watched, now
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
	return since
}

// crowdedSince returns since when a stream may have waited behind a parked one of the same GPU, as those can that
// were opened later. With few streams, a long wait is only a long kernel.
func (d *Device) crowdedSince(now time.Duration) time.Duration {
	w := &d.watched
	if d.streams <= MaxStreams || len(d.parked) == 0 {
		w.overLimitSince = 0
		return now
	}
	w.overLimitSince = cmp.Or(w.overLimitSince, now)
	return max(d.poller.oldest(now), w.overLimitSince)
}
