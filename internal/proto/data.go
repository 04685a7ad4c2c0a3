package proto

import (
	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file moves the bytes of every kind of transfer, in Data frames.

// bulkQueue has the sends, and the gets of the peer's, that have Data frames to post.
type bulkQueue struct {
	ops  container.List[Op]
	turn int // The first of ops has posted this many bytes in its turn.
	conn *Conn
}

const (
	// Large sends go in order, so that the first completes first. After each
	// turnBytes, one steps back if a much shorter one is among the next few.
	turnBytes = 4 << 20
	turnDepth = 64

	// minPiece is the smallest piece of a list that is worth its own frame. minListed is the smallest mean
	// size of pieces for which a Gatherer is faster than a copy.
	minPiece  = 2 << 10
	minListed = 512
)

// whole returns all of op's buffer, which fits in one frame, unless it has yet
// to come from a GPU.
func (c *Conn) whole(op *Op) (p []byte, here bool) {
	n := op.buf.Len()
	if c.unusable(op) {
		return nil, false
	}
	if op.buf.IsStaged() {
		p = c.gpu.fetch(op, 0, n)
		return p, p != nil
	}
	p, _ = c.scratch.gather(op, 0, n, n)
	return p, true
}

// postData posts one frame with up to most of op's next bytes, which the peer
// knows by id and offset. It returns how many, or 0 if the link is full or they
// have yet to come from a GPU.
func (c *Conn) postData(op *Op, id, offset uint64, most int) int {
	h := wire.Header{Kind: wire.Data, A: id, B: offset}
	most = min(most, op.want-op.moved, c.Caps.MaxData)
	if c.unusable(op) {
		return 0
	}
	if op.gpu.transfer != nil && c.gpu.takesWindow(op) {
		return c.gpu.windows.out.post()
	}
	var r transport.PostResult
	var n int
	var copied bool
	if !op.buf.IsStaged() {
		r, n, copied = c.postPieces(op, h, most)
	} else if p := c.gpu.fetch(op, op.moved, op.want); p != nil {
		n = min(len(p), most)
		r = c.Link.Post(h, p[:n])
	} else {
		return 0
	}
	if !c.notePost(r) {
		return 0
	}
	c.noteData(op, r, n)
	if r == transport.InPlace && copied {
		c.reclaim()
	}
	return n
}

// noteData follows a frame of n of op's bytes that the link has taken.
func (c *Conn) noteData(op *Op, r transport.PostResult, n int) {
	c.flusher.notePart()
	c.Counts.BytesSent += uint64(n)
	op.moved += n
	if r == transport.InPlace {
		op.inPlaceFrames++
		c.inPlaceSends.Push(op)
	} else if c.holding && n >= pumpBytes {
		c.push() // What the link had buffered has most likely left with this frame.
	}
}

func (c *Conn) postPieces(op *Op, h wire.Header, most int) (r transport.PostResult, n int, copied bool) {
	if c.gatherer != nil && !op.buf.IsFlat() {
		if pieces, n := c.scratch.list(op, op.moved, most); n > 0 && n >= minListed*len(pieces) {
			return c.gatherer.PostList(h, pieces), n, false
		}
	}
	p, copied := c.scratch.gather(op, op.moved, min(most, minPiece), most)
	return c.Link.Post(h, p), len(p), copied
}

func (b *bulkQueue) add(op *Op) { op.join(&b.ops, sendingData) }

// fill posts the bytes of messages that have had their CTS, and of the peer's gets.
func (b *bulkQueue) fill() bool {
	c := b.conn
	for bytes := 0; !b.ops.Empty(); {
		if bytes >= pumpBytes {
			return false
		}
		op := b.ops.First()
		if op.buf.IsCUDA() && c.gpu.offer(op) {
			if op.gpu.offered == 0 {
				return false
			}
			op.leave() // It joins the queue again when IPCCopied comes.
			bytes += pumpBytes / pumpMessages
			continue
		}
		n := c.postData(op, op.id, uint64(op.moved), op.want)
		if n == 0 {
			return false
		}
		bytes += n
		b.turn += n
		if op.moved == op.want {
			b.turn = 0
			c.posted(op)
		} else if b.turn >= turnBytes {
			b.endTurn(op)
		}
	}
	return true
}

func (b *bulkQueue) endTurn(op *Op) {
	b.turn = 0
	for i, n := 0, op.place.Next; i < turnDepth && n != nil; i, n = i+1, n.Next {
		if n.Item.want-n.Item.moved < (op.want-op.moved)/4 {
			b.ops.Remove(&op.place)
			b.ops.Push(&op.place)
			return
		}
	}
}

// reclaim has the link stop reading the buffers of all in-place sends.
func (c *Conn) reclaim() {
	c.Link.Reclaim()
	c.completeInPlace(0)
}

// completeInPlace ends the oldest in-place frames, until only left of them remain.
func (c *Conn) completeInPlace(left int) {
	for c.inPlaceSends.Len() > left {
		op := c.inPlaceSends.Pop()
		op.inPlaceFrames--
		if op.inPlaceFrames == 0 && op.state == inPlacePending {
			c.sentAll(op)
		}
	}
}

func (c *Conn) onData(h wire.Header, payload []byte) bool {
	if h.A == wire.StreamID {
		return c.Stream.onData(h, payload)
	}
	op := c.destination(h.A, h.B, len(payload))
	if op == nil {
		return c.fault == nil
	}
	if op.moved == 0 && op.Kind == landing {
		c.gpu.askForWindow(op)
	}
	c.land(op, int(h.B), payload)
	return c.advance(op, len(payload))
}

func (in *inbound) Room(id, offset uint64, most int) [][]byte {
	c := (*Conn)(in)
	if id == wire.StreamID {
		return c.Stream.room(offset, most)
	}
	op := c.destination(id, offset, 1)
	if op == nil {
		return nil
	}
	most = min(most, op.want-int(offset), op.want-op.moved)
	if op.buf.OnDevice() {
		return c.scratch.single(c.gpu.room(c.gpu.stageIncoming(op), int(offset), most))
	}
	pieces, _ := c.scratch.list(op, int(offset), most)
	return pieces
}

func (in *inbound) Filled(id uint64, n int) bool {
	c := (*Conn)(in)
	c.scratch.forgetPieces()
	if id == wire.StreamID {
		return c.Stream.filled(n)
	}
	op, _ := c.receiverOf(id)
	if op.buf.OnDevice() {
		op.gpu.transfer.Filled(n)
	}
	return c.advance(op, n)
}

// receiverOf returns the operation that receives the bytes of transfer id. If there is none, over says
// whether there once was, so that the bytes are late and not a violation.
func (c *Conn) receiverOf(id uint64) (op *Op, over bool) {
	switch id & wire.IDKind {
	case wire.MessageIDs:
		return c.receiver.receiverOf(id)
	case wire.WriteIDs:
		return c.target.receiverOf(id)
	case wire.ReadIDs:
		return c.initiator.receiverOf(id)
	}
	return nil, false
}

// senderOf returns the operation that sends the bytes of transfer id, or nil.
func (c *Conn) senderOf(id uint64) *Op {
	switch id & wire.IDKind {
	case wire.MessageIDs:
		return c.sender.outgoing.get(id)
	case wire.ReadIDs:
		return c.target.serves.get(id)
	}
	return c.initiator.senderOf(id)
}

// destination returns the operation that takes n bytes of transfer id at offset.
// It is nil for bytes that crossed a Decline or a Restart, or that break the protocol.
func (c *Conn) destination(id, offset uint64, n int) *Op {
	op, over := c.receiverOf(id)
	if !over && (op == nil || op.gpu.offered != 0 || op.task != nil && op.task.opcode == transport.OpRecv ||
		op.moved == op.want || n > op.want-op.moved || offset > uint64(op.want-n)) {
		c.violation("bytes that were not asked for", wire.Header{Kind: wire.Data, A: id, B: offset})
		return nil
	}
	return op
}

// queueConfirm sends the Confirm frame for the bytes of op that a mover has read. flag is wire.Early or 0.
func (c *Conn) queueConfirm(op *Op, flag uint64) {
	c.queueControl(wire.Header{Kind: wire.Confirm, A: op.id, B: flag})
	c.target.countConfirm(op.id, 1)
	c.flusher.notePart()
}

// reply queues a frame from the side that receives op's bytes.
func (c *Conn) reply(op *Op, h wire.Header) {
	if op.Kind == landing {
		c.target.answerWrite(h)
	} else {
		c.queueControl(h)
	}
}

// advance counts n more bytes as received by op, and completes op after its last. It reports whether the
// poll should take another frame.
func (c *Conn) advance(op *Op, n int) bool {
	c.Counts.arrived(0, n)
	op.moved += n
	switch {
	case op.moved < op.want:
	case op.Kind == landing:
		c.target.landed()
	case op.Kind == Get:
		c.initiator.finishGet(op)
	default:
		c.receiver.complete(op)
	}
	return c.keepPolling() && !c.gpu.paused
}
