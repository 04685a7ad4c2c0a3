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

// This file has the one-sided operations that the two sides' RDMA devices carry out, with no work for the
// owner's node. Such an operation completes only when it has taken effect, so a signal, a fence and a
// flush need only wait for it.
//
// A put that fits in one frame goes as one. It then completes at once, and lands exactly once even if a
// device fails, as a flag must.

const (
	// maxAttachedPayload bounds the payload of Attached.
	maxAttachedPayload = 1 << 10

	// A batch goes in frames if one frame would hold this many of its blocks, since the mover would need a
	// work request for each block.
	packedBlocks = 32

	// maxTries bounds the attempts at an operation that only the mover may do. An attempt can fail through
	// the error of another operation.
	maxTries = 16

	// deviceOnlyBit shares a byte with the rights in the payload of Attached.
	deviceOnlyBit = 0x80
)

// expose registers g's region for the peer's RDMA mover, and then sends the reply to its Attach. A large
// region takes long, so that happens outside the connection's lock.
func (c *Conn) expose(g *grant, reply wire.Header) {
	r := g.region
	c.answers++
	switch {
	case r.Extent == nil:
		c.exposed(g, reply, transport.RemoteAccess{}, errors.New("it is empty"))
		return
	case r.CUDA.OnDevice() && c.engine.StageAll:
		c.exposed(g, reply, transport.RemoteAccess{}, errStageAll)
		return
	}
	var access transport.RemoteAccess
	var err error
	register := c.rdma.Expose(r.Extent, r.Rights)
	work := func() {
		r.exposing.Lock()
		defer r.exposing.Unlock()
		access, err = register()
	}
	c.guard.Offload(work, func() {
		c.exposed(g, reply, access, err)
		c.pumpSoon()
		c.announceChange() // A poller that found the lock taken has gone to sleep without arming the link.
	})
}

// exposed sends the reply to an Attach, which Conn.answers counts already. Its payload is a byte of rights
// and the keys, or a zero byte and the reason why there are none.
func (c *Conn) exposed(g *grant, reply wire.Header, access transport.RemoteAccess, err error) {
	switch {
	case c.grants[g.handle] != g: // The connection has ended, or the peer has not waited for the reply.
		c.answers--
		return
	case g.region == nil: // The peer took no notice of the Revoke frame, since that came before this reply.
		c.forgetGrant(g)
		reply.B = wire.Grant{Result: wire.UnknownKey}.Word()
	case access.Rights == 0:
		g.attachedPayload = fmt.Appendf([]byte{0}, "%.*s", maxAttachedPayload/4-1, err)
	default:
		g.attachedPayload = append([]byte{byte(access.Rights)}, access.Keys...)
		if access.DeviceOnlyAtomics {
			g.attachedPayload[0] |= deviceOnlyBit
		}
		if access.Rights&^wire.CanRead != 0 {
			g.noteWriter()
		}
	}
	c.queueControl(reply)
}

// parseRemoteAccess reads the payload that exposed has made.
func (r *Remote) parseRemoteAccess(payload []byte) {
	if len(payload) == 0 {
		return
	}
	r.Native = wire.Rights(payload[0]) & r.Rights
	if r.Native == 0 {
		r.NotNative = errors.New("at the region's owner, " + wire.Printable(string(payload[1:])))
	} else {
		r.NotNative, r.keys, r.deviceOnlyAtomics = nil, slices.Clone(payload[1:]), payload[0]&deviceOnlyBit != 0
	}
}

// nativeOpcode returns the RDMA operation that would carry op out, or 0 if op is to go in frames.
func (c *Conn) nativeOpcode(op *Op) transport.Opcode {
	a := &op.access
	r, opcode, need := a.Remote, transport.OpRead, wire.CanRead
	switch {
	case op.Kind == Atomic || op.Kind == FetchAtomic:
		deviceHasIt := a.Atomic.Size == 8 && (a.Atomic.Op == mem.Add || a.Atomic.Op == mem.CompareSwap)
		if deviceHasIt && a.Word.Native&wire.CanAtomic != 0 {
			return transport.OpAtomic
		}
		return 0
	case op.moved == op.want || op.Kind == Put && op.want <= c.putLimit() || op.buf.OnDevice() && c.engine.StageAll:
		return 0
	case a.spans() > 1 && op.want/a.spans() < c.putLimit()/packedBlocks:
		return 0
	case op.Kind == Put && op.buf.IsLeased():
		c.noteFallback(op, errParked)
		return 0
	case op.Kind == Put:
		opcode, need = transport.OpWrite, wire.CanWrite
	}
	if r.Native&need == 0 {
		c.noteFallback(op, cmp.Or(r.NotNative, transport.ErrGPUWrite))
		return 0
	}
	return opcode
}

// postNative gives the RDMA mover the first of accesses, and reports whether the step may go on.
func (c *Conn) postNative(op *Op) bool {
	a := &op.access
	if c.flushAcked < c.fenceSerial {
		c.flushWanted, c.stepBlocked = max(c.flushWanted, c.fenceSerial), true
		return false
	}
	if c.unusable(op) {
		return false
	}
	ready, err := c.moverReady(a.opcode)
	if !ready && err == nil {
		c.stepBlocked = true
		return false
	}
	t := c.taskOf(op, a.opcode)
	if t.place.Item == nil { // Otherwise this is a later attempt.
		t.place.Item = op
		c.nativeOps.Push(&t.place)
	}
	if err == nil {
		c.moverOp = a.moverOp(op.buf)
		_, err = c.startOnMover(t)
	}
	switch {
	case err == nil:
		op.leave()
		op.state = offloaded
	case a.deviceOnly():
		c.retire(op, fmt.Errorf("%w: the region's owner has set DeviceAtomics, and its device cannot be reached: %w",
			ErrInterrupted, err))
	default:
		c.fallBackToServed(op, err)
	}
	return c.control.Len() == 0
}

func (a *Access) deviceOnly() bool { return a.opcode == transport.OpAtomic && a.Word.deviceOnlyAtomics }

func (a *Access) moverOp(local mem.Buffer) transport.MoverOp {
	if a.opcode == transport.OpAtomic {
		return transport.MoverOp{Opcode: a.opcode, Keys: a.Word.keys, Offset: a.WordOffset, Atomic: a.Atomic}
	}
	j := transport.MoverOp{Opcode: a.opcode, Keys: a.Remote.keys, Offset: a.Offset, Local: local}
	if a.Batch != nil {
		j.Spans = a.Batch.spans
	}
	return j
}

func (c *Conn) fallBackToServed(op *Op, why error) {
	c.noteFallback(op, why)
	c.Counts.Served++
	op.access.opcode = 0
}

func (c *Conn) endNative(t *moverTask, r transport.Completion) {
	op := t.op
	if r.Err != nil && t.opcode != transport.OpRead {
		c.withdraw()
	}
	if op == nil {
		c.freeTask(t)
		c.cancelledAtomics--
		c.queueWakeUp()
		c.passFlushes()
		c.passFences()
		return
	}
	a := &op.access
	if t.opcode != transport.OpRead {
		c.wrote(cmp.Or(a.Remote, a.Word))
	}
	t.tries++
	switch {
	case errors.Is(r.Err, transport.ErrUnknown) || r.Err != nil && t.tries == maxTries:
		c.retire(op, fmt.Errorf("%w: %w", ErrInterrupted, r.Err))
	case r.Err != nil:
		if !a.deviceOnly() {
			c.fallBackToServed(op, r.Err)
		}
		op.join(&c.accesses, queued)
	case t.opcode == transport.OpWrite && c.unusable(op):
	default:
		c.nativeSucceeded(op, r.Old)
	}
}

func (c *Conn) nativeSucceeded(op *Op, old uint64) {
	a := &op.access
	c.Counts.Mover.Native++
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
		op.moved, a.opcode = op.want, 0
		op.join(&c.accesses, queued) // Its signal has yet to go.
	} else {
		c.retire(op, nil)
	}
}

// The owner's node does not see a device's writes, so before it sleeps on a region it sends WantWakeUp.
// The peer replies with one WakeUp, as soon as it has written since its last WakeUp.

func (c *Conn) wrote(r *Remote) {
	r.written = true
	c.wakeIfWanted(r)
}

func (c *Conn) wakeIfWanted(r *Remote) {
	if r.written && r.wantsWakeUp {
		r.written, r.wantsWakeUp = false, false
		c.queueControl(wire.Header{Kind: wire.WakeUp, A: r.handle})
	}
}

func (c *Conn) onWantWakeUp(h wire.Header) bool {
	if r := c.remotes[h.A]; r != nil {
		r.wantsWakeUp = true
		c.wakeIfWanted(r)
	}
	return true
}

// wakeUpState is how far a grant's WantWakeUp frame has got.
type wakeUpState uint8

const (
	wakeUpNotWanted wakeUpState = iota
	wantWakeUpQueued
	wantWakeUpSent
)

// noteWriter records that the peer's RDMA device may write to g's region.
func (g *grant) noteWriter() {
	r := g.region
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	g.writes = true
	r.writers++
	if r.armed {
		g.requestWakeUp()
	}
}

// requestWakeUps has the connections of r's writers send WantWakeUp. The caller holds the engine's lock.
func (r *Region) requestWakeUps() {
	for n := r.grants.Head; n != nil && r.writers > 0; n = n.Next {
		n.Item.requestWakeUp()
	}
}

// requestWakeUp leaves the frame for queueWakeUpRequests, since the caller may not have the connection's lock.
func (g *grant) requestWakeUp() {
	if c := g.conn; g.writes && g.wakeUp == wakeUpNotWanted {
		g.wakeUp = wantWakeUpQueued
		c.wakeUpRequests = append(c.wakeUpRequests, g.handle)
		c.wakeUpRequested.Store(true)
		c.guard.Poke()
	}
}

func (c *Conn) queueWakeUpRequests() {
	if c.wakeUpRequested.Load() {
		c.takeWakeUpRequests()
	}
}

func (c *Conn) takeWakeUpRequests() {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	for _, handle := range c.wakeUpRequests {
		c.queueControl(wire.Header{Kind: wire.WantWakeUp, A: handle})
	}
	c.wakeUpRequests = c.wakeUpRequests[:0]
	c.wakeUpRequested.Store(false)
}

func (g *grant) noteWantWakeUpSent() {
	g.conn.engine.mu.Lock()
	defer g.conn.engine.mu.Unlock()
	g.wakeUp = wantWakeUpSent
}

func (c *Conn) onWakeUp(h wire.Header) bool {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	if g := c.grants[h.A]; g != nil && g.wakeUp == wantWakeUpSent {
		g.wakeUp = wakeUpNotWanted
	}
	c.engine.rearmWatches()
	return c.keepPolling()
}
