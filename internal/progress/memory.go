package progress

import (
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
)

// This file has the Driver of a node in memory, which may be in a bubble of testing/synctest. The clock of a
// bubble stands still until every goroutine is blocked on a channel that was made in it. So nothing here spins
// or waits in the kernel. There is no timer either, since that would keep a deadlock from being reported.
//
// One rule takes the place of all that: whoever makes a link hot kicks the background poller, and that
// sleeps only when every link is cold.

// StartInMemory is Start for connections whose links are all transport.Notifiers.
func (d *Driver) StartInMemory(e *proto.Engine) {
	d.opened = time.Now()
	d.poller = &noDescriptors{interrupt: make(chan struct{}, 1)}
	d.waiters = &sync.Pool{New: makeWaiter} // A Waiter's channel must not enter or leave a bubble.
	d.engine, e.StartClock = e, d.SetClock
	e.StopClock()
	d.ports.Store(new([]transport.Port))

	// With no P to spin on, the node is crowded for good, and a goroutine that must wait parks at once.
	d.procs.Store(0)
	d.crowd.score.Store(maxCrowd)

	// No housekeeping falls due, and no use of the node asks for a sweep.
	d.schedule.nextCheck.at.Store(math.MaxInt64)
	d.schedule.sweepAgain.Store(true)

	d.tasks.Go(d.runInMemory)
}

func (d *Driver) inMemory() bool { return !d.opened.IsZero() }

// runInMemory is the background poller.
func (d *Driver) runInMemory() {
	p := &poller{driver: d}
	for p.sleep(inPoller) {
		for hot := p.hotLinks(); len(hot) > 0; hot = p.hotLinks() {
			for _, m := range hot {
				m.pollOrCool()
			}
			runtime.Gosched()
		}
		p.finish()
	}
}

// pollOrCool gives a hot link one turn, and arms it if nothing moves. It waits for the lock, since no timer
// would come back to a link that it had skipped.
func (m *Member) pollOrCool() {
	m.contend()
	defer m.unlockAfterPoll()
	if m.hot.Load() && !m.progress(nil) {
		m.cool()
	}
}

// noDescriptors is a descriptorSet that never reports any, so that only Interrupt and Close end a Wait.
type noDescriptors struct {
	interrupt chan struct{}
	closed    atomic.Bool
}

func (*noDescriptors) Add(_, _ int, _ bool) error    { return nil }
func (*noDescriptors) Change(_, _ int, _ bool) error { return nil }
func (*noDescriptors) Remove(int)                    {}
func (*noDescriptors) Check(*sys.Events)             {}
func (s *noDescriptors) Wait(*sys.Events)            { <-s.interrupt }
func (s *noDescriptors) Closed() bool                { return s.closed.Load() }

func (s *noDescriptors) Interrupt() {
	select {
	case s.interrupt <- struct{}{}:
	default:
	}
}

func (s *noDescriptors) Close() {
	s.closed.Store(true)
	s.Interrupt()
}
