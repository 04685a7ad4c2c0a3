package gpu

import (
	"context"
	"sync"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// A parked stream blocks its hardware queue, and all the work that the driver puts behind it there. The driver
// has 8 queues for kernels and fewer for copies. It gives a stream an idle queue if it can, and otherwise the
// next in turn, so with enough busy streams even one parked stream stops an eighth of them. Hence streams park
// only while they are few.
//
// Calls that wait for the whole GPU, such as cuMemFree, wait for parked streams too, and hold up the copies that
// would release them. Weft makes such calls only while no stream is parked, and suspends parking meanwhile.
// That holds across the process, since pinned memory and peer access tie its GPUs together.
const (
	// A stream may park if at most MaxStreams are open, and fewer than MaxParked
	// others are parked.
	MaxStreams = 4
	MaxParked  = 3
)

// processParking is the parking of all Devices.
var processParking = parking{watchdog: watchdog{limit: stallLimit}}

// parking tracks the parked streams, and the calls that must not overlap them.
type parking struct {
	mu        sync.Mutex
	parked    int           // This counts the parked streams of all GPUs.
	suspended int           // This counts the calls under way that wait for the whole GPU.
	changed   chan struct{} // This is closed when a count shrinks, here or in a Device. It is nil if nobody waits.

	deferred []func() // These run in order once no stream is parked.
	draining bool     // A goroutine is running deferred.

	watchdog watchdog
}

// changeSignal returns a channel that the next broadcast closes. The caller of either holds p.mu.
func (p *parking) changeSignal() <-chan struct{} {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return p.changed
}

func (p *parking) broadcast() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// trySuspend keeps streams from parking until resume. It reports false, and does nothing, if one is parked.
func (p *parking) trySuspend() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.parked == 0 {
		p.suspended++
	}
	return p.parked == 0
}

// suspend is like trySuspend, but waits until no stream is parked.
func (p *parking) suspend(ctx context.Context) error {
	for {
		p.mu.Lock()
		changed := p.changeSignal()
		p.mu.Unlock()
		if p.trySuspend() {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return errs.Context(ctx)
		}
	}
}

func (p *parking) resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.suspended--
	p.broadcast()
}

// whenUnparked runs f in the background, at a time when no stream is parked. Such functions run one at a time.
func (d *Device) whenUnparked(f func()) {
	p := d.parking
	p.mu.Lock()
	defer p.mu.Unlock()
	p.deferred = append(p.deferred, f)
	p.runDeferred()
}

func (p *parking) backlog() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.deferred)
}

// runDeferred starts a goroutine for the deferred functions, unless a stream is parked. The caller holds p.mu.
func (p *parking) runDeferred() {
	if p.draining || len(p.deferred) == 0 || p.parked > 0 {
		return
	}
	p.draining = true
	p.suspended++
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
		p.deferred, p.draining = nil, false
		p.suspended--
		p.broadcast()
	}()
}

// reservedStreams is how many streams can be created after reserveStreams without a wait for the GPU.
const reservedStreams = 64

// AllowParking is called before the stream's first Park.
func (s *Stream) AllowParking() {
	s.mayPark = true
	s.device.lanes.parkers.Add(1)
	s.device.reserveStreams()
}

// reserveStreams grows the driver's table of streams now, if nothing is parked. Otherwise about every 40th new
// stream would do that, which waits for the whole GPU.
func (d *Device) reserveStreams() {
	if !d.parking.trySuspend() {
		return
	}
	defer d.parking.resume()
	_ = d.Do(func() error { // A failure shows again when a stream is needed.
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

// tryPark records s as parked if the limits allow that, and reports whether it did.
// The caller holds d.parking.mu.
func (d *Device) tryPark(s *Stream) bool {
	p := d.parking
	_, parked := d.parked[s]
	if d.streams > MaxStreams || !parked && (len(d.parked) >= MaxParked || p.suspended > 0) {
		return false
	}
	if !parked {
		d.parked[s] = struct{}{}
		p.parked++
	}
	p.startWatchdog()
	return true
}

// unpark undoes tryPark. The caller holds p.mu.
func (p *parking) unpark(s *Stream) {
	delete(s.device.parked, s)
	p.parked--
	p.runDeferred()
	p.broadcast()
}
