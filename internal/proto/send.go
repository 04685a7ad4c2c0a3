package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Send begins op as a Send or SendSync. An error means that it has not begun.
func (c *Conn) Send(op *Op, kind Kind, tag uint64, buf mem.Buffer) error {
	if uint64(buf.Len()) > wire.MaxMessage {
		return tooLarge(buf)
	}
	size := buf.Len()
	if c.sendQueue.Empty() && (c.credit.Messages <= 0 || size <= c.Caps.MaxEager && c.credit.Bytes < int64(size)) {
		// A goroutine that only sends has not seen the credit that came back.
		c.catchUp()
	}
	if !c.begin(op, kind) {
		return c.beginError(op)
	}
	op.describe(c, tag, size)
	op.buf, op.moved, op.cursor = buf, 0, mem.Cursor{}
	c.inCopy = op
	posted := c.sendQueue.Empty() && c.sendErr == nil && c.credit.Messages > 0 && !buf.IsCUDA() && c.postSend(op)
	c.inCopy = nil
	if !posted {
		c.enqueue(op, &c.sendQueue)
	}
	return nil
}

func tooLarge(buf mem.Buffer) error {
	return fmt.Errorf("%w: the message has %d bytes, and the most is %d", ErrLimit, buf.Len(), uint64(wire.MaxMessage))
}

// postSend posts a send whose turn has come, as an eager message or as an RTS.
func (c *Conn) postSend(op *Op) bool {
	small := op.Len <= c.Caps.MaxEager
	eager := small && c.credit.Bytes >= int64(op.Len)
	h := wire.Header{Kind: wire.RTS, A: op.Tag, B: uint64(op.Len)}
	if op.Kind == SendSync {
		h.B |= wire.WantAck
	}
	var payload []byte
	if eager {
		h.Kind, h.B = wire.Eager, 0
		if op.Kind == SendSync {
			h.Kind = wire.EagerSync
		}
		var ok bool
		payload, ok = c.whole(op)
		if !ok {
			return false
		}
	}
	if !c.post(h, payload) {
		return false
	}
	c.credit.Messages--
	c.credit.Bytes -= int64(len(payload))
	c.Counts.BytesSent += uint64(len(payload))
	switch {
	case eager:
		c.Counts.Eager++
	case small:
		c.Counts.Throttled++
	default:
		c.Counts.Rendezvous++
	}
	if h.Kind == wire.Eager {
		c.retire(op, nil)
		return true
	}
	c.awaitCTS(op, !eager)
	c.awaitByteCredit(op)
	return true
}

// awaitByteCredit has a small send that was only announced go whole when credit returns.
func (c *Conn) awaitByteCredit(op *Op) {
	if op.Kind == Send && op.Len <= c.Caps.MaxEager {
		op.join(&c.throttled, awaitingCTS)
	}
}

// awaitCTS makes a send that has just been posted wait for CTS.
func (c *Conn) awaitCTS(op *Op, rendezvous bool) {
	op.leave()
	if op.gpu.pipe != nil {
		op.gpu.pipe.stopReading(op)
	}
	c.lastSentID++
	op.state, op.id, op.want, op.rendezvous = awaitingCTS, c.lastSentID, 0, rendezvous
	c.outgoing.add(op)
	if rendezvous {
		c.admit(op)
		c.countTransfer(op)
	} else {
		c.synchronous++
		if op.ticket != 0 {
			c.discharge(op)
		}
	}
}

func (c *Conn) onCTS(h wire.Header) bool {
	op, want := c.outgoing.get(h.A), h.B&^wire.WantAck
	switch {
	case op == nil && h.A <= c.lastSentID:
		return true // It crossed a Withdraw.
	case op == nil || op.state != awaitingCTS || op.restartAckQueued:
		return c.violation("an acceptance of nothing that was offered", h)
	case want > uint64(op.Len) || want > 0 && !op.rendezvous:
		return c.violation("a request for more bytes than were offered", h)
	case op.moved > 0 && want <= uint64(op.moved):
		return c.violation("a request for fewer bytes than it has had", h)
	case want == 0:
		c.retire(op, nil)
		return c.keepPolling()
	}
	op.leave()
	if op.task != nil {
		c.leaveMover(op)
	}
	op.want, op.wantsAck = int(want), h.B&wire.WantAck != 0
	op.join(&c.bulkQueue, sendingData)
	c.backlog = true
	return true
}

func (c *Conn) onReceiveAck(h wire.Header) bool {
	op := c.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= c.lastSentID: // It crossed a Withdraw, or follows a DeferredEager.
	case op == nil || !op.wantsAck || op.state != inPlacePending && op.state != awaitingAck:
		return c.violation("a receipt for a message that was not sent", h)
	default:
		c.stop(op, nil)
	}
	return c.keepPolling()
}

// onRestart has a send whose receive was cancelled wait for another, as if none had matched.
func (c *Conn) onRestart(h wire.Header) bool {
	op := c.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= c.lastSentID:
		return true // It crossed a Withdraw or a DeferredEager, either of which answers it.
	case op == nil || !op.rendezvous || op.restartAckQueued:
		return c.violation("the return of nothing that was offered", h)
	}
	op.leave()
	op.state = awaitingCTS
	if op.inPlaceFrames > 0 {
		c.reclaim()
	}
	if op.task != nil {
		c.leaveMover(op)
	}
	if op.gpu.conn != nil {
		op.leaveGPU()
	}
	op.moved, op.want, op.cursor = 0, 0, mem.Cursor{}
	op.wantsAck, op.restartAckQueued = false, true
	c.queueControl(wire.Header{Kind: wire.RestartAck, A: op.id})
	c.awaitByteCredit(op)
	return true
}

func (c *Conn) onDecline(h wire.Header) bool {
	if h.A&wire.IDKind == wire.ReadIDs {
		return c.onReadDeclined(h)
	}
	op := c.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= c.lastSentID: // It crossed a Withdraw.
	case op == nil || op.Kind != Active && op.Kind != Reply || h.B > uint64(wire.LastRefusal):
		return c.violation("a refusal of nothing that was offered", h)
	default:
		c.stop(op, op.declined(wire.Refusal(h.B)))
	}
	return c.keepPolling()
}

// declined is the outcome of an active message or a reply whose payload the peer turns down.
func (op *Op) declined(why wire.Refusal) error {
	switch why {
	case wire.NoHandler:
		return noHandler(uint64(op.channel.id))
	case wire.TooLarge:
		return fmt.Errorf("the peer's handler did not get the payload: %w", PayloadTooLarge(op.Len))
	case wire.NoMemory:
		return fmt.Errorf("%w: the peer's process has no room for the payload that its handler asked for", ErrLimit)
	case wire.Stalled:
		return fmt.Errorf("%w: the payload stopped coming, and the peer's handler went on without it", ErrInterrupted)
	default:
		return nil
	}
}

// PayloadTooLarge is the error of a payload that is over wire.MaxHeld.
func PayloadTooLarge(size int) error {
	return fmt.Errorf("%w: it has %d bytes, and Message.Payload holds at most %d GiB; Message.Fetch takes any size",
		ErrLimit, size, wire.MaxHeld>>30)
}
