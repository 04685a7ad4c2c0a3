package gpu

import (
	"context"
	"sync"

	"github.com/weftcomm/weft/internal/sys/libcuda"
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

type parking struct {
	mu        sync.Mutex
	streams   int
	parked    map[*Stream]struct{}
	exclusive int           // calls under way that wait for the whole GPU
	changed   chan struct{} // closed when one of those three falls; nil if nobody waits

	deferred []func()
	tidying  bool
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
		p.mu.Unlock()
		if p.tryExclude() {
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

// reservedStreams can be made after ReserveStreams with no wait for the GPU.
const reservedStreams = 64

// ReserveStreams is called before a stream may park. About every 40th new stream
// grows a table of the driver's, which waits for the whole GPU, and a connection's
// first copy may need a new stream. So the table is grown now, if nothing is parked.
func (d *Device) ReserveStreams() {
	if !d.parking.tryExclude() {
		return
	}
	defer d.parking.readmit()
	_ = d.Do(func() error { // a failure shows again when a stream is needed
		for range reservedStreams {
			s, err := libcuda.NewStream()
			if err != nil {
				return err
			}
			defer func() { _ = s.Destroy() }()
		}
		return nil
	})
}

// admit counts s as parked if it may be. The lock is held.
func (d *Device) admit(s *Stream) bool {
	p := &d.parking
	if _, parked := p.parked[s]; p.streams > MaxStreams || !parked && (len(p.parked) >= MaxParked || p.exclusive > 0) {
		return false
	}
	if p.parked == nil {
		p.parked = map[*Stream]struct{}{}
	}
	p.parked[s] = struct{}{}
	d.watch()
	return true
}

// dismiss undoes admit.
func (p *parking) dismiss(s *Stream) {
	delete(p.parked, s)
	p.tidy()
	p.announce()
}
