package proto

import (
	"sync/atomic"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// target is the state of the peer's one-sided operations on this side. The peer
// was told each region's size and rights, so to exceed them breaks the protocol.
type target struct {
	grants    map[uint64]*grant
	lastGrant *grant
	spans     *Batch // This collects the spans of the next Write or Read.

	landing    Op // This is the Write in progress. Its id is 0 if there is none.
	landingIn  *grant
	writesSeen uint64

	serves      byID // These are the Reads in progress.
	spareServes container.FreeList[Op]
	servedSpans int
	readsSeen   uint64
	answers     int // This many replies to reads wait in Conn.control.
	confirms    int // This many Confirm frames for reads wait there too.

	// The engine's lock guards these.
	watches        container.List[Op] // These watches name this peer.
	watchErr       error              // This says why the peer can write no more.
	wakeUpRequests []uint64           // The grants with these handles are to send WantWakeUp.

	wakeUpRequested atomic.Bool // It is set while wakeUpRequests is not empty.

	conn *Conn
}

// keptServes bounds the Ops that a connection keeps for Reads.
const keptServes = 64

// overReadLimit reports whether the peer has more reads open than it may, which would pile up replies if
// it did not take them. Each read can have two replies, the second for its Decline, and one Confirm.
func (t *target) overReadLimit() bool {
	return t.answers+t.serves.count >= 2*wire.MaxReads || t.confirms > 2*wire.MaxReads
}

func (t *target) answer(h wire.Header) {
	t.answers++
	t.conn.queueControl(h)
}

func (t *target) answerPosted() { t.answers-- }

// countConfirm follows the queueing (1) or the posting (-1) of a Confirm frame for transfer id.
func (t *target) countConfirm(id uint64, change int) {
	if id&wire.IDKind == wire.ReadIDs {
		t.confirms += change
	}
}

// grantFor returns the grant that a frame names, if it has the right or has closed.
func (t *target) grantFor(h wire.Header, need wire.Rights) *grant {
	g := t.lastGrant
	if g == nil || g.handle != h.A {
		g = t.grants[h.A]
		if g == nil {
			t.conn.violation("an access to a region that is not attached", h)
			return nil
		}
		t.lastGrant = g
	}
	if g.region != nil && g.region.Rights&need == 0 {
		t.conn.violation("an access beyond its rights", h)
		return nil
	}
	return g
}

func (r *Region) span(offset, n uint64) (p []byte, ok bool) {
	if size := uint64(len(r.Data)); offset > size || n > size-offset {
		return nil, false
	}
	return r.Data[offset : offset+n], true
}

// part is span for a region of CUDA memory.
func (r *Region) part(offset, n uint64) (b mem.Buffer, ok bool) {
	if size := uint64(r.CUDA.Len()); offset > size || n > size-offset {
		return b, false
	}
	return r.CUDA.Cut(int(offset), int(n)), true
}

func (t *target) onPut(h wire.Header, payload []byte) bool {
	c := t.conn
	g := t.grantFor(h, wire.CanWrite)
	if g == nil {
		return false
	}
	c.seen++
	if g.region == nil {
		t.drop(g)
		return true
	}
	c.Counts.arrived(0, len(payload))
	if g.region.CUDA.OnDevice() {
		return c.gpu.putOnDevice(h, g, payload)
	}
	p, ok := g.region.span(h.B, uint64(len(payload)))
	if !ok {
		return c.violation(outOfBounds, h)
	}
	sys.RaceSync() // The word may be a flag for the puts before it.
	if !mem.StoreWord(p, payload) {
		mem.Copy(p, payload)
	}
	g.region.written(int(h.B), len(payload))
	return c.keepPolling()
}

func (t *target) onAtomic(h wire.Header, payload []byte) bool {
	c := t.conn
	o, ok := wire.ParseOperation(payload)
	if !ok || h.B%uint64(o.Size) != 0 {
		return c.violation("a malformed atomic operation", h)
	}
	g := t.grantFor(h, wire.CanAtomic)
	if g == nil {
		return false
	}
	answer := wire.Header{Kind: wire.AccessRefused}
	if !o.Fetch {
		c.seen++
	} else {
		answer.A = t.nextReadID()
		if t.overReadLimit() {
			return c.violation(tooManyReads, h)
		}
	}
	if data := t.grants[o.Guard]; o.Guard != 0 && (data == nil || data.region == nil) {
		if data == nil || o.Fetch {
			return c.violation("a signal for nothing that was put", h)
		}
		t.drop(data)
		return true
	}
	if g.region != nil {
		if g.region.CUDA.OnDevice() {
			return c.gpu.applyOnDevice(h, g, o.Atomic, answer.A)
		}
		p, ok := g.region.span(h.B, uint64(o.Size))
		if !ok {
			return c.violation(outOfBounds, h)
		}
		sys.RaceSync() // The word may be a flag for the puts before it.
		answer.Kind, answer.B = wire.AtomicReply, o.Apply(p)
		g.region.written(int(h.B), int(o.Size))
	} else if !o.Fetch {
		t.drop(g)
	}
	if o.Fetch {
		t.answer(answer)
	}
	return c.keepPolling()
}

func (t *target) nextReadID() uint64 {
	t.readsSeen++
	return wire.ReadIDs | t.readsSeen
}

// onSpans handles Spans, Write and Read frames.
func (t *target) onSpans(h wire.Header, payload []byte) bool {
	if t.spans == nil {
		t.spans = NewBatch()
	}
	b, earlier := t.spans, h.B&^wire.InRounds
	if earlier == 0 {
		b.spans = b.spans[:0]
	}
	total := len(b.spans) + len(payload)/wire.SpanSize
	if earlier != uint64(len(b.spans)) || len(payload) == 0 || len(payload)%wire.SpanSize != 0 || total > wire.MaxSpans ||
		h.B != earlier && !t.conn.rounds.takesAccess() {
		return t.conn.violation("a malformed list of spans", h)
	}
	for ; len(payload) > 0; payload = payload[wire.SpanSize:] {
		b.spans = append(b.spans, wire.ParseSpan(payload))
	}
	if h.Kind == wire.Spans {
		return true
	}
	t.spans = nil
	if h.Kind == wire.Write {
		return t.onWrite(h, b)
	}
	return t.onRead(h, b)
}

// resolveSpans gives op the memory that b's spans name, if they are all in the region.
func (op *Op) resolveSpans(r *Region, b *Batch) bool {
	size := uint64(0)
	for _, s := range b.spans {
		size += s.Len
		if s.Len == 0 || size > wire.MaxMessage || !b.addSpan(r, s) {
			return false
		}
	}
	op.buf, op.cursor, op.moved, op.want = b.buffer(), mem.Cursor{}, 0, int(size)
	op.access.Batch = b
	if len(b.spans) == 1 {
		op.access.Batch = nil
		b.Free()
	}
	return true
}

func (t *target) onWrite(h wire.Header, b *Batch) bool {
	c := t.conn
	g := t.grantFor(h, wire.CanWrite)
	t.writesSeen++
	switch {
	case g == nil:
		return false
	case t.landing.id != 0:
		return c.violation("a write before the end of the last", h)
	case g.region == nil:
		b.Free()
		c.seen++
		t.drop(g)
	case !t.landing.resolveSpans(g.region, b):
		return c.violation(outOfBounds, h)
	default:
		t.landing.Kind, t.landing.id, t.landingIn = landing, wire.WriteIDs|t.writesSeen, g
		if h.B&wire.InRounds != 0 {
			c.rounds.request(&t.landing)
		}
	}
	return true
}

// answerWrite queues a frame about the Write in progress. No credit bounds how many of those can wait. But only
// the latest is of use to the peer, so it replaces one that is last in the queue.
func (t *target) answerWrite(h wire.Header) {
	last := t.conn.control.Last()
	if last != nil && last.A&wire.IDKind == wire.WriteIDs && answersWrite(last.Kind) {
		*last = h
	} else {
		t.conn.queueControl(h)
	}
}

func answersWrite(k wire.Kind) bool {
	return k == wire.IPCCopied || k == wire.RoundCTS || k == wire.RoundReceived || k == wire.CTS
}

// endLanding ends the Write in progress, and checks the region's watches. Any more of its bytes are dropped.
func (t *target) endLanding() {
	t.forgetLanding()
	t.landingIn.region.writtenAnywhere()
}

// forgetLanding is endLanding without the check of the watches.
func (t *target) forgetLanding() {
	op := &t.landing
	if op.gpu.transfer != nil {
		t.conn.gpu.leave(op)
	}
	if op.task != nil {
		t.conn.tasks.leave(op)
	}
	op.access.Batch.Free()
	op.id, op.buf, op.access.Batch = 0, mem.Buffer{}, nil
	t.conn.seen++
}

// withdraw ends the Write with that id if it is in progress, and reports whether there ever was one.
func (t *target) withdraw(id uint64) bool {
	op, over := t.receiverOf(id)
	if op != nil {
		t.endLanding()
	}
	return op != nil || over
}

// receiverOf is Conn.receiverOf for the id of a write.
func (t *target) receiverOf(id uint64) (op *Op, over bool) {
	if t.landing.id == id {
		return &t.landing, false
	}
	return nil, id&^wire.IDKind <= t.writesSeen
}

// landed follows the last byte of the Write in progress.
func (t *target) landed() {
	if t.landing.gpu.transfer == nil {
		t.endLanding()
		return
	}
	t.conn.gpu.pause(heldWrite{opGPU: t.landing.gpu, grant: t.landingIn, size: t.landingIn.region.Size()})
	t.landing.gpu = opGPU{}
	t.forgetLanding() // The end of the pause checks the watches.
}

func (t *target) onRead(h wire.Header, b *Batch) bool {
	c := t.conn
	g, id := t.grantFor(h, wire.CanRead), t.nextReadID()
	switch {
	case g == nil:
		return false
	case t.overReadLimit() || t.servedSpans+len(b.spans) > wire.MaxSpans+1: // A lone span is not counted.
		return c.violation(tooManyReads, h)
	case c.closing || c.closingReceived:
		b.Free() // The peer fails its get on the Closing frame.
		return true
	case g.region == nil:
		b.Free()
		t.answer(wire.Header{Kind: wire.AccessRefused, A: id})
		return true
	}
	op := t.spareServes.Get()
	op.Kind, op.place.Item = serve, op
	if !op.resolveSpans(g.region, b.fitted()) {
		return c.violation(outOfBounds, h)
	}
	op.id, op.call, op.inRounds = id, g.handle, h.B&wire.InRounds != 0
	if op.inRounds {
		op.state = awaitingCTS
	} else {
		c.bulk.add(op)
	}
	t.serves.add(op)
	t.servedSpans += op.access.spans()
	c.backlog = true
	return true
}

// endServe is retire's part for a Read.
func (t *target) endServe(op *Op) {
	if op.gpu.transfer != nil {
		t.conn.gpu.leave(op)
	}
	t.serves.remove(op)
	t.servedSpans -= op.access.spans()
	op.access.Batch.Free()
	op.state, op.buf, op.access.Batch = done, mem.Buffer{}, nil
	t.spareServes.Put(op, keptServes)
}

// stopServing refuses the rest of the Reads from g's region. For a nil g it
// ends all Reads, and tells the peer nothing.
func (t *target) stopServing(g *grant) {
	for _, op := range t.serves.all() {
		if id := op.id; op.Pending() && (g == nil || op.call == g.handle) && t.conn.stop(op, nil) && g != nil {
			t.answer(wire.Header{Kind: wire.AccessRefused, A: id})
		}
	}
}

func (t *target) onReadDeclined(h wire.Header) bool {
	c := t.conn
	if h.A&^wire.IDKind > t.readsSeen {
		return c.violation("a refusal of nothing that it asked for", h)
	}
	if op := t.serves.get(h.A); op != nil {
		c.stop(op, nil)
	}
	if t.overReadLimit() {
		return c.violation(tooManyReads, h)
	}
	t.answer(wire.Header{Kind: wire.AccessRefused, A: h.A, B: wire.RefusedOnDecline})
	return true
}
