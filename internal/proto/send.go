package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// sender sends tagged messages. It also sees through the rendezvous of a large active message or reply.
type sender struct {
	queue     container.List[Op] // These tagged sends wait for room or credit.
	throttled container.List[Op] // These small sends have posted an RTS, and wait for byte credit.

	outgoing    byID   // These sends have posted an RTS or an EagerSync frame, and are not complete.
	synchronous int    // This many of outgoing went as EagerSync.
	lastID      uint64 // This is the id of the latest send that entered outgoing.

	conn *Conn
}

// Send begins op as a Send or SendSync. An error means that it has not begun.
func (c *Conn) Send(op *Op, kind Kind, tag uint64, buf mem.Buffer) error {
	if uint64(buf.Len()) > wire.MaxMessage {
		return tooLarge(buf)
	}
	size := buf.Len()
	if c.sender.queue.Empty() &&
		(c.credit.left.Messages <= 0 || size <= c.Caps.MaxEager && c.credit.left.Bytes < int64(size)) {
		// A goroutine that only sends has not seen the credit that came back.
		c.catchUp()
	}
	if !c.begin(op, kind) {
		return c.beginError(op)
	}
	op.describe(c, tag, size)
	op.buf, op.moved, op.cursor = buf, 0, mem.Cursor{}
	c.inCopy = op
	posted := c.sender.queue.Empty() && c.sendErr == nil && c.credit.left.Messages > 0 && !buf.IsCUDA() && c.postSend(op)
	c.inCopy = nil
	if !posted {
		c.enqueue(op, &c.sender.queue)
	}
	return nil
}

func tooLarge(buf mem.Buffer) error {
	return fmt.Errorf("%w: the message has %d bytes, and the most is %d", ErrLimit, buf.Len(), uint64(wire.MaxMessage))
}

// postSend posts a send whose turn has come, as an eager message or as an RTS.
func (c *Conn) postSend(op *Op) bool {
	small := op.Len <= c.Caps.MaxEager
	eager := small && c.credit.left.Bytes >= int64(op.Len)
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
	c.credit.left.Messages--
	c.credit.left.Bytes -= int64(len(payload))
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
	c.sender.awaitCTS(op, !eager)
	c.sender.awaitByteCredit(op)
	return true
}

// awaitByteCredit has a small send that was only announced go whole when credit returns.
func (s *sender) awaitByteCredit(op *Op) {
	if op.Kind == Send && op.Len <= s.conn.Caps.MaxEager {
		op.join(&s.throttled, awaitingCTS)
	}
}

// awaitCTS makes a send that has just been posted wait for CTS.
func (s *sender) awaitCTS(op *Op, rendezvous bool) {
	c := s.conn
	op.leave()
	if op.gpu.transfer != nil {
		op.gpu.transfer.EndRead()
	}
	s.lastID++
	op.state, op.id, op.want, op.rendezvous = awaitingCTS, s.lastID, 0, rendezvous
	s.outgoing.add(op)
	if rendezvous {
		c.admit(op)
		c.countTransfer(op)
	} else {
		s.synchronous++
		if op.ticket != 0 {
			c.discharge(op)
		}
	}
}

// idle reports whether no send waits for room or credit.
func (s *sender) idle() bool { return s.throttled.Empty() && s.queue.Empty() }

// has reports whether op is in outgoing.
func (s *sender) has(op *Op) bool { return s.outgoing.get(op.id) == op }

func (s *sender) remove(op *Op) {
	s.outgoing.remove(op)
	if !op.rendezvous {
		s.synchronous--
	}
}

func (s *sender) onCTS(h wire.Header) bool {
	c := s.conn
	op, want := s.outgoing.get(h.A), h.B&^wire.WantAck
	switch {
	case op == nil && h.A <= s.lastID:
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
		c.tasks.leave(op)
	}
	op.want, op.wantsAck = int(want), h.B&wire.WantAck != 0
	c.bulk.add(op)
	c.backlog = true
	return true
}

func (s *sender) onReceiveAck(h wire.Header) bool {
	c := s.conn
	op := s.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= s.lastID: // It crossed a Withdraw, or follows a DeferredEager.
	case op == nil || !op.wantsAck || op.state != inPlacePending && op.state != awaitingAck:
		return c.violation("a receipt for a message that was not sent", h)
	default:
		c.stop(op, nil)
	}
	return c.keepPolling()
}

// onRestart has a send whose receive was cancelled wait for another, as if none had matched.
func (s *sender) onRestart(h wire.Header) bool {
	c := s.conn
	op := s.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= s.lastID:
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
		c.tasks.leave(op)
	}
	if op.gpu.transfer != nil {
		c.gpu.leave(op)
	}
	op.moved, op.want, op.cursor = 0, 0, mem.Cursor{}
	op.wantsAck, op.restartAckQueued = false, true
	c.queueControl(wire.Header{Kind: wire.RestartAck, A: op.id})
	s.awaitByteCredit(op)
	return true
}

func (s *sender) restartAckPosted(h wire.Header) {
	if op := s.outgoing.get(h.A); op != nil {
		op.restartAckQueued = false
	}
}

func (s *sender) onDecline(h wire.Header) bool {
	c := s.conn
	if h.A&wire.IDKind == wire.ReadIDs {
		return c.target.onReadDeclined(h)
	}
	op := s.outgoing.get(h.A)
	switch {
	case op == nil && h.A <= s.lastID: // It crossed a Withdraw.
	case op == nil || op.Kind != Active && op.Kind != Reply || h.B > uint64(wire.LastRefusal):
		return c.violation("a refusal of nothing that was offered", h)
	default:
		why := wire.Refusal(h.B)
		op.undelivered = op.inCall && why != wire.Unwanted && why != wire.NoHandler
		c.backlog = c.backlog || op.gpu.offered != 0 // Another transfer may wait for its bounce buffers.
		c.stop(op, op.declined(why))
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
	case wire.Abandoned:
		return ErrAbandoned
	default:
		return nil
	}
}

// PayloadTooLarge is the error of a payload that is over wire.MaxHeld.
func PayloadTooLarge(size int) error {
	return fmt.Errorf("%w: it has %d bytes, and Message.Payload holds at most %d GiB; Message.Fetch takes any size",
		ErrLimit, size, wire.MaxHeld>>30)
}

func (s *sender) fillQueue() bool {
	c := s.conn
	bytes := 0
	for range pumpMessages {
		op := s.queue.First()
		switch {
		case op == nil || !c.credit.hasMessage():
			return true
		case bytes >= pumpBytes || !c.postSend(op):
			return false
		case op.Len <= c.Caps.MaxEager:
			bytes += op.Len
		}
	}
	return false
}

func (s *sender) fillThrottled() bool {
	c := s.conn
	for bytes := 0; bytes < pumpBytes; {
		op := s.throttled.First()
		if op == nil || !c.credit.hasBytes(op.Len) {
			return true
		}
		payload, ok := c.whole(op)
		if !ok || !c.post(wire.Header{Kind: wire.DeferredEager, A: op.id}, payload) {
			return false
		}
		c.flusher.notePart()
		c.credit.spendDeferred(op.Len)
		c.Counts.BytesSent += uint64(op.Len)
		bytes += op.Len + mem.LineSize
		c.retire(op, nil)
	}
	return false
}
