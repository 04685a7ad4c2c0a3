package proto

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
)

// This file is the life of a call in the simulation, whatever its kind: its buffer, its
// cancellation, and the errors that it may end with.

const (
	poison    = 0xee
	guardSize = 8
)

// noise is where the contents of buffers come from. No byte of it is poison or zero.
var noise = func() []byte {
	p := make([]byte, 2*slotRoom)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	for i, b := range p {
		if b == poison || b == 0 {
			p[i] = 1
		}
	}
	return p
}()

// body is the contents of a buffer. The caller does not write it.
func body(index, size int) []byte { return noise[index*131%slotRoom:][:size:size] }

func filled(p []byte, b byte) bool {
	return len(p) == 0 || p[0] == b && bytes.Equal(p[1:], p[:len(p)-1])
}

func spoil(p []byte) {
	if len(p) > 0 {
		p[0] = poison
		for n := 1; n < len(p); n *= 2 {
			copy(p[n:], p[:n])
		}
	}
}

// call is an operation as the program sees it.
type call struct {
	kind   Kind
	serial int
	host   *host
	side   *side // nil while it names no peer
	op     *Op   // nil once it has completed
	err    error

	memory []byte // buf, between guards
	buf    []byte
	want   []byte // what buf holds, or is to get

	cancelled bool
	late      bool // it began after its side had closed

	check func()      // runs on success, and on truncation, before the buffer is taken back
	waits func() bool // reports whether it may be pending on a healthy connection at rest
	after func()      // runs last, however it has ended
	again func()      // tries once more, after a cancellation

	callState
	envelope
	area   *area // that it reaches or watches
	held   *attachment
	signal *attachment
}

var callNames = [...]string{
	Send: "send", SendSync: "sync send", Recv: "recv", Claim: "claim", Probe: "probe", Flush: "flush",
	Fence: "fence", Attach: "attach", Put: "put",
	Get: "get", Atomic: "atomic", FetchAtomic: "fetch-op", Watch: "watch", Active: "active", Call: "call", Reply: "reply",
	Fetch: "fetch", Listen: "listen", StreamRead: "stream read", StreamWrite: "write",
}

func (c *call) String() string {
	var place fmt.Stringer = c.host
	if c.side != nil {
		place = c.side
	}
	text := fmt.Sprintf("%v #%d (%s of %d bytes", place, c.serial, callNames[c.kind], len(c.buf))
	if c.kind <= Probe {
		text += fmt.Sprintf(", tag %#x under %#x", c.tag, ^c.ignore)
	} else if c.area != nil {
		text += fmt.Sprint(", ", c.area)
	}
	return text + ")"
}

func (c *call) failed() bool      { return c.op == nil && c.err != nil }
func (c *call) hadNoEffect() bool { return c.failed() && !errors.Is(c.err, ErrMayHaveTakenEffect) }
func (c *call) succeeded() bool   { return c.op == nil && c.err == nil }

// newCall has a zeroed buffer of that size. The side may be nil.
func (r *run) newCall(h *host, s *side, kind Kind, size int) *call {
	r.clock++
	c := &call{kind: kind, serial: r.clock, host: h, side: s, late: s != nil && s.closed,
		memory: make([]byte, size+2*guardSize)}
	c.buf = c.memory[guardSize:][:size:size]
	spoil(c.memory[:guardSize])
	spoil(c.memory[guardSize+size:])
	if last := len(h.spare) - 1; last >= 0 {
		c.op, h.spare = h.spare[last], h.spare[:last]
	} else {
		c.op = new(Op)
	}
	h.calls, h.open = append(h.calls, c), append(h.open, c)
	return c
}

// newOutput is newCall for a buffer with contents.
func (r *run) newOutput(s *side, kind Kind, contents []byte) *call {
	c := r.newCall(s.host, s, kind, len(contents))
	c.want = contents
	copy(c.buf, contents)
	return c
}

func (r *run) begins(c *call) { r.note(c, callNames[c.kind], "begins") }

// fastPath completes a call that needed no Op.
func (r *run) fastPath(c *call, which string, size int) {
	r.note(c, "fast path", which)
	c.op.Record(c.kind, c.side.conn, size, nil)
}

// buffer names p as one slice or as several.
func (r *run) buffer(p []byte) mem.Buffer {
	if !r.oneIn(3) {
		return mem.Bytes(p)
	}
	i := r.rng.IntN(len(p) + 1)
	j := i + r.rng.IntN(len(p)-i+1)
	return mem.List([][]byte{p[:i], p[i:j], p[j:]})
}

// openCall picks one of the node's, most often a recent one.
func (r *run) openCall(s *side) *call {
	open := s.host.open
	if len(open) == 0 {
		return nil
	}
	return pick(r, open[len(open)-1], pick(r, open[max(len(open)-4, 0):]...), pick(r, open...))
}

func (r *run) cancel(s *side) {
	if c := r.openCall(s); c != nil && c.kind != Listen {
		r.cancelCall(c)
	}
}

// cancelMidway may cancel a receive whose bytes are on their way. Those have the most to
// undo, and stay so for too short a time for cancel to find many.
func (r *run) cancelMidway(h *host) {
	i := slices.IndexFunc(h.open, func(c *call) bool { return c.op.message != nil })
	if i < 0 || !r.impatient {
		return
	}
	if c := h.open[i]; r.oneIn(40) || c.op.task != nil && c.op.task.received && r.oneIn(2) {
		r.cancelCall(c)
		r.observe(h)
	}
}

func (r *run) cancelCall(c *call) {
	if m := c.op.message; m != nil {
		r.noteGiveBack(c, m)
	}
	r.note(c, "program", "cancels")
	c.cancelled = true
	if c.twin != nil {
		c.twin.cancelled = true
	}
	switch {
	case c.kind == StreamWrite && r.oneIn(2):
		c.side.conn.Stream.CancelWrites(context.Canceled)
	case c.kind == StreamRead && r.oneIn(2):
		c.side.conn.Stream.CancelReads(context.Canceled)
	default:
		c.host.engine.cancel(c.op, context.Canceled)
	}
	if !c.op.Done() {
		r.fail(2, "%v outlasts its cancellation", c)
	}
	r.undoMatches(c.host)
	if c.again != nil && errors.Is(c.op.Err, context.Canceled) && r.oneIn(2) {
		r.observe(c.host)
		c.again()
	}
}

// observe follows every call of a node's engine, and checks what that has done.
func (r *run) observe(h *host) {
	h.engine.SetClock((*runClock)(r).Now())
	r.noteMatches(h)
	var over []*call
	h.open = slices.DeleteFunc(h.open, func(c *call) bool {
		if c.op.Done() {
			over = append(over, c)
		}
		return c.op.Done()
	})
	for _, c := range over {
		c.err = c.op.Err
	}
	for _, c := range over {
		r.complete(c)
	}
	r.makeHot(h)
	for _, s := range h.sides {
		s.notePeerQueues()
		if !s.gone {
			r.checkBounds(s)
		}
	}
}

// complete checks a call's outcome, and takes its buffer and its Op back.
func (r *run) complete(c *call) {
	outcome, allowed, guarantee := c.judge()
	r.note(c, callNames[c.kind], outcome)
	if c.side == nil || !c.side.tainted {
		if !allowed {
			r.fail(guarantee, "%v fails for no reason with: %v", c, c.err)
		}
		if c.check != nil && (c.err == nil || outcome == "truncated") {
			c.check()
		}
	}
	if c.err == nil {
		r.succeeded = c
	}
	if c.kind == Active && c.handled && c.err != nil && !errors.Is(c.err, ErrMayHaveTakenEffect) {
		r.fail(2, "%v was handled, and fails as having had no effect", c)
	}
	if c.after != nil {
		c.after()
	}
	if !filled(c.memory[:guardSize], poison) || !filled(c.memory[guardSize+len(c.buf):], poison) {
		r.fail(10, "%v was written outside its buffer", c)
	}
	spoil(c.buf)
	if c.kind == Active && c.twin != nil { // Its call has the Op.
		c.op = nil
		return
	}
	c.op.Conn = nil
	c.host.spare, c.op = append(c.host.spare, c.op), nil
}

// judge names a call's outcome, and says whether something has happened that explains it.
func (c *call) judge() (outcome string, allowed bool, guarantee int) {
	s, is := c.side, func(target error) bool { return errors.Is(c.err, target) }
	switch {
	case c.err == nil:
		return "succeeds", true, 0
	case is(context.Canceled):
		return "cancelled", c.cancelled, 4
	case s == nil:
		return "closed", is(net.ErrClosed) && (c.host.closed || c.kind == Listen || c.kind == Watch && c.area.closed), 4
	case is(errTooLate):
		return "too late", c.timed, 4
	case is(errExpired):
		return "expired", c.timed, 4
	case is(errNoMemory):
		return "no memory", c.kind == Call, 7
	case errors.As(c.err, new(handlerError)):
		return "handler failed", c.kind == Call && c.twin.handled, 2
	case is(ErrShutdown):
		return "refused", s.peer.host.draining || s.peer.closed || s.closed, 5
	case is(ErrAbandoned):
		return "abandoned", c.kind == Reply, 2
	case is(ErrTruncated):
		return "truncated", c.op.Len > len(c.buf), 6
	case is(ErrPeerLost):
		return "peer lost", s.peer.cut, 4
	case is(ErrInterrupted):
		byMover := s.mover != nil && c.held != nil && (is(errFake) || is(transport.ErrUnknown))
		// A receive's cancellation is no reason for anything to fail.
		return "interrupted", byMover || c.takes() && (c.other != nil && c.other.cancelled || s.closed || s.peer.closed), 2
	case is(io.EOF):
		return "peer closed", s.peer.closed || c.kind == StreamRead && s.peer.shut, 5
	case is(net.ErrClosed):
		handedOver := c.gives() && !c.late && !s.cut
		return "closed", s.closed && !handedOver || c.held.isDetached(c) ||
			c.signal.isDetached(c) || c.kind == Watch && c.area.closed, 5
	case is(ErrKeyRefused):
		return "key refused", c.mayBeRefused(), 3
	case is(ErrNoHandler):
		return "no handler", c.mayLackHandler(), 3
	}
	return "shut", is(errShut) && s.shut, 4
}

// takes reports whether the call receives a message.
func (c *call) takes() bool { return c.kind == Recv || c.kind == Call || c.kind == Fetch }

// gives reports whether Close is to hand the call over.
func (c *call) gives() bool {
	return slices.Contains([]Kind{Send, SendSync, Put, Atomic, Active, Reply, StreamWrite}, c.kind)
}

// checkContents requires that a buffer holds as much of a message as fits, and nothing else.
func (r *run) checkContents(c *call, message []byte) {
	n := min(len(message), len(c.buf))
	if c.op.Len != len(message) || (c.err != nil) != (n < len(message)) {
		r.fail(6, "%v took %d bytes, and reports %d and %v", c, len(message), c.op.Len, c.err)
	}
	if !bytes.Equal(c.buf[:n], message[:n]) || !c.moved && !filled(c.buf[n:], 0) {
		r.fail(2, "%v got other bytes than were sent", c)
	}
}
