package proto

import (
	"cmp"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// initiator is the state of this side's one-sided operations that go in frames. They take no credit, so
// they flow however many messages wait. They leave in order, each in full before the next, which is what
// orders a signal.
//
// A read, here, is any operation that needs a reply: an attach, a get or an atomic operation that fetches.
type initiator struct {
	remotes      map[uint64]*Remote
	lastHandle   uint64
	mappings     int  // This many remotes are mapped, or may be about to be.
	wakeUpQueued bool // A WakeUp frame that names no region waits in Conn.control.

	queue     container.List[Op] // These operations have not been posted in full.
	reads     container.List[Op] // These gets and fetching atomics wait for their replies.
	readsByID byID               // This indexes reads by id.
	// readsSent counts the gets and fetching atomics that have been posted, and gives them their ids.
	readsSent uint64
	openReads int // The peer has yet to reply to this many frames.
	// openSpans is how many spans the gets in reads have between them.
	openSpans int
	// spansSent is how many spans have been posted of the operation whose ticket is spansOf.
	spansSent int
	spansOf   uint64

	// writeFrames counts the Write frames that have been posted, and gives them their ids.
	writeFrames uint64
	writesSent  uint64 // This counts puts, and atomics that do not fetch.
	writeParts  uint64 // This counts the other frames that change a region.

	conn *Conn
}

// Access describes a one-sided operation. The caller has checked it against the
// sizes and rights of its regions.
type Access struct {
	// A put or get moves the blocks of Batch. If Batch is nil, it moves one buffer at Offset.
	Remote *Remote
	Offset int
	Batch  *Batch

	// Written is set for a put whose bytes went through a mapping, so that only
	// its signal is left.
	Written bool

	// Word holds the word of an atomic operation, or of a put's signal.
	Word       *Remote
	WordOffset int
	Atomic     mem.Atomic
	Result     *uint64

	opcode transport.Opcode // It is 0 unless the RDMA mover is to do the operation.
}

// needsReply reports whether an operation of this kind waits for the peer's reply.
func (k Kind) needsReply() bool { return k == Attach || k == Get || k == FetchAtomic }

// Access begins op as a Put, Get, Atomic or FetchAtomic. An error means that it
// has not begun. It takes over a.Batch either way.
func (c *Conn) Access(op *Op, kind Kind, a *Access, buf mem.Buffer) error {
	if !c.begin(op, kind) {
		a.Batch.Free()
		return c.beginError(op)
	}
	if a.Batch != nil {
		buf = a.Batch.buffer()
	}
	op.describe(c, 0, buf.Len())
	if kind == Atomic || kind == FetchAtomic {
		op.Len = int(a.Atomic.Size)
	}
	op.access, op.buf, op.cursor, op.moved, op.want = *a, buf, mem.Cursor{}, 0, buf.Len()
	if a.Written {
		op.moved = op.want
	}
	var refusal error
	for _, r := range [...]*Remote{a.Remote, a.Word} {
		if r != nil {
			r.pending++
			if refusal == nil {
				refusal = r.refusal()
			}
		}
	}
	if refusal != nil {
		c.retire(op, refusal)
		return nil
	}
	if c.rdma != nil {
		op.access.opcode = c.native.opcode(op)
	}
	if op.access.opcode == 0 {
		c.Counts.Served++
	}
	c.flusher.noteAccess(cmp.Or(a.Remote, a.Word))
	if a.Word != nil {
		a.Word.accessed = c.flusher.accessed
	}
	c.enqueue(op, &c.initiator.queue)
	if op.Pending() {
		c.countTransfer(op)
	}
	return nil
}

// TryPut posts buf as one frame if that can be done at once.
func (r *Remote) TryPut(offset int, buf mem.Buffer) bool {
	c := r.Conn
	if uint(buf.Len()-1) >= uint(c.putLimit()) || !buf.IsFlat() || !r.ready() ||
		!c.post(wire.Header{Kind: wire.Put, A: r.handle, B: uint64(offset)}, buf.Flat()) {
		return false
	}
	c.initiator.writesSent++
	c.Counts.Served++
	c.Counts.BytesSent += uint64(buf.Len())
	c.flusher.noteAccess(r)
	return true
}

func (r *Remote) ready() bool {
	return !r.closed && !r.revoked && r.Conn.sendErr == nil && r.Conn.initiator.queue.Empty()
}

// putLimit is the largest put that goes as one frame, and not as Data.
func (c *Conn) putLimit() int { return min(c.Caps.MaxEager, c.Caps.MaxData) }

func (in *initiator) fill() bool {
	c := in.conn
	for bytes, frames := 0, 0; !in.queue.Empty(); frames++ {
		if bytes >= pumpBytes || frames >= pumpMessages {
			return false
		}
		op := in.queue.First()
		a := &op.access
		if a.Remote != nil && a.Remote.revoked || a.Word != nil && a.Word.revoked {
			c.giveUp(op, ErrRevoked)
			return false // Its Withdraw frame must go first.
		}
		if a.opcode != 0 {
			if !c.native.post(op) {
				return false
			}
			continue
		}
		if op.Kind.needsReply() && (in.openReads >= wire.MaxReads || in.openSpans+a.spans() > wire.MaxSpans) {
			return true
		}
		n, ok := in.post(op)
		if !ok {
			return false
		}
		bytes += n
	}
	return true
}

// post posts op's next frame, and returns about how large that was.
func (in *initiator) post(op *Op) (n int, ok bool) {
	c := in.conn
	switch {
	case op.Kind == Attach:
		return 0, in.postAttach(op)
	case op.moved == op.want && op.access.Word != nil:
		return 0, in.postAtomic(op)
	case op.moved == op.want:
	case op.inRounds:
		c.stepBlocked = true
		return 0, false
	case op.state == sendingData:
		if op.buf.IsCUDA() && c.gpu.offer(op) {
			return 0, false
		}
		n = c.postData(op, op.id, uint64(op.moved), op.want)
		if n == 0 {
			return 0, false
		}
		in.writeParts++
	case op.Kind == Put && op.access.Batch == nil && op.want <= c.putLimit():
		payload, here := c.whole(op)
		if !here || !c.post(wire.Header{Kind: wire.Put, A: op.access.Remote.handle, B: uint64(op.access.Offset)}, payload) {
			return 0, false
		}
		in.writesSent++
		c.Counts.BytesSent += uint64(op.want)
		n, op.moved = op.want, op.want
	default:
		return in.postSpans(op)
	}
	if op.moved == op.want && op.access.Word == nil {
		c.posted(op)
		c.flusher.passFences()
	}
	return n, true
}

// postSpans says where a transfer belongs, in as many frames as that takes.
func (in *initiator) postSpans(op *Op) (n int, ok bool) {
	c := in.conn
	a := &op.access
	spans := []wire.Span{{Offset: uint64(a.Offset), Len: uint64(op.want)}}
	if a.Batch != nil {
		spans = a.Batch.spans
	}
	if in.spansOf != op.ticket {
		in.spansOf, in.spansSent = op.ticket, 0
	}
	h := wire.Header{Kind: wire.Spans, A: a.Remote.handle, B: uint64(in.spansSent)}
	spans = spans[in.spansSent:]
	switch {
	case len(spans) > c.Caps.MaxEager/wire.SpanSize:
		spans = spans[:c.Caps.MaxEager/wire.SpanSize]
	case op.Kind == Put:
		h.Kind = wire.Write
	default:
		h.Kind = wire.Read
	}
	large, refusal := c.rounds.suits(op)
	if large && refusal == nil && h.Kind != wire.Spans {
		h.B |= wire.InRounds
	}
	payload := c.scratch.space(len(spans) * wire.SpanSize)[:0]
	for _, s := range spans {
		payload = wire.AppendSpan(payload, s)
	}
	if !c.post(h, payload) {
		return 0, false
	}
	in.spansSent += len(spans)
	switch h.Kind {
	case wire.Write:
		in.writeFrames++
		in.writesSent++
		op.state, op.id = sendingData, wire.WriteIDs|in.writeFrames
	case wire.Read:
		in.beginRead(op)
		c.gpu.askForWindow(op)
	default:
		return len(payload), true
	}
	if large {
		c.rounds.accessPosted(op, refusal)
	}
	return len(payload), true
}

func (in *initiator) postAtomic(op *Op) bool {
	c := in.conn
	a := &op.access
	o := wire.Operation{Atomic: a.Atomic, Fetch: op.Kind == FetchAtomic}
	if a.Remote != nil {
		o.Guard = a.Remote.handle
	}
	h := wire.Header{Kind: wire.Atomic, A: a.Word.handle, B: uint64(a.WordOffset)}
	if !c.post(h, wire.AppendOperation(c.scratch.space(mem.LineSize)[:0], o)) {
		return false
	}
	if o.Fetch {
		c.flusher.notePart() // If op is cancelled, only a flush can tell when it has taken effect.
		in.writeParts++
		in.beginRead(op)
		return true
	}
	in.writesSent++
	c.posted(op)
	c.flusher.passFences()
	return true
}

func (in *initiator) beginRead(op *Op) {
	in.readsSent++
	in.openReads++
	in.openSpans += op.access.spans()
	op.leave()
	op.id = wire.ReadIDs | in.readsSent
	op.join(&in.reads, awaitingReply)
	in.readsByID.add(op)
}

func (in *initiator) readAnswered() {
	in.openReads--
	in.retry()
}

// readDeclined counts a Decline frame, which gets a reply of its own.
func (in *initiator) readDeclined() { in.openReads++ }

// retry follows an event that the first of the queue may have waited for.
func (in *initiator) retry() {
	if !in.queue.Empty() {
		in.conn.backlog = true
	}
}

// requeue takes back an operation that the mover has left something of.
func (in *initiator) requeue(op *Op) { op.join(&in.queue, queued) }

// holdsUp reports whether an operation ahead of the fence has yet to be posted or answered.
func (in *initiator) holdsUp(fence *Op) bool {
	return ahead(&in.queue, fence) || ahead(&in.reads, fence)
}

// changes counts the frames that have changed a region of the peer's.
func (in *initiator) changes() uint64 { return in.writesSent + in.writeParts }

func (in *initiator) hasMappings() bool { return in.mappings > 0 }

// receiverOf is Conn.receiverOf for the id of a read.
func (in *initiator) receiverOf(id uint64) (op *Op, over bool) {
	op = in.readsByID.get(id)
	if op != nil && op.Kind == Get {
		return op, false
	}
	return nil, op == nil && id&^wire.IDKind <= in.readsSent
}

// senderOf is Conn.senderOf for the id of a write.
func (in *initiator) senderOf(id uint64) *Op {
	if op := in.queue.First(); op != nil && op.state == sendingData && op.id == id {
		return op
	}
	return nil
}

// onReply handles AtomicReply and AccessRefused frames.
func (in *initiator) onReply(h wire.Header) bool {
	c := in.conn
	op := in.readsByID.get(h.A)
	switch {
	case h.A&wire.IDKind != wire.ReadIDs, h.A&^wire.IDKind > in.readsSent,
		op != nil && h.Kind == wire.AtomicReply && op.Kind == Get:
		return c.violation("an answer to nothing that was asked", h)
	case h.Kind == wire.AccessRefused && h.B == wire.RefusedOnDecline:
		in.readAnswered()
	case op == nil: // The reply crossed a Decline.
	case h.Kind == wire.AccessRefused && h.B == wire.RefusedInDoubt && op.Kind == FetchAtomic:
		c.retire(op, InDoubt(errGPUFailed))
	case h.Kind == wire.AccessRefused:
		c.retire(op, ErrRevoked)
	default:
		op.Value = h.B
		if op.access.Result != nil {
			*op.access.Result = h.B
		}
		c.retire(op, nil)
	}
	return c.keepPolling()
}

// end is retire's part for one-sided operations.
func (in *initiator) end(op *Op) {
	a := &op.access
	op.inRounds = false
	if op.state == awaitingReply && op.Kind != Attach {
		in.readsByID.remove(op)
		in.openSpans -= a.spans()
		in.readAnswered()
	}
	if r := a.Remote; op.Kind == Attach && r.attaching != nil {
		r.attaching, r.closed = nil, true
	}
	for _, r := range [...]*Remote{a.Remote, a.Word} {
		if r != nil {
			r.pending--
			r.detachIfUnused()
		}
	}
	if op.gpu.transfer != nil {
		op.gpu.transfer.Erase() // The batch lists the parts of its buffer.
	}
	a.Batch.Free()
	*a = Access{}
	in.conn.flusher.passFences()
}

func (in *initiator) finishGet(op *Op) {
	c := in.conn
	if op.gpu.transfer == nil || !c.gpu.awaitCopies(op) {
		c.retire(op, op.gpu.err())
	}
}
