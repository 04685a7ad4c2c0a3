package gpu

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// A GPU cannot wake a thread by writing a word, so words are polled. A few
// goroutines spin on their own for a while. After that one goroutine looks at all
// of them, with naps that grow with the time since it last found one.
const (
	spinFor = time.Millisecond
	nap     = 20 * time.Microsecond
	maxNap  = time.Millisecond
)

type poller struct {
	spinners atomic.Int32

	mu      sync.Mutex
	waiters map[*waiter]struct{}
	running bool
	news    time.Duration // when a waiter last came or went
}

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
	p.waiters[w], p.news = struct{}{}, sys.Now()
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
		return ctx.Err()
	}
}

// spin leaves at least half of the Ps to the rest of the program.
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
			p.news = now
		}
		quiet := now - p.news
		p.running = len(p.waiters) > 0
		running := p.running
		p.mu.Unlock()
		if !running {
			return
		}
		if now-checked >= suspectAfter {
			checked = now
			d.suspect()
		}
		runtime.Gosched() // those that it woke wait for this P
		sys.Nap(min(max(quiet/16, nap), maxNap))
	}
}

// oldest returns when the longest of the waits began, or now.
func (p *poller) oldest(now time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	for w := range p.waiters {
		now = min(now, w.since)
	}
	return now
}
