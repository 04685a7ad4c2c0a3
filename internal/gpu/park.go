package gpu

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// A stream that is parked on a wait blocks its hardware queue, and all that the
// driver puts behind it there. The driver has 8 queues for kernels and fewer for
// copies. It gives a stream an idle one if it can, and else the next in turn, so
// with enough busy streams even one parked wait stops an eighth of them. Hence
// streams park only while they are few.
//
// Calls that wait for the whole GPU, such as cuMemFree, wait for parked streams
// too, and hold up the copies that would release them. Weft makes its own only
// while none is parked.
const (
	// A stream may park if at most MaxStreams are open, and fewer than MaxParked
	// others are parked.
	MaxStreams = 4
	MaxParked  = 3
)

// StallLimit is how long Weft's own work may be stuck while streams are parked,
// before they are released with ErrStalled.
var StallLimit = 10 * time.Second

// ErrStalled is the error of a stream that was released to end a deadlock.
var ErrStalled = errors.New("the GPU has made none of Weft's copies for a long time while this stream was parked; " +
	"a call that waits for the whole GPU, such as cuMemFree or the first launch of a kernel, is likely waiting for the stream")

type parking struct {
	mu        sync.Mutex
	streams   int
	parked    map[*Stream]struct{}
	exclusive int           // calls under way that wait for the whole GPU
	changed   chan struct{} // closed when one of those three falls; nil if nobody waits

	deferred []func()
	tidying  bool

	watchdog *time.Timer
	calls    calls
	stuck    map[*Queue]uint64 // what each had reached at the last look, if it had more to do
	left     uint64            // calls.left at the last look, if one was under way
	looks    int               // in a row that found something stuck
}

// calls counts the driver calls that a node's progress depends on.
type calls struct{ entered, left atomic.Uint64 }

func (c *calls) enter() *calls { c.entered.Add(1); return c }
func (c *calls) leave()        { c.left.Add(1) }

// serve is Do for such a call.
func (d *Device) serve(f func() error) error {
	defer d.parking.calls.enter().leave()
	return d.Do(f)
}

func (p *parking) change() <-chan struct{} {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return p.changed
}

func (p *parking) announce() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// tryExclude keeps streams from parking until readmit, unless one is parked.
func (p *parking) tryExclude() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.parked) == 0 {
		p.exclusive++
	}
	return len(p.parked) == 0
}

// exclude is tryExclude that waits.
func (p *parking) exclude(ctx context.Context) error {
	for {
		p.mu.Lock()
		changed := p.change()
		if p.mu.Unlock(); p.tryExclude() {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (p *parking) readmit() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.exclusive--
	p.announce()
}

// later has f run in the background, at a time when no stream is parked.
func (d *Device) later(f func()) {
	p := &d.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	p.deferred = append(p.deferred, f)
	p.tidy()
}

func (p *parking) backlog() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.deferred)
}

func (p *parking) tidy() {
	if p.tidying || len(p.deferred) == 0 || len(p.parked) > 0 {
		return
	}
	p.tidying = true
	p.exclusive++
	go func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		for len(p.deferred) > 0 {
			f := p.deferred[0]
			p.deferred = p.deferred[1:]
			p.mu.Unlock()
			f()
			p.mu.Lock()
		}
		p.deferred, p.tidying = nil, false
		p.exclusive--
		p.announce()
	}()
}

// admit counts s as parked if it may be. The lock is held.
func (d *Device) admit(s *Stream) bool {
	p := &d.parking
	if _, parked := p.parked[s]; parked {
		return true
	}
	if p.streams > MaxStreams || len(p.parked) >= MaxParked || p.exclusive > 0 {
		return false
	}
	if p.parked == nil {
		p.parked = map[*Stream]struct{}{}
	}
	if p.parked[s] = struct{}{}; p.watchdog == nil {
		p.watchdog = time.AfterFunc(StallLimit/stallLooks, d.look)
	}
	return true
}

// dismiss undoes admit.
func (p *parking) dismiss(s *Stream) {
	delete(p.parked, s)
	p.tidy()
	p.announce()
}

const stallLooks = 10

// look is the watchdog. It runs for as long as it finds streams parked.
func (d *Device) look() {
	p := &d.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.looks++; !d.stalled() || len(p.parked) == 0 {
		p.looks = 0
	}
	if p.looks >= stallLooks {
		for s := range p.parked {
			s.onStall()
			s.released.Store(s.parkedOn)
			p.dismiss(s)
		}
	}
	if len(p.parked) == 0 {
		p.watchdog, p.looks = nil, 0
	} else {
		p.watchdog.Reset(StallLimit / stallLooks)
	}
}

// stalled reports whether a call or a queue has not moved since the last look.
func (d *Device) stalled() (stalled bool) {
	p, stuck := &d.parking, map[*Queue]uint64{}
	left := p.calls.left.Load()
	stalled, p.left = p.calls.entered.Load() != left && left == p.left, left
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	for q := range d.pool.queues {
		if reached := q.reached.Load(); reached != q.issued.Load() {
			before, was := p.stuck[q]
			stalled, stuck[q] = stalled || was && before == reached, reached
		}
	}
	p.stuck = stuck
	return stalled
}
