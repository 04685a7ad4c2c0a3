package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the GPU mover take bytes straight from one process's memory to the other's. In place of Data,
// the sender posts IPCOffer, in which its mover says where the bytes lie. The receiver's mover copies them, and
// it replies with IPCCopied. So only a buffer's own process ever writes it, and either side can cancel without
// the other. The receiver counts the bytes only on Confirm, which says that the sender had not let go of them.
// Bytes that the receiver cannot map are offered once the sender's mover has copied them to bounce buffers.

// prepareAhead is how many transfers may begin their copies to bounce buffers while the first waits for its own.
const prepareAhead = 64

var (
	errStageAll = errors.New("Config.StageGPU is set")
	errRefused  = errors.New("the peer asked for frames: its buffer is a plain slice, or its own Stats say why")
)

// guardID returns the guard of op's direct transfer. Only a write has one, since its target is a region.
func (op *Op) guardID() uint64 {
	if op.Kind == Put || op.Kind == landing {
		return op.id
	}
	return 0
}

// offer tries to send op's next bytes directly, and returns false if they must go as Data. Otherwise
// either an IPCOffer is open, and op.gpu.offered is its size, or the current step must stop for now.
func (gs *gpuState) offer(op *Op) bool {
	c := gs.conn
	switch {
	case op.gpu.offered != 0:
		c.stepBlocked = true
		return true
	case op.gpu.staged || op.want <= wire.MaxEager:
		return false
	case c.mapper == nil:
		return gs.notDirect(op, c.tasks.notShared())
	case c.engine.StageAll:
		return gs.notDirect(op, errStageAll)
	}
	list, n, err := gs.transferOf(op).Offer(op.moved, op.want, op.guardID())
	if errors.Is(err, transport.ErrOfferLater) {
		gs.prepareAfter(op)
		gs.follow()
		c.stepBlocked = true
		return true
	}
	if err != nil {
		op.gpu.transfer.EndOffer()
		return gs.notDirect(op, err)
	}
	if n > 0 && c.post(wire.Header{Kind: wire.IPCOffer, A: op.id, B: uint64(op.moved)}, list) {
		c.flusher.notePart()
		op.gpu.offered = n
	}
	return true
}

// prepareAfter begins the copies to bounce buffers for the transfers behind op in the bulk queue, so that the GPU
// makes them together. They get their room in the queue's order, and none gets any while one ahead of it
// has none, so the first never waits for a later one.
func (gs *gpuState) prepareAfter(op *Op) {
	if op.Kind == Put {
		return // Puts are offered one at a time, since there is one guard.
	}
	for i, place := 0, op.place.Next; i < prepareAhead && place != nil; i, place = i+1, place.Next {
		next := place.Item
		if !next.buf.OnDevice() || next.gpu.staged || next.want <= wire.MaxEager {
			continue
		}
		if !gs.transferOf(next).Prepare(next.moved, next.want) {
			return
		}
	}
}

// notDirect has the rest of op go as Data. It returns false.
func (gs *gpuState) notDirect(op *Op, why error) bool {
	c := gs.conn
	if op.buf.OnDevice() {
		c.Counts.GPU.Staged++
		c.Counts.GPU.NotDirect = why.Error()
		if c.mapper != nil && !c.engine.StageAll { // Otherwise no direct copy was to be expected.
			c.reportFallback(NotDirect, why)
		}
	}
	gs.transferOf(op)
	op.gpu.staged = true
	return false
}

// onShare handles IPCShare and IPCUnshare frames, which are the GPU movers' own.
func (gs *gpuState) onShare(h wire.Header, payload []byte) bool {
	c := gs.conn
	if c.mapper == nil {
		return c.violation("a share on a link that maps no memory", h)
	}
	if err := gs.useMover().HandleControl(h, payload); err != nil {
		return c.violation(err.Error(), h)
	}
	return true
}

func (gs *gpuState) onOffer(h wire.Header, list []byte) bool {
	c := gs.conn
	op := c.destination(h.A, h.B, 1)
	switch {
	case op == nil:
		return c.fault == nil
	case gs.mover == nil || op.gpu.copied || op.want <= wire.MaxEager || len(list) == 0 || len(list)%wire.SpanSize != 0:
		return c.violation("a malformed reference", h)
	}
	t, offset := gs.transferOf(op), int(h.B)
	if c.engine.StageAll {
		gs.refuse(op, errStageAll)
		return true
	}
	n, err := t.Pull(list, offset, op.want-max(offset, op.moved), op.guardID())
	gs.follow()
	switch {
	case errors.Is(err, transport.ErrOutsideShare):
		return c.violation(err.Error(), h)
	case errors.Is(err, transport.ErrWantBounce):
		gs.answer(op, wire.WantBounce)
	case err != nil:
		gs.refuse(op, err)
	default:
		op.gpu.offered = n
		if !gs.awaitCopies(op) {
			gs.endPull(op)
		}
	}
	return true
}

// endPull answers an IPCOffer frame whose copies are over.
func (gs *gpuState) endPull(op *Op) {
	if err := op.gpu.err(); err != nil {
		gs.refuse(op, err)
		return
	}
	op.gpu.copied = true
	gs.answer(op, wire.CopiedAll)
}

// refuse asks for the bytes of an IPCOffer, and the rest of op's, as Data.
func (gs *gpuState) refuse(op *Op, why error) {
	op.gpu.transfer.Erase()
	if op.buf.IsCUDA() && !errors.Is(why, transport.ErrBothHost) {
		gs.conn.Counts.GPU.NotDirect = why.Error()
		if !gs.conn.engine.StageAll {
			gs.conn.reportFallback(NotDirect, why)
		}
	}
	// With copied left set, any further offer for op is a violation.
	op.gpu.offered, op.gpu.copied = 0, true
	gs.answer(op, wire.WantData)
}

// answer queues an IPCCopied frame.
func (gs *gpuState) answer(op *Op, outcome uint64) {
	gs.conn.reply(op, wire.Header{Kind: wire.IPCCopied, A: op.id, B: outcome})
}

func (gs *gpuState) onCopied(h wire.Header) bool {
	c := gs.conn
	op := c.senderOf(h.A)
	if gs.mover == nil || op != nil && op.gpu.offered == 0 {
		return c.violation("an answer about bytes that were not offered", h)
	}
	if op == nil || c.unusable(op) {
		return true // It crossed the end of the transfer.
	}
	n := op.gpu.offered
	op.gpu.offered, c.backlog = 0, true
	op.gpu.transfer.EndOffer()
	switch {
	case h.B == wire.CopiedAll:
		gs.countDirect(op)
		c.queueConfirm(op, 0)
		c.Counts.BytesSent += uint64(n)
		op.moved += n
	case h.B != wire.WantBounce || !op.gpu.transfer.UseBounce():
		gs.notDirect(op, errRefused)
	}
	switch {
	case op.Kind == Put: // It is still the first of initiator.queue.
	case op.moved < op.want:
		c.bulk.add(op)
	default:
		c.posted(op)
	}
	return c.keepPolling()
}

func (c *Conn) onConfirm(h wire.Header) bool {
	if h.B == wire.Early {
		return c.rounds.onEarlyConfirm(h)
	}
	op, over := c.receiverOf(h.A)
	switch {
	case over:
		return true // It crossed a Decline.
	case op != nil && op.task != nil && op.task.opcode == transport.OpRecv:
		return c.rounds.onConfirm(op, h)
	case op == nil || op.gpu.offered == 0 || !op.gpu.copied:
		return c.violation("a confirmation of bytes that were not copied", h)
	}
	n := op.gpu.offered
	op.gpu.offered, op.gpu.copied = 0, false
	op.gpu.transfer.Confirm()
	c.gpu.countDirect(op)
	return c.advance(op, n)
}

func (gs *gpuState) countDirect(op *Op) {
	if !op.gpu.direct {
		op.gpu.direct = true
		gs.conn.Counts.GPU.Direct++
	}
}
