package progress

import (
	"context"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

const (
	// tick is how often chores are done while any link is hot. The keeper looks
	// when two have passed without, so that bounds how long a frame waits if the
	// node's goroutines have all gone away.
	tick = time.Millisecond

	// sweepPeriod is how often links are swept while the node is in use.
	sweepPeriod = 250 * time.Millisecond

	// A goroutine that leaves work behind calls the keeper, which costs a
	// thread's wake-up. After needlessCalls in a row that found a user's
	// goroutine polling again, the calls stop for as long as users poll
	// busyPolls times a tick.
	needlessCalls = 4
	busyPolls     = 8
)

// keeper is the state of the background goroutines.
type keeper struct {
	alarm time.Duration // the period that timer was set to, or 0 if it is off
	timer *time.Timer
	call  chan struct{}
	stop  chan struct{}
	done  sync.WaitGroup

	called      bool
	needless    int
	pollsAtCall uint64
	pollsAtTick uint64

	nextCooling time.Duration
	nextSweep   time.Duration
	sweptCalls  uint64
	sweepAgain  bool
}

func (d *Driver) startBackground() {
	d.alarm, d.timer = sweepPeriod, time.NewTimer(sweepPeriod)
	d.call, d.stop = make(chan struct{}, 1), make(chan struct{})
	d.done.Go(d.watch)
	d.done.Go(d.keep)
}

func (d *Driver) stopBackground() {
	close(d.stop)
	d.watcher.Close()
	d.done.Wait()
	d.timer.Stop()
}

// setAlarm makes the keeper look within period.
func (d *Driver) setAlarm(period time.Duration) {
	if d.alarm == 0 || period < d.alarm {
		d.alarm = period
		d.timer.Reset(period)
	}
}

// postpone is called each tick by a goroutine that polls. While it does, the
// keeper is not needed, and waking it would cost the poller a tenth of its time.
func (d *Driver) postpone() {
	if d.polls-d.pollsAtTick < busyPolls {
		d.needless = 0
	}
	d.pollsAtTick = d.polls
	d.alarm = tick
	d.timer.Reset(2 * tick)
}

// handOver calls the keeper if hot links have work and nobody polls them.
func (d *Driver) handOver() {
	d.calls++
	if d.ClockStopped() {
		d.SetClock(sys.Now())
	}
	changed := len(d.Changed) > 0
	d.absorb()
	d.setAlarm(sweepPeriod)
	holding := d.Held && d.holding()
	d.Held, d.Attention = false, d.parked > 0 || d.Transfers > 0
	if len(d.hot) == 0 || d.called {
		return
	}
	if holding || (changed || d.Attention) && d.turn == 0 && d.needless < needlessCalls {
		d.called, d.pollsAtCall = true, d.polls
		d.call <- struct{}{}
	}
}

// holding reports whether a link keeps back a frame that a user has sent.
func (d *Driver) holding() bool {
	for _, m := range d.hot {
		if m.conn.Holding() {
			return true
		}
	}
	return false
}

// watch serves cold links when they wake.
func (d *Driver) watch() {
	for {
		slots, err := d.watcher.Wait()
		if err != nil {
			return
		}
		d.Lock()
		d.SetClock(sys.Now())
		d.heatReady(slots)
		d.serve()
		d.unlock()
	}
}

func (d *Driver) keep() {
	for {
		select {
		case <-d.stop:
			return
		case <-d.call:
			d.Lock()
			d.answer()
		case <-d.timer.C:
			d.Lock()
			d.look()
		}
		d.unlock()
	}
}

// answer takes up what a goroutine left behind, unless one has come back.
func (d *Driver) answer() {
	d.called = false
	if d.turn == 0 && d.polls == d.pollsAtCall {
		d.needless = 0
		d.serve()
		return
	}
	d.needless++
	d.pass()
	if d.needless < needlessCalls {
		d.serve()
	}
}

// look runs on the timer, and sets it again if there is a reason to.
func (d *Driver) look() {
	d.alarm = 0
	d.chores(sys.Now())
	d.needless = 0
	d.serve()
	if len(d.hot) > 0 {
		d.setAlarm(tick)
	} else if d.sweepAgain || d.calls != d.sweptCalls {
		d.setAlarm(sweepPeriod)
	}
	if d.alarm != tick {
		d.StopClock()
	}
	d.Attention = true // so that the next call sets the alarm and the clock, if they are off
}

// serve polls the hot links in the background. If a user's goroutine has the
// turn it may be waiting for a P, so they get one pass all the same.
func (d *Driver) serve() {
	switch {
	case len(d.hot) == 0 || d.stopped:
	case d.turn != 0:
		d.pass()
	default:
		d.sweepAgain = true
		d.spin(context.Background(), nil)
	}
}
