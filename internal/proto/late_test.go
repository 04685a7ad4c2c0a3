package proto

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/wire"
)

// lateRig is a caller and a handler that keeps order, with a clock that the test moves.
type lateRig struct {
	*testing.T
	clock          runClock
	caller, server Engine
	from, to       *Conn
	inbox          *Inbox
}

// newLateRig has the caller's wall clock ahead by skew.
func newLateRig(t *testing.T, skew time.Duration) *lateRig {
	x := &lateRig{T: t}
	x.caller.Clock, x.server.Clock = &x.clock, &x.clock
	x.caller.UnixZero, x.server.UnixZero = 100*time.Hour+skew, 100*time.Hour
	a, b := sim.Pair(sim.Config{MaxEager: 100, MaxData: 100, Room: 1 << 20})
	x.from, x.to = x.caller.newConn(a, wire.Credits{}), x.server.newConn(sim.InMemory{Link: b}, wire.Credits{})
	x.to.guard.(*testGuard).hot = func() bool { return true }
	var err error
	if x.inbox, err = x.server.OpenInbox(0); err != nil {
		t.Fatal(err)
	}
	return x
}

func (x *lateRig) pass(d time.Duration) {
	x.clock.clock += int(d / time.Millisecond)
	x.caller.SetClock(x.clock.Now())
}

// call begins a call with that much time, or with no deadline.
func (x *lateRig) call(left time.Duration) *Op {
	op, spec := new(Op), CallSpec{}
	if left > 0 {
		spec.Deadline = time.Time{}.Add(x.clock.Now() + left)
	}
	if err := x.from.Active.Call(op, 0, nil, mem.Buffer{}, mem.Buffer{}, &spec); err != nil {
		x.Fatal(err)
	}
	return op
}

func (x *lateRig) exchange() {
	for range 10 {
		x.to.Progress()
		x.from.Progress()
	}
}

// next reports whether the handler gets the next call, and whether that was late.
func (x *lateRig) next() (started, late bool) {
	x.exchange()
	if !x.inbox.Next() {
		return false, false
	}
	d := &x.inbox.Current
	if d.Late() && x.to.Active.AwaitsCheck(d) {
		x.Fatal("a call waits for a check that has been answered")
	}
	return !d.Late() || x.to.Active.StartLate(x.inbox), d.Late()
}

func TestClocksThatDisagreeCostOneCheckAndFailNoCall(t *testing.T) {
	for _, skew := range []time.Duration{-3 * time.Hour, -time.Second, -80 * time.Millisecond, time.Second, time.Hour} {
		x := newLateRig(t, skew)
		for i := range 6 {
			if i == 3 { // The caller's machine has been suspended.
				x.caller.UnixZero -= time.Minute
			}
			x.call(50 * time.Millisecond)
			started, late := x.next()
			if left := x.inbox.Current.Incoming.Expiry - x.clock.Now(); !started || late != (i%3 == 0) ||
				left < 50*time.Millisecond {
				t.Fatalf("with a skew of %v, call %d: started %v, late %v, with %v left", skew, i, started, late, left)
			}
			x.pass(time.Second)
		}
	}
}

func TestTimeOnTheWayCountsAgainstADeadline(t *testing.T) {
	x := newLateRig(t, time.Minute)
	short := x.call(time.Second)
	x.call(10 * time.Second)
	x.pass(2 * time.Second)
	if started, _ := x.next(); started {
		t.Fatal("a call was started after its deadline")
	}
	started, _ := x.next()
	if left := x.inbox.Current.Incoming.Expiry - x.clock.Now(); !started || left < 8*time.Second ||
		left > 8010*time.Millisecond {
		t.Errorf("started %v, with %v left; want 8s", started, left)
	}
	if !errors.Is(short.Err, context.DeadlineExceeded) || errors.Is(short.Err, ErrMayHaveTakenEffect) {
		t.Errorf("the first call fails with %v", short.Err)
	}
}

func TestHandlerTakesNoLateCallStraightFromTheLink(t *testing.T) {
	x := newLateRig(t, 0)
	x.call(0)
	x.next()
	x.from.Cancel(x.call(0), context.Canceled)
	x.pass(time.Second)
	if x.inbox.Next() {
		t.Fatal("the handler has the call, and has not seen its cancel")
	}
	if started, _ := x.next(); started {
		t.Error("the call was started")
	}
}

func TestLateCallOfAStoppedCallerWaitsOnlySoLong(t *testing.T) {
	x := newLateRig(t, 0)
	x.call(0)
	x.pass(time.Second)
	x.to.Progress()
	if !x.inbox.Next() || !x.to.Active.AwaitsCheck(&x.inbox.Current) {
		t.Fatal("the call does not wait")
	}
	x.pass(checkPatience)
	if x.to.Active.AwaitsCheck(&x.inbox.Current) || !x.to.Active.StartLate(x.inbox) {
		t.Error("the call is not started")
	}
}

func TestLateCallIsNotStartedUncheckedAfterItsDeadlineOrAClose(t *testing.T) {
	for name, then := range map[string]func(*lateRig){
		"deadline": func(x *lateRig) { x.pass(51 * time.Millisecond) },
		"close":    func(x *lateRig) { x.to.Close() },
	} {
		x := newLateRig(t, 0)
		x.call(50 * time.Millisecond)
		x.pass(time.Second)
		x.to.Progress()
		x.inbox.Next()
		then(x)
		if x.to.Active.AwaitsCheck(&x.inbox.Current) || x.to.Active.StartLate(x.inbox) {
			t.Errorf("after the %s, the call waits or is started", name)
		}
	}
}

func TestLagFromTheHandshakeSavesTheFirstCheck(t *testing.T) {
	x := newLateRig(t, time.Hour)
	x.to.Active.SetClockLag(-time.Hour)
	x.call(50 * time.Millisecond)
	if started, late := x.next(); !started || late {
		t.Errorf("started %v, late %v", started, late)
	}
}
