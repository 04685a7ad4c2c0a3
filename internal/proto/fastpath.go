package proto

import (
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the fast paths for the common case: an eager message that can leave at once, and that
// matches the oldest receive. In any other case each does nothing and says so, and its caller goes on to
// the general code.

// syncBatch bounds the synchronous sends that one call completes.
const syncBatch = 64

func isEager(k wire.Kind) bool { return k == wire.Eager || k == wire.EagerSync }

// TrySend sends buf as an eager message if that can be done at once.
func (c *Conn) TrySend(tag uint64, buf mem.Buffer) bool {
	size := buf.Len()
	if uint(size) > uint(c.Caps.MaxEager) || !buf.IsFlat() ||
		c.credit.left.Messages <= 0 || c.credit.left.Bytes < int64(size) || c.sendErr != nil || c.sender.queue.Head != nil {
		return false
	}
	if r := c.Link.Post(wire.Header{Kind: wire.Eager, A: tag}, buf.Flat()); r != transport.Sent && !c.notePost(r) {
		return false
	}
	c.credit.left.Messages--
	c.credit.left.Bytes -= int64(size)
	c.Counts.Eager++
	c.Counts.BytesSent += uint64(size)
	return true
}

// Sent makes op, which is not pending, the record of a TrySend that succeeded.
func (op *Op) Sent(c *Conn, tag uint64, size int) {
	if op.Conn != c || op.Err != nil {
		op.Conn, op.Err = c, nil
	}
	op.Kind, op.state, op.Described, op.Tag, op.Len = Send, done, true, tag, size
	op.setPhase(settled)
}

// TryPost begins op as a receive, if no message can be waiting for it.
func (c *Conn) TryPost(op *Op, tag, ignore uint64, buf mem.Buffer) bool {
	if !c.matcher.unexpected.order.Empty() || c.recvErr != nil || !c.begin(op, Recv) {
		return false
	}
	op.Tag, op.ignore, op.buf, op.state, op.turn = tag, ignore, buf, posted, c.matcher.nextTurn()
	c.matcher.receives.add(op)
	return true
}

// TryRecv receives the link's next frame into buf, if that is what a receive
// posted now would get. It waits a moment for the frame.
func (c *Conn) TryRecv(tag, ignore uint64, buf mem.Buffer) (sentTag uint64, n int, ok bool) {
	if !c.fastPathOpen() || c.matcher.receives.order.Head != nil || c.matcher.unexpected.order.Head != nil ||
		!buf.IsFlat() {
		return 0, 0, false
	}
	h, payload := c.peeker.Peek(true)
	n = len(payload)
	if !isEager(h.Kind) || (h.A^tag)&^ignore != 0 || n > buf.Len() ||
		c.credit.granted.Messages < 1 || c.credit.granted.Bytes < int64(n) ||
		c.matcher.anyPeerMayMatch(h.A) && c.matcher.anyPeerBefore(h.A, lastTurn) {
		return 0, 0, false
	}
	c.passThrough(1, n)
	if mem.IsWords(n) {
		mem.CopyWords(buf.First(), &payload[0], n)
	} else {
		mem.Copy(buf.Flat(), payload)
	}
	c.peeker.Skip()
	if h.Kind == wire.EagerSync {
		c.acknowledge()
	}
	if c.credit.due() {
		c.pumpSoon()
	}
	return h.A, n, true
}

// acknowledge sends the CTS for the EagerSync frame that was just taken. No control frame is queued, so
// this one may go first.
func (c *Conn) acknowledge() {
	h := wire.Header{Kind: wire.CTS, A: c.receiver.takeID()}
	if !c.post(h, nil) {
		c.queueControl(h)
		c.pumpSoon()
	}
}

// tryCompleteSync completes a synchronous send, and those after it, from the CTS
// frames that are next on the link.
func (c *Conn) tryCompleteSync(op *Op) {
	for range syncBatch {
		h, _ := c.peeker.Peek(op.state == awaitingCTS)
		accepted := c.sender.outgoing.get(h.A)
		if h.Kind != wire.CTS || h.B != 0 || accepted == nil || accepted.rendezvous {
			return
		}
		c.peeker.Skip()
		c.retire(accepted, nil)
		if c.sender.outgoing.count == 0 {
			return
		}
	}
}

// tryCompleteCall takes the reply to a call if that is the next frame. It waits a moment for the frame.
func (c *Conn) tryCompleteCall(op *Op) {
	h, frame := c.peeker.Peek(true)
	channel, _, _ := wire.SplitActiveWord(h.A)
	if h.Kind != wire.Active || channel != wire.ReplyChannel || h.B != op.id {
		return
	}
	c.Active.onActive(h, frame)
	c.peeker.Skip()
	if c.backlog {
		c.pumpSoon()
	}
}

// TryComplete completes op if it is the oldest receive, as TryRecv would, the only call, or an eager
// synchronous send. It goes on to those behind op whose frames have arrived.
func (c *Conn) TryComplete(op *Op) {
	if op.state == awaitingCTS && !op.rendezvous && c.fastPathOpen() {
		c.tryCompleteSync(op)
		return
	}
	if op.state == calling && c.Active.calls.count == 1 && c.fastPathOpen() && !op.buf.IsCUDA() && !c.gpu.copying {
		c.tryCompleteCall(op)
		return
	}
	if c.matcher.receives.order.Head != &op.place || !c.fastPathOpen() || !op.buf.IsFlat() || op.Kind == Claim {
		return
	}
	h, payload := c.peeker.Peek(true)
	n := len(payload)
	if !isEager(h.Kind) || !op.matches(h.A) || n > op.buf.Len() ||
		c.credit.granted.Messages < 1 || c.credit.granted.Bytes < int64(n) ||
		c.matcher.anyPeerMayMatch(h.A) && c.matcher.anyPeerBefore(h.A, op.turn) {
		return
	}
	c.passThrough(1, n)
	mem.Copy(op.buf.Flat(), payload)
	c.peeker.Skip()
	c.matcher.receives.remove(op)
	op.describe(c, h.A, n)
	c.finish(op, nil)
	if h.Kind == wire.EagerSync {
		c.acknowledge()
	} else if c.matcher.receives.order.Head != nil && c.matcher.receives.unindexed == c.matcher.receives.order.Head {
		c.receiveSlots()
	}
	if c.credit.due() {
		c.pumpSoon()
	}
}

// receiveSlots completes posted receives, none of which is indexed, with the messages that lie whole in
// the link's next slots.
func (c *Conn) receiveSlots() {
	slots, seq := c.peeker.Slots()
	if c.credit.granted.Messages < int64(len(slots)) || c.credit.granted.Bytes < int64(len(slots))*mem.LineSize {
		return
	}
	order, taken, bytes := &c.matcher.receives.order, 0, 0
	next := order.Head
	for ; uint(taken) < uint(len(slots)) && next != nil; taken++ {
		slot, op := &slots[taken], next.Item
		head := slot.Head.Load()
		_, _, n := wire.SplitWord(head)
		tag := slot.A
		if head != wire.Word(wire.Eager, seq+uint32(taken), n) || n > len(slot.Rest) || n > op.buf.Len() ||
			!op.matches(tag) || !op.buf.IsFlat() || op.Kind == Claim || len(op.waiters) > 0 ||
			c.matcher.anyPeerMayMatch(tag) {
			break
		}
		if mem.IsWords(n) {
			mem.CopyWords(op.buf.First(), &slot.Rest[0], n)
		} else {
			copy(op.buf.Flat(), slot.Rest[:n])
		}
		bytes += n
		next = next.Next
		op.place.Prev, op.place.Next, op.buf, op.Err = nil, nil, mem.Buffer{}, nil
		op.state, op.Described, op.Tag, op.Len = done, true, tag, n
		op.setPhase(settled)
	}
	if taken == 0 {
		return
	}
	order.CutBefore(next, taken)
	c.matcher.receives.unindexed = next
	c.pending -= taken
	c.passThrough(taken, bytes)
	c.peeker.SkipSlots(taken)
}

// fastPathOpen reports whether the link's next frame can be taken with no regard to other work.
func (c *Conn) fastPathOpen() bool {
	return c.peeker != nil && !c.backlog && c.recvErr == nil && c.receiver.matched == 0 && c.matcher.allocating.Head == nil
}
