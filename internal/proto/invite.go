package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file moves a large message from one program's buffer to the other's, in rounds. The
// receiver has its Card await a round and sends Invite, and the sender's Card sends it.
// Neither can reach the other's memory. As for a GPU, the bytes count only on Confirm, so
// either side can cancel by itself. In place of any Invite or Taken, Accept asks for the
// rest as Data.

var errNotContiguous = errors.New("the buffer is a Vector")

// suitsCard says why the Card cannot have a message's buffer, if it cannot.
func (c *Conn) suitsCard(op *Op) error {
	switch {
	case !op.buf.IsFlat() && !op.buf.IsCUDA():
		return errNotContiguous
	case op.buf.OnDevice() && c.engine.StageAll:
		return errStageAll
	case op.message == nil && op.buf.IsLeased():
		return errParked
	case op.message != nil && op.message.restarts > 0: // Frames show that bytes are coming, and a round does not.
		return errGivenBack
	}
	return nil
}

// askForBytes follows the match of a message that was announced.
func (c *Conn) askForBytes(op *Op) {
	if c.card == nil || op.want <= c.Caps.MaxEager {
		c.reply(op.acceptance())
	} else if err := c.suitsCard(op); err != nil {
		c.acceptRest(op, err)
	} else {
		c.taskOf(op, transport.OpRecv)
		op.join(&c.invites, receiving)
		c.invite()
	}
}

func (c *Conn) invite() {
	for op := c.invites.first(); op != nil; op = c.invites.first() {
		ready, err := c.cardReady(transport.OpRecv)
		if !ready && err == nil {
			return
		}
		op.leave()
		n, epoch := min(op.want-op.moved, c.Caps.MaxRound), uint32(0)
		if err == nil {
			c.job = transport.RDMAOp{Opcode: transport.OpRecv, Local: op.buf.Cut(op.moved, n), Len: n}
			epoch, err = c.startJob(op.task)
		}
		if err != nil {
			c.acceptRest(op, err)
			continue
		}
		op.task.round = n
		c.reply(wire.Header{Kind: wire.RDMAClearToSend, A: op.id, B: wire.Round(n, epoch)})
	}
}

func (c *Conn) acceptRest(op *Op, why error) {
	c.notByCard(op, why)
	if op.task != nil {
		c.leaveCard(op)
	}
	c.reply(op.acceptance())
}

func (c *Conn) onInvite(h wire.Header) bool {
	op := c.outgoing.get(h.A)
	n, epoch := wire.SplitRound(h.B)
	switch {
	case c.card == nil || n == 0 || n > c.Caps.MaxRound || op == nil && h.A > c.lastSentID:
		return c.violation("a malformed invitation", h)
	case op == nil: // it crossed a Withdraw
	case op.state != offered || op.restarting || !op.rendezvous || op.Len <= c.Caps.MaxEager || n > op.Len-op.moved || op.task != nil && op.task.round != 0:
		return c.violation("an invitation for bytes that were not offered", h)
	case c.unusable(op):
		op = nil
	}
	var t *task
	c.job = (transport.RDMAOp{Opcode: transport.OpSend, Len: n, Epoch: epoch})
	if op != nil {
		if err := c.suitsCard(op); err != nil {
			c.notByCard(op, err)
		} else {
			t, c.job.Local = c.taskOf(op, transport.OpSend), op.buf.Cut(op.moved, n)
			t.round = n
		}
	}
	_, _ = c.startJob(t) // if that fails, so does the peer's, and Accept comes
	return c.engine.goOn()
}

func (c *Conn) tookRound(op *Op, err error) {
	if err != nil {
		c.acceptRest(op, err)
		return
	}
	h := wire.Header{Kind: wire.RDMAReceived, A: op.id}
	op.task.taken = true
	if op.moved+op.task.round == op.want {
		h.B = 1 | op.message.receipt()
	}
	c.reply(h)
}

func (c *Conn) onTaken(h wire.Header) bool {
	op := c.outgoing.get(h.A)
	if op == nil && h.A <= c.lastSentID {
		return true // it crossed a Withdraw
	}
	if op == nil || op.task == nil || op.task.round == 0 || op.task.taken || h.B == 0 && op.task.round != c.Caps.MaxRound {
		return c.violation("an answer about bytes that were not sent", h)
	}
	op.task.taken, op.task.last, op.receipt = true, h.B != 0, h.B&wire.WantAck != 0
	c.gaveRound(op, nil)
	return c.engine.goOn()
}

// gaveRound confirms a round once the peer has it and the Card has let go of it.
func (c *Conn) gaveRound(op *Op, err error) {
	t := op.task
	if err != nil && !t.taken {
		c.notByCard(op, err)
	}
	if t.busy || !t.taken || c.unusable(op) {
		return
	}
	c.reply(wire.Header{Kind: wire.Confirm, A: op.id})
	c.parts++
	c.Counts.BytesSent += uint64(t.round)
	op.moved, t.round, t.taken = op.moved+t.round, 0, false
	if t.last {
		c.countZeroCopy(op)
		c.sentAll(op)
	}
}

func (c *Conn) confirmRound(op *Op, h wire.Header) bool {
	t := op.task
	if !t.taken {
		return c.violation("a confirmation of bytes that were not taken", h)
	}
	n := t.round
	t.round, t.taken = 0, false
	if op.moved+n == op.want {
		c.countZeroCopy(op)
		return c.advance(op, n)
	}
	c.Counts.arrived(0, n)
	op.moved += n
	op.join(&c.invites, receiving)
	c.invite()
	return c.engine.goOn()
}

func (c *Conn) countZeroCopy(op *Op) {
	c.Counts.Card.ZeroCopy++
	if op.buf.OnDevice() {
		c.Counts.GPU.Direct++
	}
}
