package proto

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's calls to handlers: their deadlines, their answers, and a node that drains.
// A call is two of the simulation's own, its request and its wait for the reply, and each is the other's twin.

// runClock is a run as its engines' Clock. A millisecond passes with each operation.
type runClock run

func (c *runClock) Now() time.Duration { return time.Duration(c.clock+1) * time.Millisecond }

func (*runClock) At(deadline time.Time) time.Duration { return deadline.Sub(time.Time{}) }

var errNoMemory = errors.New("the simulation refuses to allocate")

func (r *run) allocate(size int) ([]byte, error) {
	if r.oneIn(8) {
		return nil, errNoMemory
	}
	return make([]byte, size), nil
}

type handlerError struct {
	code uint32
	text string
}

func (f handlerError) Error() string { return f.text }

func failureOf(number uint64) handlerError {
	return handlerError{uint32(number) + 7, fmt.Sprint("call ", number, " fails")}
}

// callState is the part of a call that only calls to handlers and their requests have.
type callState struct {
	twin    *call
	timed   bool
	holding bool // its reply waits for continueHeld
	givenUp bool // the network has come to rest since it failed
}

// callHandler begins a call, whose request is c.
func (r *run) callHandler(c *call, header []byte) {
	s, am := c.side, &c.side.conn.Active
	reply := r.newCall(s.host, s, Call, pick(r, 30, 2000, 2000))
	reply.handler, reply.twin, c.twin = c.handler, c, reply
	spec := CallSpec{Memory: pick(r, IntoBuffer, IntoBuffer, Allocated, Held, HeldIfLarge)}
	if reply.timed = r.oneIn(3); reply.timed {
		spec.Deadline = time.Time{}.Add((*runClock)(r).Now() + time.Duration(r.size(300))*time.Millisecond)
	}
	r.expectReply(reply, spec.Memory == IntoBuffer)
	r.begins(reply)
	r.begins(c)
	c.op = new(Op)
	am.spare.Put(c.op, 1<<20) // The call takes this one if it needs one.
	r.ok(am.Call(reply.op, c.handler, header, r.buffer(c.buf), r.buffer(reply.buf), &spec))
	c.tag = am.lastCall
	if s.awaited == nil {
		s.awaited = map[uint64]*call{}
	}
	s.awaited[c.tag] = reply
	switch {
	case c.op.Begun():
	case reply.op.Pending():
		r.fastPath(c, "active", len(c.buf))
	default:
		c.op.Record(Active, s.conn, 0, reply.op.Err)
	}
}

// expectReply sets the checks of a wait for a reply.
func (r *run) expectReply(c *call, intoBuffer bool) {
	s, request := c.side, c.twin
	c.check = func() {
		switch want := c.other.want; {
		case c.op.HoldsReply():
			return
		case intoBuffer:
			r.checkContents(c, want)
		case c.op.Len != len(want) || !bytes.Equal(c.op.Reply.Payload, want):
			r.fail(2, "%v got other bytes than were sent", c)
		}
		if !bytes.Equal(c.op.Reply.Header, replyHeader(request.tag)) {
			r.fail(2, "%v got another header than was sent", c)
		}
	}
	c.waits = func() bool {
		switch {
		case request.op != nil:
			return true // That is checked by itself.
		case c.other != nil:
			return c.other.failed()
		}
		return request.handled || s.peer.inInbox(request) || s.peer.closed
	}
	c.after = func() {
		if c.holding = c.op.HoldsReply(); c.holding {
			s.held = append(s.held, heldReply{c, c.op})
			c.op = new(Op)
			return
		}
		r.checkCallEnd(c)
	}
}

func (r *run) checkCallEnd(c *call) {
	request := c.twin
	if request.op != nil && request.op.Pending() {
		r.fail(2, "%v has completed, and its request still has its buffer", c)
	}
	if c.side.tainted {
		return
	}
	if request.handled && c.err != nil && !errors.Is(c.err, ErrMayHaveTakenEffect) {
		r.fail(2, "%v was started, and fails as safe to repeat", c)
	}
	if failure, ok := errors.AsType[handlerError](c.err); ok && failure != failureOf(request.tag) {
		r.fail(2, "%v fails with another's error, %+v", c, failure)
	}
	if c.err != nil && !errors.Is(c.err, ErrMayHaveTakenEffect) && c.side.peer.closed && request.succeeded() {
		r.note(c, "call", "is known not to have started")
	}
}

// heldReply is a call between its two steps.
type heldReply struct {
	first *call
	op    *Op
}

// continueHeld fetches or drops a reply that is held.
func (r *run) continueHeld(s *side) {
	if len(s.held) == 0 {
		return
	}
	held := s.held[0]
	s.held = s.held[1:]
	first, c := held.first, r.newCall(s.host, s, Call, pick(r, 30, held.op.Len, held.op.Len))
	first.holding = false
	c.op, c.handler, c.other, c.timed = held.op, first.handler, first.other, first.timed
	c.twin, first.twin.twin, s.awaited[first.twin.tag] = first.twin, c, c
	r.expectReply(c, true)
	if r.oneIn(5) {
		r.note(c, "held reply", "is dropped")
		c.cancelled, c.twin.cancelled = true, true
		s.conn.Active.DropReply(c.op, context.Canceled)
	} else {
		r.note(c, "held reply", "is fetched")
		s.conn.Active.FetchReply(c.op, r.buffer(c.buf))
	}
}

// awaitCheck lets time pass, if a late call's check has no answer yet.
func (r *run) awaitCheck(d *Delivery) {
	s := d.Conn.Owner.(*side)
	if !s.conn.Active.AwaitsCheck(d) {
		r.note(s, "late call", "need not wait")
		return
	}
	r.note(s, "late call", "waits in vain")
	r.clock += int(checkPatience / time.Millisecond)
	if s.conn.Active.AwaitsCheck(d) {
		r.fail(4, "call %d to %v waits for its check without end", d.Call, s)
	}
}

// replyHeader is empty for every other call.
func replyHeader(number uint64) []byte {
	return binary.LittleEndian.AppendUint64(nil, number)[:number%2*8]
}

// reply answers any call that waits, as a handler's own goroutine might.
func (r *run) reply(s *side) {
	if len(s.owed) == 0 {
		return
	}
	i := r.rng.IntN(len(s.owed))
	incoming := s.owed[i]
	s.owed = slices.Delete(s.owed, i, i+1)
	number := incoming.Number
	switch {
	case !incoming.Open():
		r.note(s, "handler", "finds its call ended")
		if incoming.Ended() == nil && !incoming.Answered() {
			r.fail(4, "call %d to %v is not open, and has neither ended nor been answered", number, s)
		}
		return
	case r.oneIn(5):
		r.failCall(s, incoming)
		return
	}
	c := r.newOutput(s, Reply, body(r.clock, r.size(2000)))
	if !s.tainted {
		c.other = s.peer.awaited[number]
		c.other.other = c
		c.waits = func() bool { return s.peer.awaited[number].holding }
	}
	r.sendActive(c, wire.ReplyChannel, number, replyHeader(number))
}

func (r *run) failCall(s *side, incoming *IncomingCall) {
	failure := failureOf(incoming.Number)
	s.conn.Active.Fail(incoming, failure.code, failure.text)
}

func (r *run) drainHost(s *side) {
	h := s.host
	r.note(h, "node", "drains")
	h.draining = true
	h.engine.Drain()
	for _, s := range h.sides {
		s.conn.Active.AnnounceDrain()
	}
}

// mayBeSkipped reports whether c is the request of a call that the peer has a reason not to start.
func (c *call) mayBeSkipped() bool {
	s := c.side
	return c.twin != nil && (c.twin.cancelled || c.twin.timed || s.closed || s.peer.closed || s.peer.host.draining)
}

// checkCallsAtRest requires that the peer knows which of s's calls are still waited for.
func (r *run) checkCallsAtRest(s *side) {
	am := &s.peer.conn.Active
	if k := am.checks; k.answered != k.wanted && !s.closed && !s.peer.closed {
		r.fail(4, "%v has checks without an answer: %+v", s.peer, k)
	}
	for _, number := range am.open.Numbers() {
		if c := s.awaited[number]; c.op == nil {
			r.fail(4, "%v has ended, and its peer still has it open", c)
		}
	}
	for _, c := range s.awaited {
		c.givenUp = c.failed()
	}
	for _, incoming := range s.peer.owed {
		c, ended := s.awaited[incoming.Number], incoming.Ended() != nil
		if !incoming.Answered() && ended != c.failed() {
			r.fail(4, "%v has the outcome %v, and its handler's context has %v", c, c.err, incoming.Ended())
		}
	}
	held := 0
	for id := range handlerIDs {
		s.peer.deliveries(id, func(*Delivery) { held++ })
		held += len(s.peer.jobs(id))
	}
	if _, messages := am.Unfinished(); messages != held || am.errorTexts.Len() != 0 {
		r.fail(7, "%v counts %d unfinished messages, and has %d", s.peer, messages, held)
	}
}
