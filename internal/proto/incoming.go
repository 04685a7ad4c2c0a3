package proto

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/wire"
)

// This file is the handler's side of a call. A call is open from its arrival until its answer has been posted,
// or until nobody waits for one.

// IncomingCall is a call of the peer's. A handler may keep it for as long as it likes, so it is never reused.
type IncomingCall struct {
	// Conn, Number and Expiry never change once a handler has the call, and need no lock. Expiry is the deadline on
	// the Engine's Clock, or is 0.
	Conn   *Conn
	Number uint64
	Expiry time.Duration

	// Watch is for the layer above, which sets it once. Its Cancel is called if the call ends after that.
	Watch atomic.Pointer[CallWatch]

	ended atomic.Pointer[error]

	id       uint16 // This is the handler's id.
	open     bool
	started  bool
	answered bool
	unwanted bool // The caller has given it up, has closed or is lost.

	// Concurrent is set if the call is a Job's, and so is certain to end. It never changes.
	Concurrent bool
}

// CallWatch is the context of a call.
type CallWatch struct {
	Context context.Context
	Cancel  context.CancelCauseFunc
}

// Ended says why nothing more is to be done for the call, if that is so. It needs no lock. An answer
// does not end a call, since its handler may have more to do.
func (call *IncomingCall) Ended() error {
	if why := call.ended.Load(); why != nil {
		return *why
	}
	return nil
}

// farDeadline is how far off a deadline must be for the age of the engine's date not to matter.
const farDeadline = time.Second

// Expired reports whether the call's deadline has passed. It needs no lock, and reads no clock for one that is far off.
func (call *IncomingCall) Expired() bool {
	if call.Expiry == 0 {
		return false
	}
	e := call.Conn.engine
	if date := e.now.Load(); date != stoppedClock && call.Expiry-time.Duration(date) > farDeadline {
		return false
	}
	return e.Clock.Now() >= call.Expiry
}

// Open reports whether the caller waits for an answer, as far as this side knows.
func (call *IncomingCall) Open() bool { return call.open }

// Answered reports whether a reply or a failure has been sent.
func (call *IncomingCall) Answered() bool { return call.answered }

// ErrCallExpired is why a call has ended whose deadline has passed at its caller. It does not cancel the
// call's Watch, whose own deadline is about to pass.
var ErrCallExpired = fmt.Errorf("%w: %w", ErrAbandoned, context.DeadlineExceeded)

var errCallCancelled = fmt.Errorf("%w: its context was cancelled", ErrAbandoned)

func (call *IncomingCall) end(why *error) {
	if before := call.ended.Load(); before != nil && before != &ErrCallExpired {
		return
	}
	call.ended.Store(why)
	if w := call.Watch.Load(); w != nil && why != &ErrCallExpired {
		w.Cancel(*why)
	}
}

// callsPerSlab is how many IncomingCalls are allocated at once.
const callsPerSlab = 32

// readyCall allocates the next call, if need be. Between two calls, that adds nothing to their latency.
func (am *ActiveMessages) readyCall() {
	if len(am.slab) == 0 {
		am.slab = make([]IncomingCall, callsPerSlab)
	}
}

func (am *ActiveMessages) newCall() *IncomingCall {
	am.readyCall()
	call := &am.slab[0]
	am.slab = am.slab[1:]
	return call
}

// refusal says why a call that has just arrived is not to be started, if there is a reason.
func (am *ActiveMessages) refusal() (why wire.CallFailure, refused bool) {
	if am.conn.engine.draining.Load() || am.conn.closingReceived {
		return wire.ShuttingDown, true
	}
	return wire.TooManyCalls, am.open.Len() >= wire.MaxOpenCalls
}

// openCall fills in call, which is zero, for a request that has just arrived with that much time left, or with 0.
func (am *ActiveMessages) openCall(call *IncomingCall, d *Delivery, id int, left time.Duration) {
	call.Conn, call.Number, call.id, call.open = am.conn, d.Call, uint16(id), true
	if left > 0 {
		call.Expiry = d.arrived + left
	}
	d.Incoming = call
	am.open.Add(d.Call, call)
}

func (am *ActiveMessages) closeCall(call *IncomingCall) {
	call.open = false
	am.open.Remove(call.Number)
}

func (am *ActiveMessages) replyPosted(number uint64) {
	if call := am.open.Get(number); call != nil {
		call.answered = true
		am.closeCall(call)
	}
}

// A call needs time for its handler, and for its request and reply to travel. The second part is taken as a
// share of all its time, up to a limit.
const (
	travelShare = 8
	maxTravel   = 20 * time.Millisecond
)

// tooLate reports whether a call that has waited for its handler would miss its deadline. A queue that is longer
// than the callers' patience would otherwise start each call just before its deadline, and finish none in time.
// The handler's time is only a guess, so a call that has over half of its time left is always started.
func (am *ActiveMessages) tooLate(d *Delivery, typical time.Duration) bool {
	now := am.conn.engine.Clock.Now()
	waited, left := now-d.arrived, d.Incoming.Expiry-now
	needed := 2*typical + min((waited+left)/travelShare, maxTravel)
	return left <= min(needed, waited)
}

// One poll takes some tens of KiB at most, or some tens of frames if those arrive in memory. Frames are weighed so
// that a poll which has stopped at either limit, and so may have left frames in the link, has at least burstWeight.
const (
	slotWeight  = 512
	burstWeight = 16 << 10

	// burstPolls is enough for all that a channel's credit allows.
	burstPolls = 32
)

// lookForCancels precedes the start of a message that has waited. After a burst of calls, as when this process has
// been stopped, it takes in the rest of what has arrived, since the frames that cancel them come last.
func (am *ActiveMessages) lookForCancels() {
	c := am.conn
	if am.open.Len() == 0 || am.newWeight() < burstWeight {
		return
	}
	for range burstPolls {
		am.lookedAt, am.callWeight = c.Counts.Received, 0
		c.catchUp()
		if weight := am.newWeight(); c.ended || !c.gotFrames || weight > 0 && weight < burstWeight {
			return
		}
	}
}

// frameWeight is the weight of a frame without its payload.
func (am *ActiveMessages) frameWeight() int {
	if am.conn.peeker != nil {
		return slotWeight
	}
	return wire.HeaderSize
}

// newWeight weighs what has come since lookForCancels last polled.
func (am *ActiveMessages) newWeight() int {
	return int(am.conn.Counts.Received-am.lookedAt)*am.frameWeight() + am.callWeight
}

// mayStart reports whether a message that has waited in a queue is still to be handled.
func (am *ActiveMessages) mayStart(d *Delivery, counts *HandlerCounts) bool {
	call := d.Incoming
	if d.Late() {
		am.countTransit(d)
	}
	switch {
	case call != nil && call.unwanted:
	case am.closedUnchecked(d):
		if call.open {
			am.fail(call, wire.ShuttingDown, 0, "")
		}
	case call != nil && call.open && call.Expiry != 0 && am.tooLate(d, counts.Latency.Typical()):
		am.fail(call, wire.TooLate, 0, "")
	case d.id != 0 && am.payload(d.id) == nil: // The sender has withdrawn it, or this side has closed.
		if call != nil && call.open {
			am.closeCall(call)
		}
	default:
		if call != nil {
			call.started = true
		}
		return true
	}
	counts.NotStarted.Add(1)
	return false
}

// Fail answers an open call with a handler's error. That needs no credit, so it never waits.
func (am *ActiveMessages) Fail(call *IncomingCall, code uint32, text string) {
	if call.Expired() {
		am.fail(call, wire.Expired, 0, "") // The handler's error is most likely its context's.
		am.conn.engine.CountsOf(int(call.id)).Abandoned.Add(1)
	} else {
		am.fail(call, wire.HandlerFailed, code, text)
	}
	am.conn.pumpSoon()
}

func (am *ActiveMessages) fail(call *IncomingCall, why wire.CallFailure, code uint32, text string) {
	call.answered = true
	am.closeCall(call)
	if why == wire.HandlerFailed {
		if most := min(wire.MaxErrorText, am.conn.Caps.MaxEager); len(text) > most {
			text = strings.ToValidUTF8(text[:most], "")
		}
		am.errorTexts.Push([]byte(text))
	}
	am.queueFailure(call.Number, why, code)
}

func (am *ActiveMessages) queueFailure(number uint64, why wire.CallFailure, code uint32) {
	am.conn.queueControl(wire.Header{Kind: wire.CallFailed, A: wire.Pair(int(why), int(code)), B: number})
}

func hasErrorText(h wire.Header) bool {
	why, _ := wire.SplitPair(h.A)
	return wire.CallFailure(why) == wire.HandlerFailed
}

// failurePayload returns the payload of the CallFailed frame that is first in the control queue.
func (am *ActiveMessages) failurePayload(h wire.Header) []byte {
	if hasErrorText(h) {
		return am.errorTexts.Peek()
	}
	return nil
}

func (am *ActiveMessages) failurePosted(h wire.Header) {
	if hasErrorText(h) {
		am.errorTexts.Pop()
	}
}

func (am *ActiveMessages) onCallCancel(h wire.Header) bool {
	am.callWeight += am.frameWeight()
	switch call := am.open.Get(h.B); {
	case call == nil: // It crossed the answer.
	case h.A != 0 && call.Expiry != 0:
		am.abandon(call, &ErrCallExpired)
	default:
		am.abandon(call, &errCallCancelled)
	}
	return true
}

// abandon closes a call whose caller no longer waits.
func (am *ActiveMessages) abandon(call *IncomingCall, why *error) {
	call.unwanted = true
	am.closeCall(call)
	call.end(why)
	if call.started {
		am.conn.engine.CountsOf(int(call.id)).Abandoned.Add(1)
	}
}

// abandonCalls closes every open call, since the peer has closed or is lost.
func (am *ActiveMessages) abandonCalls(cause error) {
	why := fmt.Errorf("%w: %w", ErrAbandoned, cause)
	for _, number := range am.open.Numbers() {
		am.abandon(am.open.Get(number), &why)
	}
}

// endCalls closes every open call, as this side closes. Those that wait in an Inbox are still handled.
func (am *ActiveMessages) endCalls(why error) {
	for _, number := range am.open.Numbers() {
		call := am.open.Get(number)
		am.closeCall(call)
		call.end(&why)
	}
}

// Drain refuses the calls that arrive from now on.
func (e *Engine) Drain() { e.draining.Store(true) }

// AnnounceDrain tells the peer to begin no more calls or active messages.
func (am *ActiveMessages) AnnounceDrain() {
	if c := am.conn; !am.drainAnnounced && c.sendErr == nil {
		am.drainAnnounced = true
		c.Named = true // It is to be closed, and not aborted with its listener, so that its calls get an answer.
		c.queueControl(wire.Header{Kind: wire.Draining})
		c.pumpSoon()
	}
}

func (am *ActiveMessages) onDraining() bool {
	am.peerDraining = true
	return true
}

// PeerRefuses reports whether a new call would fail at once.
func (am *ActiveMessages) PeerRefuses() bool { return am.peerDraining || am.conn.sendErr != nil }

// Unfinished counts the peer's calls that are open or whose replies are on their way, and its messages that a
// handler has, is yet to get, or is fetching.
func (am *ActiveMessages) Unfinished() (calls, messages int) {
	c := am.conn
	replies := c.sender.outgoing.oldest(maxListed, func(op *Op) bool { return op.Kind == Reply })
	fetches := c.receiver.incoming.oldest(maxListed, func(op *Op) bool {
		fetch := op.message.receiver
		return fetch != nil && fetch.Kind == Fetch && am.abandoned(op.message)
	})
	return am.open.Len() + len(replies), am.unhandled + len(fetches)
}
