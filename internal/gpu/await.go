package gpu

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/sys"
)

// A GPU cannot wake a thread by writing a word, so the host polls for marks. A few waiters first spin for up to
// spinFor. After that, one goroutine polls for all waiters. It sleeps between rounds, from nap up to maxNap, and
// longer as the time since a waiter last came or finished grows.
const (
	spinFor = time.Millisecond
	nap     = 20 * time.Microsecond
	maxNap  = time.Millisecond
)

// poller holds the goroutines that wait for marks.
type poller struct {
	spinners atomic.Int32

	mu         sync.Mutex
	waiters    map[*waiter]struct{}
	running    bool
	lastChange time.Duration // This is when a waiter was last added or completed.
}

// waiter waits until word has reached mark.
type waiter struct {
	word  *atomic.Uint64
	mark  uint64
	done  chan error
	since time.Duration
}

func (d *Device) await(ctx context.Context, word *atomic.Uint64, mark uint64) error {
	if word.Load() >= mark || d.poller.spin(ctx, word, mark) {
		return nil
	}
	p, w := &d.poller, &waiter{word, mark, make(chan error, 1), sys.Now()}
	p.mu.Lock()
	if p.waiters == nil {
		p.waiters = map[*waiter]struct{}{}
	}
	p.waiters[w], p.lastChange = struct{}{}, sys.Now()
	if !p.running {
		p.running = true
		go d.poll()
	}
	p.mu.Unlock()
	select {
	case err := <-w.done:
		return err
	case <-ctx.Done():
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.waiters, w)
		return errs.Context(ctx)
	}
}

// spin polls word for up to spinFor, and reports whether it reached mark. It gives up at once rather than let
// spinners take more than half of GOMAXPROCS.
func (p *poller) spin(ctx context.Context, word *atomic.Uint64, mark uint64) bool {
	defer p.spinners.Add(-1)
	if int(p.spinners.Add(1)) > runtime.GOMAXPROCS(0)/2 {
		return false
	}
	for began := sys.Now(); sys.Now()-began < spinFor && ctx.Err() == nil; sys.Yield() {
		for range 2000 {
			if word.Load() >= mark {
				return true
			}
		}
	}
	return false
}

// poll is the goroutine that polls for all waiters. It ends when there are none.
func (d *Device) poll() {
	p := &d.poller
	for checked := sys.Now(); ; {
		now, fault := sys.Now(), d.failure()
		p.mu.Lock()
		for w := range p.waiters {
			switch {
			case w.word.Load() >= w.mark:
				w.done <- nil
			case fault != nil:
				w.done <- fault
			default:
				continue
			}
			delete(p.waiters, w)
			p.lastChange = now
		}
		quiet := now - p.lastChange
		p.running = len(p.waiters) > 0
		running := p.running
		p.mu.Unlock()
		if !running {
			return
		}
		if now-checked >= healthCheckAfter {
			checked = now
			d.checkHealth()
		}
		runtime.Gosched() // The goroutines that were just woken are queued on this P, which Nap would keep.
		sys.Nap(min(max(quiet/16, nap), maxNap))
	}
}

// oldest returns when the longest current wait began, or now if there is none.
func (p *poller) oldest(now time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	for w := range p.waiters {
		now = min(now, w.since)
	}
	return now
}
