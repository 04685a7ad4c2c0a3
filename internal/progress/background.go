package progress

import (
	"context"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

const (
	// tick is how often housekeeping is done while any link is hot. The background poller steps in after
	// two ticks without any, so that bounds how long a frame waits if the program's goroutines have all left.
	tick = time.Millisecond

	// sweepPeriod is how often links are swept while the node is in use.
	sweepPeriod = 250 * time.Millisecond

	// A goroutine that leaves work behind kicks the background poller, which costs a thread's wake-up. A
	// kick is needless if it finds one of the program's goroutines polling again. After maxNeedlessKicks
	// in a row, the kicks stop for as long as the program polls busyPolls times a tick.
	maxNeedlessKicks = 4
	busyPolls        = 8
)

// background is the state of the background poller and the event loop.
type background struct {
	timerPeriod time.Duration // The timer was set to this period, or is off if it is 0.
	timer       *time.Timer
	kick        chan struct{}
	stop        chan struct{}
	done        sync.WaitGroup

	// kicked is set while a kick has not been handled.
	kicked        bool
	needlessKicks int
	pollsAtKick   uint64
	pollsAtTick   uint64

	nextTick   time.Duration
	nextSweep  time.Duration
	sweptCalls uint64
	// sweepAgain is set if the next sweep is needed even though the program makes no call.
	sweepAgain bool
}

func (d *Driver) startBackground() {
	d.timerPeriod, d.timer = sweepPeriod, time.NewTimer(sweepPeriod)
	d.kick, d.stop = make(chan struct{}, 1), make(chan struct{})
	d.done.Go(d.eventLoop)
	d.done.Go(d.backgroundPoller)
}

func (d *Driver) stopBackground() {
	close(d.stop)
	d.poller.Close()
	d.done.Wait()
	d.timer.Stop()
}

// setTimer makes the background poller run within period.
func (d *Driver) setTimer(period time.Duration) {
	if d.timerPeriod == 0 || period < d.timerPeriod {
		d.timerPeriod = period
		d.timer.Reset(period)
	}
}

// postponeTimer is called each tick by a goroutine that polls. While it does, the background poller is not
// needed, and waking that would cost the goroutine a tenth of its time.
func (d *Driver) postponeTimer() {
	if d.polls-d.pollsAtTick < busyPolls {
		d.needlessKicks = 0
	}
	d.pollsAtTick = d.polls
	d.timerPeriod = tick
	d.timer.Reset(2 * tick)
}

// handOver kicks the background poller if hot links have work and nobody polls them.
func (d *Driver) handOver() {
	d.calls++
	if d.ClockStopped() {
		d.SetClock(sys.Now())
	}
	changed := len(d.Changed) > 0
	d.applyChanges()
	d.setTimer(sweepPeriod)
	holding := d.Held && d.holding()
	d.Held, d.Attention = false, d.parked > 0 || d.Transfers > 0
	if len(d.hot) == 0 || d.kicked {
		return
	}
	if holding || (changed || d.Attention) && d.turn == 0 && d.needlessKicks < maxNeedlessKicks {
		d.kicked, d.pollsAtKick = true, d.polls
		d.kick <- struct{}{}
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

// eventLoop sleeps on the descriptors of the cold links, and polls those that wake.
func (d *Driver) eventLoop() {
	for {
		slots, err := d.poller.Wait()
		if err != nil {
			return
		}
		d.Lock()
		d.SetClock(sys.Now())
		d.makeReadyHot(slots)
		d.pollInBackground()
		d.release()
	}
}

// backgroundPoller polls the hot links when it is kicked, or when its timer shows that nobody else does.
func (d *Driver) backgroundPoller() {
	for {
		select {
		case <-d.stop:
			return
		case <-d.kick:
			d.Lock()
			d.onKick()
		case <-d.timer.C:
			d.Lock()
			d.onTimer()
		}
		d.release()
	}
}

// onKick takes up the work that a goroutine left behind, unless one has come back to poll.
func (d *Driver) onKick() {
	d.kicked = false
	if d.turn == 0 && d.polls == d.pollsAtKick {
		d.needlessKicks = 0
		d.pollInBackground()
		return
	}
	d.needlessKicks++
	d.pollHot()
	if d.needlessKicks < maxNeedlessKicks {
		d.pollInBackground()
	}
}

// onTimer does the housekeeping, polls, and sets the timer again if there is a reason to.
func (d *Driver) onTimer() {
	d.timerPeriod = 0
	d.housekeep(sys.Now())
	d.needlessKicks = 0
	d.pollInBackground()
	if len(d.hot) > 0 {
		d.setTimer(tick)
	} else if d.sweepAgain || d.calls != d.sweptCalls {
		d.setTimer(sweepPeriod)
	}
	if d.timerPeriod != tick {
		d.StopClock()
	}
	d.Attention = true // The next Unlock then restarts the timer and the clock, if they are off.
}

// pollInBackground polls the hot links. If one of the program's goroutines is the spinner, it may be
// waiting for a P, so the links are polled once all the same.
func (d *Driver) pollInBackground() {
	switch {
	case len(d.hot) == 0 || d.stopped:
	case d.turn != 0:
		d.pollHot()
	default:
		d.sweepAgain = true
		d.spin(context.Background(), nil)
	}
}
