package proto

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the caller's side of a call. A call is an active message, its request, and an Op of kind Call that
// waits for the reply. If the request cannot leave at once it has an Op of its own, and the call completes only
// when both have ended. incoming.go is the other side.

// ReplyMemory says where a reply's payload goes.
type ReplyMemory uint8

// The places for a reply's payload.
const (
	IntoBuffer  ReplyMemory = iota // It goes to the buffer that the call began with.
	Allocated                      // It goes to Op.Reply, in memory from Engine.Allocate.
	Held                           // It waits for FetchReply or DropReply.
	HeldIfLarge                    // It is Held if it was announced, and else Allocated.
)

// CallSpec is what a call needs besides its request.
type CallSpec struct {
	Deadline time.Time // It is zero if there is none.
	Memory   ReplyMemory
}

// ReplyParts is what a reply has brought besides the bytes in the call's buffer.
type ReplyParts struct{ Header, Payload []byte }

// opCall is the state of a call, or of its request.
type opCall struct {
	CallSpec
	other  *Op         // This is the call's request, or the request's call. A call may have none.
	posted bool        // The request has left, and the peer has not refused it. So a handler may have run.
	onEnd  func() bool // See OnEnd.

	// A reply that waits for memory is either stored here or announced with this id.
	stored    *message
	announced uint64
}

// keptRequests bounds the Ops that a connection keeps for the requests of calls.
const keptRequests = 256

// Call begins op as a call. An error means that it has not begun.
func (am *ActiveMessages) Call(op *Op, id int, header []byte, payload, reply mem.Buffer, spec *CallSpec) error {
	if uint64(payload.Len()) > wire.MaxMessage {
		return tooLarge(payload)
	}
	number, err := am.expectReply(op, reply, spec)
	if err != nil || !op.Pending() {
		return err
	}
	timeLeft, sent := am.timesOf(op)
	if am.conn.tryActive(id, wire.CallWord(number, sent), timeLeft, header, payload) {
		op.calling.posted = true
		return nil
	}
	request := am.spare.Get()
	am.lookForCredit(id, len(header), payload.Len())
	if op.state != calling { // The poll has found the connection's end.
		return nil
	}
	op.calling.other = request
	request.calling.other, request.inCall = op, true
	if err := am.send(request, id, number, header, payload); err != nil {
		op.calling.other = nil
		am.endCall(op, err)
	}
	return nil
}

// expectReply begins op, which receives the reply to the call with the returned number.
func (am *ActiveMessages) expectReply(op *Op, buf mem.Buffer, spec *CallSpec) (number uint64, err error) {
	c := am.conn
	if !c.begin(op, Call) {
		return 0, c.beginError(op)
	}
	am.lastCall = max((am.lastCall+1)&wire.MaxCallNumber, 1)
	op.Reply, op.calling.CallSpec, op.calling.posted = ReplyParts{}, *spec, false
	if c.recvErr != nil {
		c.finish(op, c.noMore())
	} else {
		op.state, op.id, op.buf, op.inCall = calling, am.lastCall, buf, true
		am.calls.add(op)
	}
	return am.lastCall, nil
}

// OnEnd has stop called, under the lock, when a pending call completes.
func (op *Op) OnEnd(stop func() bool) { op.calling.onEnd = stop }

// timesOf returns what the request of a call, which may be nil, says of its deadline and of the present time.
func (am *ActiveMessages) timesOf(op *Op) (timeLeft uint64, sent wire.Stamp) {
	if op == nil || op.calling.Deadline.IsZero() {
		return 0, am.roughStamp()
	}
	e := am.conn.engine
	now := e.Clock.Now()
	return wire.TimeLeft(e.Clock.At(op.calling.Deadline) - now), e.stamp(now)
}

// expired reports whether a call has a deadline that has passed.
func (am *ActiveMessages) expired(op *Op) bool {
	clock, deadline := am.conn.engine.Clock, op.calling.Deadline
	return !deadline.IsZero() && clock.At(deadline) <= clock.Now()
}

// callPosted follows the Active or ActiveRTS frame of a request or a reply.
func (am *ActiveMessages) callPosted(id int, number uint64) {
	if id == wire.ReplyChannel {
		am.replyPosted(number)
	} else if op := am.calls.get(number); op != nil {
		op.calling.posted = true
	}
}

// waitingCall returns the call with that number, unless it has been given up or answered.
func (am *ActiveMessages) waitingCall(number uint64) *Op {
	if op := am.calls.get(number); op != nil && op.state == calling {
		return op
	}
	return nil
}

// onReply gives a reply to its call, or drops it.
func (am *ActiveMessages) onReply(d *Delivery) {
	c := am.conn
	op := am.waitingCall(d.Call)
	if op == nil {
		am.skip(d)
		return
	}
	if d.headerSize > 0 {
		op.Reply.Header = bytes.Clone(d.Header())
	}
	memory := op.calling.Memory
	if memory == IntoBuffer {
		am.calls.remove(op)
		am.takeReply(op, d)
		return
	}
	op.Len, op.calling.announced = d.Len, d.id
	switch {
	case memory == Allocated && d.Announced():
		am.allocateReply(op)
		return
	case memory == Held && !d.Announced():
		op.calling.stored = newMessage(d.Len)
		mem.Copy(op.calling.stored.data, d.Payload())
	case !d.Announced():
		op.Reply.Payload = bytes.Clone(d.Payload())
	}
	op.describe(c, 0, d.Len)
	am.endCall(op, nil)
}

func (am *ActiveMessages) takeReply(op *Op, d *Delivery) {
	am.take(op, d)
	am.skip(d) // If the call is given up, nothing else wants its reply.
}

// allocateReply gets the memory for an announced reply, which can take long, and then asks for its bytes.
func (am *ActiveMessages) allocateReply(op *Op) {
	c, size, mark := am.conn, op.Len, op.Mark()
	op.state = allocating
	var payload []byte
	var err error
	c.guard.Offload(func() { payload, err = c.engine.Allocate(size) }, func() {
		if op.Mark() != mark || op.state != allocating {
			return
		}
		if err != nil {
			am.endCall(op, err)
		} else {
			am.calls.remove(op)
			op.Reply.Payload, op.buf = payload, mem.Bytes(payload)
			am.takeHeld(op)
		}
		c.pumpSoon()
	})
}

// HoldsReply reports whether a call has completed with a reply that waits for FetchReply or DropReply.
func (op *Op) HoldsReply() bool { return op.calling.stored != nil || op.calling.announced != 0 }

// FetchReply begins again a call that HoldsReply, which now receives the payload into buf.
func (am *ActiveMessages) FetchReply(op *Op, buf mem.Buffer) {
	am.resume(op)
	op.buf = buf
	am.takeHeld(op)
	am.conn.pumpSoon()
}

// DropReply fails a call that HoldsReply.
func (am *ActiveMessages) DropReply(op *Op, cause error) {
	am.resume(op)
	am.cancelRequest(op, cause)
	am.conn.finish(op, cause)
	am.conn.pumpSoon()
}

// resume begins the second step of a call. No limit holds for that.
func (am *ActiveMessages) resume(op *Op) {
	am.conn.pending++
	op.start(Call, am.conn)
	op.state, op.inCall = calling, true
}

func (am *ActiveMessages) takeHeld(op *Op) {
	d := Delivery{Len: op.Len, id: op.calling.announced}
	if stored := op.calling.stored; stored != nil {
		d.frame = stored.data
		defer stored.free()
	}
	op.calling.stored, op.calling.announced = nil, 0
	am.takeReply(op, &d)
}

func (am *ActiveMessages) dropHeld(op *Op) {
	if stored := op.calling.stored; stored != nil {
		stored.free()
	}
	am.skip(&Delivery{id: op.calling.announced})
	op.calling.stored, op.calling.announced = nil, 0
}

// cancelRequest ends the request of a call that is being cancelled, if that is pending.
func (am *ActiveMessages) cancelRequest(op *Op, cause error) {
	if request := op.calling.other; request != nil && request.Pending() {
		request.inCall = false
		am.conn.Cancel(request, cause)
	}
}

// giveUpCall fails a call that has no reply, and tells the peer if that has heard of it.
func (am *ActiveMessages) giveUpCall(op *Op, cause error) {
	c := am.conn
	if op.calling.posted && op.state == calling && c.sendErr == nil {
		h := wire.Header{Kind: wire.CallCancel, B: op.id}
		if am.expired(op) {
			h.A = 1
		}
		c.queueControl(h)
	}
	am.endCall(op, cause)
}

// GiveUpPeer is Fail for a peer that may yet go on. It first cancels the calls that are in the link, if there is room.
func (c *Conn) GiveUpPeer(cause error) {
	for _, op := range c.Active.calls.all() {
		if op.calling.posted && c.sendErr == nil {
			c.queueControl(wire.Header{Kind: wire.CallCancel, B: op.id})
		}
	}
	if !c.ended {
		c.pump()
	}
	c.Fail(cause)
}

// refused fails a call that the peer has not started.
func (am *ActiveMessages) refused(op *Op, err error) {
	op.calling.posted = false
	am.endCall(op, err)
}

// endCall completes a call that is in am.calls.
func (am *ActiveMessages) endCall(op *Op, err error) {
	am.calls.remove(op)
	am.conn.finish(op, err)
}

func (am *ActiveMessages) failCalls(err error) {
	for _, op := range am.calls.all() {
		am.endCall(op, err)
	}
}

// finish is Conn.finish for a call or its request.
func (am *ActiveMessages) finish(op *Op, err error) {
	if op.Kind == Call {
		am.finishCall(op, err)
	} else {
		am.finishRequest(op, err)
	}
}

func (am *ActiveMessages) finishRequest(request *Op, err error) {
	c, op := am.conn, request.calling.other
	request.inCall = false
	c.finish(request, err)
	switch {
	case op.state == settling:
		c.finish(op, op.Err)
	case err == nil || op.state != calling:
	case errors.Is(err, ErrNoHandler):
		am.refused(op, err)
	default:
		am.giveUpCall(op, err)
	}
}

func (am *ActiveMessages) finishCall(op *Op, err error) {
	if op.HoldsReply() && err != nil {
		am.dropHeld(op)
	}
	// A reply that is held does not wait for the request, which may be pending until that reply has been fetched.
	if request := op.calling.other; request != nil && !op.HoldsReply() {
		if request.Pending() {
			op.state, op.Err = settling, err
			return
		}
		// A handler may reply without fetching. But if it wanted the payload and did not get it, its reply is worthless.
		if request.undelivered && request.Err != nil {
			op.Described, err = false, request.Err
		}
		op.calling.other, request.calling.other, request.undelivered = nil, nil, false
		am.spare.Put(request, keptRequests)
	}
	if err != nil {
		op.Reply.Payload = nil
		if op.calling.posted {
			err = InDoubt(err)
		}
	}
	if stop := op.calling.onEnd; stop != nil {
		op.calling.onEnd = nil
		stop()
	}
	op.inCall = false
	am.conn.finish(op, err)
}

func (am *ActiveMessages) onUnhandled(h wire.Header) bool {
	c := am.conn
	if h.B == 0 {
		c.flusher.noteDropped(fmt.Errorf("%w, and dropped a message", noHandler(h.A)), 0)
	} else if op := am.waitingCall(h.B); op != nil {
		am.refused(op, noHandler(h.A))
	}
	return c.keepPolling()
}

var (
	errTooLate = fmt.Errorf("%w: the peer's handler is behind, and too little time was left to start the call",
		context.DeadlineExceeded)
	errExpired      = fmt.Errorf("%w while the peer's handler ran", context.DeadlineExceeded)
	errTooManyCalls = fmt.Errorf("%w: the peer has %d of the endpoint's calls to answer", ErrLimit, wire.MaxOpenCalls)
)

func (am *ActiveMessages) onCallFailed(h wire.Header, text []byte) bool {
	c := am.conn
	why, code := wire.SplitPair(h.A)
	if why > int(wire.LastCallFailure) || len(text) > wire.MaxErrorText {
		return c.violation("a malformed failure of a call", h)
	}
	op := am.waitingCall(h.B)
	if op == nil {
		return true
	}
	switch wire.CallFailure(why) {
	case wire.HandlerFailed:
		am.endCall(op, c.engine.HandlerError(uint32(code), string(text)))
	case wire.Expired:
		am.endCall(op, errExpired)
	case wire.TooLate:
		am.refused(op, errTooLate)
	case wire.TooManyCalls:
		am.refused(op, errTooManyCalls)
	case wire.ShuttingDown:
		am.refused(op, ErrShutdown)
	}
	return am.calls.count > 0 || c.keepPolling()
}

// onNoneOpen follows the news that the peer has closed with no call to answer. It will start no more.
func (am *ActiveMessages) onNoneOpen() {
	err := errPeerClosed
	if am.peerDraining {
		err = ErrShutdown
	}
	for _, op := range am.calls.all() {
		if am.waitingCall(op.id) == op {
			am.refused(op, err)
		}
	}
}
