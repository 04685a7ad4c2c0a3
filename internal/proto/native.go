package proto

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the one-sided operations that the two Cards carry out, with no work for the
// owner's node. Such an operation completes only when it has taken effect, so a signal, a
// fence and a flush need only wait for it.
//
// A put that fits in one frame goes as one. It then completes at once, and lands exactly
// once even if a device fails, as a flag must.

const (
	// maxWindow bounds the payload of Attached.
	maxWindow = 1 << 10

	// A batch goes in frames if one would hold this many of its blocks, each of which would
	// be a request of its own for the Card.
	packedBlocks = 32

	// maxTries bounds those of an operation that only the Card may do. Others' errors can undo it.
	maxTries = 16

	// aloneBit is beside the rights in the payload of Attached.
	aloneBit = 0x80
)

// expose returns that payload.
func (c *Conn) expose(g *grant) []byte {
	r, w, err := g.region, transport.RemoteAccess{}, errStageAll
	switch {
	case r.Extent == nil:
		err = errors.New("it is empty")
	case !r.Known.OnDevice() || !c.engine.StageAll:
		w, err = c.card.Expose(r.Extent, r.Rights)
	}
	if w.Rights == 0 {
		return fmt.Appendf([]byte{0}, "%.*s", maxWindow/4-1, err)
	}
	g.writes = w.Rights&^wire.CanRead != 0
	if g.writes {
		r.writers++
	}
	payload := append([]byte{byte(w.Rights)}, w.Keys...)
	if w.DeviceOnlyAtomics {
		payload[0] |= aloneBit
	}
	return payload
}

// takeWindow is the other end of expose.
func (r *Remote) takeWindow(payload []byte) {
	if len(payload) == 0 {
		return
	}
	r.Native = wire.Rights(payload[0]) & r.Rights
	if r.Native == 0 {
		r.NotNative = errors.New("at the region's owner, " + wire.Printable(string(payload[1:])))
	} else {
		r.NotNative, r.keys, r.alone = nil, slices.Clone(payload[1:]), payload[0]&aloneBit != 0
	}
}

// nativeVerb returns the job that op would be, or 0 if it is to go in frames.
func (c *Conn) nativeVerb(op *Op) transport.Opcode {
	a := &op.access
	r, verb, need := a.Remote, transport.OpRead, wire.CanRead
	switch {
	case op.Kind == Atomic || op.Kind == FetchAtomic:
		if a.Atomic.Size == 8 && (a.Atomic.Op == mem.Add || a.Atomic.Op == mem.CompareSwap) && a.Word.Native&wire.CanAtomic != 0 {
			return transport.OpAtomic
		}
		return 0
	case op.moved == op.want || op.Kind == Put && op.want <= c.putLimit() || op.buf.OnDevice() && c.engine.StageAll:
		return 0
	case a.spans() > 1 && op.want/a.spans() < c.putLimit()/packedBlocks:
		return 0
	case op.Kind == Put && op.buf.IsLeased():
		c.notByCard(op, errParked)
		return 0
	case op.Kind == Put:
		verb, need = transport.OpWrite, wire.CanWrite
	}
	if r.Native&need == 0 {
		c.notByCard(op, cmp.Or(r.NotNative, transport.ErrGPUWrite))
		return 0
	}
	return verb
}

// postNative gives the Card the first of accesses, and reports whether the step may go on.
func (c *Conn) postNative(op *Op) bool {
	a := &op.access
	if c.flushAnswered < c.fenceSerial {
		c.flushAsked, c.waits = max(c.flushAsked, c.fenceSerial), true
		return false
	}
	if c.unusable(op) {
		return false
	}
	ready, err := c.cardReady(a.verb)
	if !ready && err == nil {
		c.waits = true
		return false
	}
	t := c.taskOf(op, a.verb)
	if t.place.item == nil { // or else this is another try
		t.place.item = op
		c.natives.push(&t.place)
	}
	if err == nil {
		c.job = a.job(op.buf)
		_, err = c.startJob(t)
	}
	switch {
	case err == nil:
		op.leave()
		op.state = carried
	case a.cardOnly():
		c.retire(op, fmt.Errorf("%w: the region's owner has set DeviceAtomics, and its device cannot be reached: %w", ErrInterrupted, err))
	default:
		c.serveAfterAll(op, err)
	}
	return c.control.len() == 0
}

func (a *Access) cardOnly() bool { return a.verb == transport.OpAtomic && a.Word.alone }

func (a *Access) job(local mem.Buffer) transport.RDMAOp {
	if a.verb == transport.OpAtomic {
		return transport.RDMAOp{Opcode: a.verb, Keys: a.Word.keys, Offset: a.WordOffset, Atomic: a.Atomic}
	}
	j := transport.RDMAOp{Opcode: a.verb, Keys: a.Remote.keys, Offset: a.Offset, Local: local}
	if a.Batch != nil {
		j.Spans = a.Batch.spans
	}
	return j
}

func (c *Conn) serveAfterAll(op *Op, why error) {
	c.notByCard(op, why)
	c.Counts.Served++
	op.access.verb = 0
}

func (c *Conn) endNative(t *task, r transport.Completion) {
	op := t.op
	if r.Err != nil && t.verb != transport.OpRead {
		c.withdraw()
	}
	if op == nil {
		c.freeTask(t)
		c.orphans--
		c.nudge()
		c.passFlushes()
		c.passFences()
		return
	}
	a := &op.access
	if t.verb != transport.OpRead {
		c.wrote(cmp.Or(a.Remote, a.Word))
	}
	t.tries++
	switch {
	case errors.Is(r.Err, transport.ErrUnknown) || r.Err != nil && t.tries == maxTries:
		c.retire(op, fmt.Errorf("%w: %w", ErrInterrupted, r.Err))
	case r.Err != nil:
		if !a.cardOnly() {
			c.serveAfterAll(op, r.Err)
		}
		op.join(&c.accesses, queued)
	case t.verb == transport.OpWrite && c.unusable(op):
	default:
		c.nativeSucceeded(op, r.Old)
	}
}

func (c *Conn) nativeSucceeded(op *Op, old uint64) {
	a := &op.access
	c.Counts.Card.Native++
	if op.buf.OnDevice() {
		c.Counts.GPU.Direct++
	}
	switch op.Kind {
	case Put:
		c.Counts.BytesSent += uint64(op.want)
	case Get:
		c.Counts.arrived(0, op.want)
	default:
	}
	op.Value = old
	if a.Result != nil {
		*a.Result = old
	}
	if op.Kind == Put && a.Word != nil {
		op.moved, a.verb = op.want, 0
		op.join(&c.accesses, queued) // for its signal
	} else {
		c.retire(op, nil)
	}
}

// The owner's node does not see a Card's writes, so before it sleeps on a region it sends
// Watched. The peer answers with one Nudge, once it has written since its last.

func (c *Conn) wrote(r *Remote) {
	r.written = true
	c.nudgeIfWatched(r)
}

func (c *Conn) nudgeIfWatched(r *Remote) {
	if r.written && r.watched {
		r.written, r.watched = false, false
		c.reply(wire.Header{Kind: wire.WakeUp, A: r.handle})
	}
}

func (c *Conn) onWatched(h wire.Header) bool {
	if r := c.remotes[h.A]; r != nil {
		r.watched = true
		c.nudgeIfWatched(r)
	}
	return true
}

// watchState is how far a grant's Watched frame has got.
type watchState uint8

const (
	unwatched watchState = iota
	watchQueued
	watchSent
)

func (r *Region) tellWatched() {
	for n := r.grants.head; n != nil && r.writers > 0; n = n.next {
		if g := n.item; g.writes && g.watch == unwatched {
			g.watch = watchQueued
			g.conn.reply(wire.Header{Kind: wire.WantWakeUp, A: g.handle})
			g.conn.announceChange()
		}
	}
}

func (c *Conn) onNudge(h wire.Header) bool {
	if g := c.grants[h.A]; g != nil && g.watch == watchSent {
		g.watch = unwatched
	}
	c.engine.lookAgain()
	return c.engine.goOn()
}
