package proto

import (
	"encoding/binary"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// active is the state of a connection's active messages. A large one is
// announced, and its payload then moves as a tagged message's does.
type active struct {
	lanes     []*lane // by handler id; nil until used
	replies   *lane
	busyLanes fifo[*lane] // those that may have something to post

	inboxes   []*Inbox // where its messages may be waiting
	calls     byID
	lastCall  uint64
	unfetched map[uint64]*message // announced payloads that a handler may still fetch, or is fetching
}

// lane is both directions of one handler id.
type lane struct {
	id      int
	queue   list[Op]
	busy    bool
	inbox   *Inbox       // the last that a message has had to wait in
	credit  wire.Credits // what this side may still send
	granted wire.Credits // what the peer may
	owed    wire.Credits
}

// sizeField is what follows the header in an ActiveRTS.
const sizeField = 8

func (c *Conn) lane(id int) *lane {
	if id < len(c.lanes) && c.lanes[id] != nil {
		return c.lanes[id]
	}
	return c.otherLane(id)
}

func (c *Conn) otherLane(id int) *lane {
	slot := &c.replies
	if id != wire.ReplyLane {
		c.lanes = append(c.lanes, make([]*lane, max(id+1-len(c.lanes), 0))...)
		slot = &c.lanes[id]
	}
	if *slot == nil {
		window := wire.Credits{Messages: wire.LaneMessages, Bytes: wire.LaneBytes}
		*slot = &lane{id: id, credit: window, granted: window}
	}
	return *slot
}

func noHandler(id uint64) error {
	return fmt.Errorf("%w: the peer has none for id %d", ErrNoHandler, id)
}

// TryActive sends an active message whole, if that can be done at once. The id
// is that of a lane, and call is from Expect or Delivery, or 0.
func (c *Conn) TryActive(id int, call uint64, header []byte, buf mem.Buffer) bool {
	l, size := c.lane(id), len(header)+buf.Len()
	if uint(size) > uint(c.Caps.MaxEager) || c.sendErr != nil || !l.queue.empty() || !l.covers(size) {
		return false
	}
	frame := header
	switch {
	case len(header) == 0 && buf.IsFlat():
		frame = buf.Flat()
	case buf.OnDevice():
		return false
	case buf.Len() > 0:
		frame = c.engine.join(header, buf)
	}
	h := wire.Header{Kind: wire.Active, A: wire.Pair(id, len(header)), B: call}
	if r := c.Link.Post(h, frame); r != transport.Sent && !c.note(r) {
		return false
	}
	c.spend(l, size)
	return true
}

// SendActive begins op as TryActive's message. An error means that it has not begun.
func (c *Conn) SendActive(op *Op, id int, call uint64, header []byte, buf mem.Buffer) error {
	kind := Active
	if id == wire.ReplyLane {
		kind = Reply
	}
	if uint64(buf.Len()) > wire.MaxMessage {
		return tooLarge(buf)
	}
	if !c.engine.begin(op, kind, c) {
		return c.engine.refusal(op)
	}
	op.describe(c, 0, buf.Len())
	op.buf, op.moved, op.cursor, op.header, op.call = buf, 0, mem.Cursor{}, header, call
	l := c.lane(id)
	op.lane = l
	if l.queue.empty() && !l.covers(c.frameSize(op)) {
		c.catchUp() // a goroutine that only sends has not seen the credit that came back
	}
	c.markBusy(l)
	c.enqueue(op, &l.queue)
	return nil
}

func (c *Conn) markBusy(l *lane) {
	if !l.busy {
		l.busy = true
		c.busyLanes.push(l)
	}
}

func (l *lane) covers(size int) bool { return l.credit.Messages > 0 && l.credit.Bytes >= int64(size) }

func (c *Conn) goesWhole(op *Op) bool { return len(op.header)+op.Len <= c.Caps.MaxEager }

func (c *Conn) frameSize(op *Op) int {
	if c.goesWhole(op) {
		return len(op.header) + op.Len
	}
	return len(op.header) + sizeField
}

// join returns header and buf as one slice, valid until the next frame is made.
func (e *Engine) join(header []byte, buf mem.Buffer) []byte {
	if len(header) == 0 && buf.IsFlat() {
		return buf.Flat()
	}
	p := e.scratchSpace()[:len(header)+buf.Len()]
	rest := p[copy(p, header):]
	clear(rest[buf.Read(&mem.Cursor{}, 0, rest):])
	return p
}

func (c *Conn) postActive(l *lane, kind wire.Kind, call uint64, headerSize int, payload []byte) bool {
	if !c.post(wire.Header{Kind: kind, A: wire.Pair(l.id, headerSize), B: call}, payload) {
		return false
	}
	c.spend(l, len(payload))
	return true
}

func (c *Conn) spend(l *lane, size int) {
	l.credit.Messages--
	l.credit.Bytes -= int64(size)
	c.Counts.Active++
	c.Counts.BytesSent += uint64(size)
}

// fillLanes posts one message of each lane in turn.
func (c *Conn) fillLanes() bool {
	for bytes, frames := 0, 0; c.busyLanes.len() > 0; frames++ {
		l := c.busyLanes.peek()
		op := l.queue.first()
		if op == nil || !l.covers(c.frameSize(op)) {
			c.busyLanes.pop().busy = false
			continue
		}
		bytes += c.frameSize(op)
		if bytes > pumpBytes || frames >= pumpMessages || !c.postQueued(l, op) {
			return false
		}
		c.busyLanes.push(c.busyLanes.pop())
	}
	return true
}

func (c *Conn) postQueued(l *lane, op *Op) (ok bool) {
	if c.goesWhole(op) {
		buf := op.buf
		if buf.OnDevice() {
			p, here := c.whole(op)
			buf = mem.Bytes(p)
			if !here {
				return false
			}
		}
		ok = c.postActive(l, wire.Active, op.call, len(op.header), c.engine.join(op.header, buf))
		if ok {
			c.retire(op, nil)
		}
		return ok
	}
	payload := binary.LittleEndian.AppendUint64(append(c.engine.scratchSpace()[:0], op.header...), uint64(op.Len))
	ok = c.postActive(l, wire.ActiveRTS, op.call, len(op.header), payload)
	if ok {
		c.Counts.BytesSent -= sizeField
		c.offer(op, true)
	}
	return ok
}

func (c *Conn) onActiveCredit(h wire.Header) bool {
	if h.A > wire.ReplyLane {
		return c.violation("credit for a lane that does not exist", h)
	}
	l := c.lane(int(h.A))
	messages, bytes := wire.SplitPair(h.B)
	l.credit.Messages = min(l.credit.Messages+int64(messages), wire.MaxCredit)
	l.credit.Bytes = min(l.credit.Bytes+int64(bytes), wire.MaxCredit)
	if !l.queue.empty() {
		c.markBusy(l)
		c.backlog = true
	}
	return true
}

// refundLane notes that a message no longer takes memory here.
func (c *Conn) refundLane(l *lane, size int) {
	l.owed.Messages++
	l.owed.Bytes += int64(size)
	if l.owed.Messages >= wire.LaneMessages/4 || l.owed.Bytes >= wire.LaneBytes/4 {
		c.reply(wire.Header{Kind: wire.ActiveCredit, A: uint64(l.id), B: wire.Pair(int(l.owed.Messages), int(l.owed.Bytes))})
		l.owed = wire.Credits{}
	}
}

// grantLane counts an ActiveCredit frame once the link has taken it, so that a
// peer that does not read cannot make replies pile up.
func (c *Conn) grantLane(h wire.Header) {
	l := c.lane(int(h.A))
	messages, bytes := wire.SplitPair(h.B)
	l.granted.Messages += int64(messages)
	l.granted.Bytes += int64(bytes)
}

// Expect begins op, which receives into buf the reply to the returned call.
func (c *Conn) Expect(op *Op, buf mem.Buffer) (call uint64, err error) {
	if !c.engine.begin(op, Call, c) {
		return 0, c.engine.refusal(op)
	}
	c.lastCall++
	if c.recvErr != nil {
		c.engine.finish(op, c.noMore())
	} else {
		op.state, op.id, op.buf, op.anyPeer = calling, c.lastCall, buf, false
		c.calls.add(op)
	}
	return c.lastCall, nil
}

// onReply drops a reply whose call has been given up or answered.
func (c *Conn) onReply(d *Delivery) {
	op := c.calls.get(d.Call)
	if op == nil {
		c.skip(d)
		return
	}
	c.calls.remove(op)
	c.take(op, d)
	c.skip(d) // If the call is given up, nothing else wants its reply.
}

func (c *Conn) onUnhandled(h wire.Header) bool {
	if h.B == 0 {
		c.noteDropped(fmt.Errorf("%w, and dropped a message", noHandler(h.A)), 0)
	} else if op := c.calls.get(h.B); op != nil {
		c.calls.remove(op)
		c.engine.finish(op, noHandler(h.A))
	}
	return c.engine.goOn()
}
