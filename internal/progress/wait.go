package progress

import (
	"context"
	"runtime"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

// One wait in passEvery makes a pass, even though its own link has what it wants. It is a power of two.
const passEvery = 128

// MayUseFastPath reports whether a wait may look at this link alone. If not, it is to go through Wait.
func (m *Member) MayUseFastPath() bool {
	m.use.polls++
	if m.use.polls%passEvery == 0 {
		m.passDue = true
		return false
	}
	return m.hot.Load() && !m.driver.Crowded()
}

// Wait returns nil when the operation that op holds now has completed, or else the context's error.
// It may release the lock meanwhile. The operation is the connection's, or one that it has adopted.
func (m *Member) Wait(ctx context.Context, op *proto.Op) error {
	if !op.Pending() {
		return nil
	}
	if !m.passDue && m.MayUseFastPath() {
		m.conn.TryComplete(op)
		if op.Pending() {
			m.progress(op)
		}
		if !op.Pending() {
			return nil
		}
	}
	return m.wait(ctx, op)
}

func (m *Member) wait(ctx context.Context, op *proto.Op) error {
	d, mark := m.driver, op.Mark()
	ended := func() bool { return op.Mark() != mark }
	w := d.NewWaiter()
	defer w.Free()
	d.noteUse()
	if op.Patient() {
		w.beginPatience()
		defer w.endPatience()
	}
	for {
		if d.maySpin() {
			m.spin(ctx, w, op, ended)
		} else {
			m.pollWhileMoving(ctx, op, ended)
		}
		if !ended() && ctx.Err() == nil {
			m.park(ctx, w, op, ended)
		}
		if ended() {
			return nil
		}
		if ctx.Err() != nil {
			return errs.Context(ctx)
		}
	}
}

// spin releases the lock while it spins. It makes a pass at once if one is due.
func (m *Member) spin(ctx context.Context, w *Waiter, op *proto.Op, ended func() bool) {
	passDue := m.passDue
	m.passDue = false
	m.use.polls++
	m.heat()
	m.attend(w)
	w.home, w.want = m, op
	contended := op.Contended()
	m.whileUnlocked(func() { w.spin(ctx, ended, passDue, contended) })
}

// whileUnlocked runs a function that polls, and then takes the lock again, also after a panic.
func (m *Member) whileUnlocked(poll func()) {
	returned := false
	defer func() {
		m.Lock()
		m.spared = !returned
	}()
	m.unlockAfterPoll()
	poll()
	returned = true
}

// pollWhileMoving polls a link that has work, for a goroutine that is not to spin. Frames that are held back
// stay so, since the goroutines that run next may add to them.
func (m *Member) pollWhileMoving(ctx context.Context, op *proto.Op, ended func() bool) {
	c := m.conn
	for (m.hot.Load() || c.Changed) && !c.Holding() && !ended() {
		m.heat()
		if !m.progress(op) || ctx.Err() != nil {
			return
		}
		if m.wanted.Load() != 0 {
			m.whileUnlocked(runtime.Gosched)
		}
	}
}

// park releases the lock and sleeps, until op completes, the link has work, or the context ends.
func (m *Member) park(ctx context.Context, w *Waiter, op *proto.Op, ended func() bool) {
	c := m.conn
	if (m.hot.Load() || c.Changed) && !c.Holding() {
		m.cool()
	}
	if ended() {
		return
	}
	m.attend(nil)
	m.forgetReader()
	w.Prepare()
	c.Subscribe(op, w)
	m.sleepers.Push(&w.place)
	m.unlockAfterPoll()

	w.sleep(ctx)

	// The goroutine counts as runnable until it has polled, so that its link is not reported again.
	defer w.resume()
	if !m.mu.TryLock() {
		w.resume()
		m.contend()
	}
	m.sleepers.Remove(&w.place)
	c.Unsubscribe(op, w)
	if m.nominee == w {
		m.nominee = nil
		m.progress(op)
		m.coolOrLeaveWork()
	}
}

// Poll looks once for anything that has arrived. It may release the lock meanwhile.
func (m *Member) Poll() {
	m.use.polls++
	if !m.conn.Ended() {
		m.heat()
		m.progress(nil)
	}
	w := m.driver.NewWaiter()
	defer w.Free()
	m.attend(w)
	w.home = m
	m.whileUnlocked(w.passOnce)
}

// Poll looks once for anything that has arrived, on any link.
func (d *Driver) Poll() {
	w := d.NewWaiter()
	defer w.Free()
	w.checkDue = true
	w.passOnce()
}

// Spin polls, unless the node is crowded, until done reports true or spinning no longer pays. It is for
// waits that no one connection guards. A poll stops when want completes, and home is polled most; either
// may be nil.
func (w *Waiter) Spin(ctx context.Context, home *Member, want *proto.Op, done func() bool) {
	if w.driver.maySpin() {
		w.home, w.want = home, want
		w.spin(ctx, done, false, false)
	}
}

// Wait is Member.Wait for one of the engine's own operations, and needs no lock.
func (d *Driver) Wait(ctx context.Context, op *proto.Op) error {
	if !op.Running() {
		return nil
	}
	w := d.NewWaiter()
	defer w.Free()
	w.Spin(ctx, nil, op, func() bool { return !op.Running() })
	return w.SleepOn(ctx, op)
}

// SleepOn returns nil when one of the engine's own operations has completed, or else the context's error.
func (w *Waiter) SleepOn(ctx context.Context, op *proto.Op) error {
	if op.Running() && ctx.Err() == nil {
		e := w.driver.engine
		w.Prepare()
		if !e.Subscribe(op, w) {
			w.Wake()
		}
		w.Sleep(ctx)
		e.Unsubscribe(op, w)
	}
	if op.Running() {
		return errs.Context(ctx)
	}
	return nil
}
