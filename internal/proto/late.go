package proto

import (
	"time"

	"github.com/weftcomm/weft/internal/wire"
)

// This file keeps a call from being started long after its caller has given it up. That happens when this process has
// been stopped, or the path has stalled: the frame that cancels the call is then behind it, or has found no room.
//
// A call has a stamp from its caller's clock. If that shows it to be late, this side sends a CallCheck. The answer
// follows every CallCancel that was due, so the call waits for it. A stamp alone never fails a call, since it
// cannot tell a slow path from clocks that disagree.

const (
	// maxTransit is how long a call may take to arrive without being late. For one with a deadline the limit is at
	// most half of its time, and at least minTransit, which is above the error of two stamps.
	maxTransit = 100 * time.Millisecond
	minTransit = 3 * wire.StampUnit

	// checkPatience bounds the wait for an answer, so that a caller that is stopped holds up no handler for long.
	checkPatience = time.Second
)

// callChecks is a connection's CallCheck frames. One is open at a time in each direction.
type callChecks struct {
	// usualLag is this side's clock less the stamp of a frame that has come at once.
	usualLag time.Duration

	// The checks are numbered from 1. These are the latest that a call needs, that is sent, and that is answered.
	wanted, asked, answered uint64

	answerQueued bool // A CallCheckAck waits in Conn.control.

	// roughStamp gives dateStamp for as long as the engine has this date.
	date      time.Duration
	dateStamp wire.Stamp
}

// SetClockLag says by how much the handshake has found this side's clock to be ahead of the peer's.
func (am *ActiveMessages) SetClockLag(lag time.Duration) { am.checks.usualLag = lag }

// roughStamp returns the stamp of the first call in this tick. It saves most calls a reading of the clock.
// The engine's date itself can be much older, on a node that was idle.
func (am *ActiveMessages) roughStamp() wire.Stamp {
	k, e := &am.checks, am.conn.engine
	if date := e.date(); date != k.date || k.dateStamp == 0 {
		k.date, k.dateStamp = date, e.stamp(e.Clock.Now())
	}
	return k.dateStamp
}

// stamp returns the stamp for a time on the Engine's Clock, or 0 if the engine's calls have none.
func (e *Engine) stamp(now time.Duration) wire.Stamp {
	if e.UnixZero == 0 {
		return 0
	}
	return wire.StampOf(e.UnixZero + now)
}

// transit returns how long a frame with that stamp, which came at that time, seems to have taken.
func (am *ActiveMessages) transit(sent wire.Stamp, arrived time.Duration) time.Duration {
	return sent.Until(am.conn.engine.UnixZero + arrived - am.checks.usualLag)
}

// isLate reports whether a call that has just arrived needs a check. It was sent with that much time left, or with 0.
func (am *ActiveMessages) isLate(d *Delivery, left time.Duration) bool {
	if d.sent == 0 {
		return false
	}
	transit := am.transit(d.sent, d.arrived)
	if left == 0 || transit.Abs() > maxTransit {
		return transit.Abs() > maxTransit
	}
	if transit < 0 {
		am.checks.usualLag += transit
	}
	return transit > max(left/2, minTransit)
}

// requestCheck returns the number of a check whose answer will leave the peer after now.
func (am *ActiveMessages) requestCheck() uint64 {
	k := &am.checks
	k.wanted = k.asked + 1
	wanted := k.wanted
	am.askIfDue()
	return wanted
}

func (am *ActiveMessages) askIfDue() {
	if k := &am.checks; k.wanted > k.asked && k.asked == k.answered {
		k.asked++
		am.conn.queueControl(wire.Header{Kind: wire.CallCheck})
	}
}

func (am *ActiveMessages) onCallCheck(h wire.Header) bool {
	c := am.conn
	if am.checks.answerQueued {
		return c.violation(tooManyReads, h)
	}
	am.checks.answerQueued = true
	c.queueControl(wire.Header{Kind: wire.CallCheckAck, A: uint64(c.engine.stamp(c.engine.Clock.Now()))})
	return true
}

func (am *ActiveMessages) onCallCheckAck(h wire.Header) bool {
	k := &am.checks
	if k.asked == k.answered {
		return am.conn.violation("an answer to a check that was not asked for", h)
	}
	k.answered++
	k.usualLag += am.transit(wire.Stamp(h.A), am.conn.engine.Clock.Now())
	am.askIfDue()
	return true
}

// Late reports whether d is a call that may not start while AwaitsCheck is true.
func (d *Delivery) Late() bool { return d.check != 0 }

// AwaitsCheck reports whether a Late call has yet to learn if its caller still waits. Nothing announces its end.
func (am *ActiveMessages) AwaitsCheck(d *Delivery) bool {
	now, call := am.conn.engine.Clock.Now(), d.Incoming
	expired := call.Expiry != 0 && now >= call.Expiry
	return call.open && !expired && am.checks.answered < d.check && now-d.arrived < checkPatience
}

// closedUnchecked reports whether this side has closed before a Late call's check was answered.
func (am *ActiveMessages) closedUnchecked(d *Delivery) bool {
	return am.checks.answered < d.check && (am.conn.closing || am.conn.engine.closeErr() != nil)
}

// countTransit takes the time that a Late call was on its way from its deadline, if a check has compared the clocks.
func (am *ActiveMessages) countTransit(d *Delivery) {
	call := d.Incoming
	if call.Expiry == 0 || am.checks.answered < d.check {
		return
	}
	if transit := am.transit(d.sent, d.arrived) - minTransit; transit > 0 {
		d.arrived -= transit
		call.Expiry = max(call.Expiry-transit, 1)
	}
}

// StartLate reports whether the handler is to get in's Current message, which is Late and no longer AwaitsCheck.
func (am *ActiveMessages) StartLate(in *Inbox) bool {
	run := am.mayStart(&in.Current, in.Counts)
	am.conn.pumpSoon()
	return run
}
