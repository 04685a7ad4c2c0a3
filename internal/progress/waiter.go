package progress

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/weftcomm/weft/internal/container"
)

// Waiter is what one goroutine needs to wait: to spin, and to sleep. It implements proto.Waiter.
//
// To sleep, call Prepare, subscribe the Waiter to some operations, call Sleep, and unsubscribe it.
type Waiter struct {
	poller

	asleep     atomic.Bool // It is set from Prepare on. Whoever clears it ends the sleep.
	wake       chan struct{}
	woken      bool // The Waiter counts in Driver.runnable.
	lastWakeUp uint64

	place container.Node[Waiter] // This is its place in Member.sleepers.

	_        cpu.CacheLinePad
	spinning atomic.Bool
	_        cpu.CacheLinePad
}

// sharedWaiters serves every Driver that is not in memory. A Pool keeps its values for each P, which is what
// attend and noteWakeUp build on.
var sharedWaiters = sync.Pool{New: makeWaiter}

func makeWaiter() any {
	w := &Waiter{wake: make(chan struct{}, 1)}
	w.self, w.place.Item = w, w
	return w
}

// NewWaiter returns a Waiter for d's operations. The caller must Free it.
func (d *Driver) NewWaiter() *Waiter {
	w := d.waiters.Get().(*Waiter)
	w.driver = d
	return w
}

// Free gives up a Waiter that is subscribed to nothing.
func (w *Waiter) Free() {
	pool := w.driver.waiters
	w.driver = nil
	pool.Put(w)
}

// Prepare has Wake end the next Sleep.
func (w *Waiter) Prepare() {
	w.driver.parked.Add(1)
	w.asleep.Store(true)
}

// Wake ends the sleep, if one has been prepared.
func (w *Waiter) Wake() {
	if !w.asleep.CompareAndSwap(true, false) {
		return
	}
	d := w.driver
	d.runnable.Add(1)
	d.parked.Add(-1)
	d.noteWakeUp(w)
	w.wake <- struct{}{}
}

// Sleep returns after Wake, or when the context ends.
func (w *Waiter) Sleep(ctx context.Context) {
	w.sleep(ctx)
	w.resume()
}

// sleep is Sleep that leaves the goroutine counted as runnable, until resume.
func (w *Waiter) sleep(ctx context.Context) {
	w.driver.handOverToSleep()
	if done := ctx.Done(); done != nil {
		select {
		case <-w.wake:
			w.woken = true
			return
		case <-done:
		}
		if w.asleep.CompareAndSwap(true, false) {
			w.driver.parked.Add(-1)
			return
		}
	}
	<-w.wake
	w.woken = true
}

// resume ends the time in which the goroutine counts as runnable. The last of a batch has polling go on.
func (w *Waiter) resume() {
	if !w.woken {
		return
	}
	w.woken = false
	if w.driver.runnable.Add(-1) == 0 {
		w.driver.endBatch()
	}
}
