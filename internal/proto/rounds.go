package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the mover take a large message from one program's buffer to the other's, in rounds. The
// receiver has its mover post a receive for a round, and sends RoundCTS. The sender's mover sends
// the round, and the receiver replies with RoundReceived. Neither side can reach the other's memory. As
// with CUDA IPC, the bytes count only once the sender has sent Confirm, so either side can cancel by
// itself. In place of any RoundCTS or RoundReceived, a CTS asks for the rest as Data.

var (
	errNotContiguous = errors.New("the buffer is a Vector")
	errCUDAMemory    = errors.New("the buffer is CUDA memory")
)

// checkMovable says why the mover cannot use a message's buffer, or returns nil if it can.
func (c *Conn) checkMovable(op *Op) error {
	switch {
	case !op.buf.IsFlat() && !op.buf.IsCUDA():
		return errNotContiguous
	case op.buf.IsCUDA() && c.rdma == nil:
		return errCUDAMemory
	case op.buf.OnDevice() && c.engine.StageAll:
		return errStageAll
	case op.message == nil && op.buf.IsLeased():
		return errParked
	case op.message != nil && op.message.restarts > 0: // Frames show that bytes are coming, and a round does not.
		return errGivenBack
	}
	return nil
}

// postRounds starts the next round of each receive that waits for the mover.
func (c *Conn) postRounds() {
	for op := c.awaitingMover.First(); op != nil; op = c.awaitingMover.First() {
		ready, err := c.moverReady(transport.OpRecv)
		if !ready && err == nil {
			return
		}
		op.leave()
		n, epoch := min(op.want-op.moved, c.Caps.MaxRound), uint32(0)
		if err == nil {
			c.moverOp = transport.MoverOp{Opcode: transport.OpRecv, Local: op.buf.Cut(op.moved, n), Len: n}
			epoch, err = c.startOnMover(op.task)
		}
		if err != nil {
			c.fallBackToData(op, err)
			continue
		}
		op.task.round = n
		c.queueControl(wire.Header{Kind: wire.RoundCTS, A: op.id, B: wire.Round(n, epoch)})
	}
}

// fallBackToData sends a CTS, so that the rest of op's message comes in Data frames.
func (c *Conn) fallBackToData(op *Op, why error) {
	c.noteFallback(op, why)
	if op.task != nil {
		c.leaveMover(op)
	}
	c.queueControl(op.cts())
}

func (c *Conn) onRoundCTS(h wire.Header) bool {
	op := c.sender.outgoing.get(h.A)
	n, epoch := wire.SplitRound(h.B)
	switch {
	case c.mover == nil || n == 0 || n > c.Caps.MaxRound || op == nil && h.A > c.sender.lastID:
		return c.violation("a malformed request for a round", h)
	case op == nil: // It crossed a Withdraw.
	case op.state != awaitingCTS || op.restartAckQueued || !op.rendezvous || op.Len <= c.Caps.MaxEager ||
		n > op.Len-op.moved || op.task != nil && op.task.round != 0:
		return c.violation("a round of bytes that were not offered", h)
	case c.unusable(op):
		op = nil
	}
	var t *moverTask
	c.moverOp = transport.MoverOp{Opcode: transport.OpSend, Len: n, Epoch: epoch}
	if op != nil {
		if err := c.checkMovable(op); err != nil {
			c.noteFallback(op, err)
		} else {
			t, c.moverOp.Local = c.taskOf(op, transport.OpSend), op.buf.Cut(op.moved, n)
			t.round = n
		}
	}
	_, _ = c.startOnMover(t) // If this fails, so does the peer's receive, and a CTS comes.
	return c.keepPolling()
}

func (c *Conn) roundReceived(op *Op, err error) {
	if err != nil {
		c.fallBackToData(op, err)
		return
	}
	h := wire.Header{Kind: wire.RoundReceived, A: op.id}
	op.task.received = true
	if op.moved+op.task.round == op.want {
		h.B = 1 | op.message.ackFlag()
	}
	c.queueControl(h)
}

func (c *Conn) onRoundReceived(h wire.Header) bool {
	op := c.sender.outgoing.get(h.A)
	// The frame may have crossed a Withdraw.
	if op == nil && h.A <= c.sender.lastID {
		return true
	}
	if op == nil || op.task == nil || op.task.round == 0 || op.task.received ||
		h.B == 0 && op.task.round != c.Caps.MaxRound {
		return c.violation("an answer about bytes that were not sent", h)
	}
	op.task.received, op.task.last, op.wantsAck = true, h.B != 0, h.B&wire.WantAck != 0
	c.roundSent(op, nil)
	return c.keepPolling()
}

// roundSent confirms a round once the peer has it and the mover has let go of it.
func (c *Conn) roundSent(op *Op, err error) {
	t := op.task
	if err != nil && !t.received {
		c.noteFallback(op, err)
	}
	if t.busy || !t.received || c.unusable(op) {
		return
	}
	c.queueControl(wire.Header{Kind: wire.Confirm, A: op.id})
	c.parts++
	c.Counts.BytesSent += uint64(t.round)
	op.moved, t.round, t.received = op.moved+t.round, 0, false
	if t.last {
		c.countMoved(op)
		c.sentAll(op)
	}
}

func (c *Conn) confirmRound(op *Op, h wire.Header) bool {
	t := op.task
	if !t.received {
		return c.violation("a confirmation of bytes that were not taken", h)
	}
	n := t.round
	t.round, t.received = 0, false
	if op.moved+n == op.want {
		c.countMoved(op)
		return c.advance(op, n)
	}
	c.Counts.arrived(0, n)
	op.moved += n
	op.join(&c.awaitingMover, receiving)
	c.postRounds()
	return c.keepPolling()
}

func (c *Conn) countMoved(op *Op) {
	c.Counts.Mover.Messages++
	if op.buf.OnDevice() {
		c.Counts.GPU.Direct++
	}
}
