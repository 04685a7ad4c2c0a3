package proto

import (
	"encoding/binary"
	"fmt"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// ActiveMessages sends and receives a connection's active messages. A large one is announced with an
// ActiveRTS, and its payload then moves as a tagged message's does.
type ActiveMessages struct {
	channels []*channel // These are indexed by handler id, and each is nil until it is used.
	replies  *channel
	busy     container.FIFO[*channel] // These channels may have something to post.

	// These are for this side's calls.
	calls        byID
	lastCall     uint64
	spare        container.FreeList[Op] // These are for their requests.
	peerDraining bool

	// These are for the peer's messages and calls.
	inboxes        []*Inbox     // Its messages may be waiting in these.
	peerQueues     []*peerQueue // They may be waiting in these too.
	unhandled      int          // A handler has this many of them, or is yet to get them.
	open           container.Numbered[IncomingCall]
	slab           []IncomingCall
	errorTexts     container.FIFO[[]byte] // These are the payloads of the CallFailed frames in Conn.control.
	drainAnnounced bool
	checks         callChecks

	// lookForCancels last polled when Counts.Received was lookedAt. Since then, cancels and the bytes of calls
	// have come with this weight.
	lookedAt   uint64
	callWeight int

	// unfetched has the announced payloads that a handler may still fetch, or is fetching.
	unfetched map[uint64]*message

	conn *Conn
}

// channel is the send queue and the credit of one handler id, in both directions. Replies have their own.
type channel struct {
	id      int
	queue   container.List[Op]
	busy    bool
	inbox   *Inbox       // This is the last Inbox in which a message has had to wait.
	peer    *peerQueue   // It is nil unless the last message that had to wait was for a Service.
	serving *Inbox       // This Inbox's Current message came on the channel. It is nil between messages.
	credit  wire.Credits // This side may still send this much.
	granted wire.Credits // The peer may still send this much.
	owed    wire.Credits
}

// sizeField is the length of the payload's size, which follows the header in an ActiveRTS.
const sizeField = 8

func (am *ActiveMessages) channel(id int) *channel {
	if id < len(am.channels) && am.channels[id] != nil {
		return am.channels[id]
	}
	return am.channelSlow(id)
}

func (am *ActiveMessages) channelSlow(id int) *channel {
	slot := &am.replies
	if id != wire.ReplyChannel {
		am.channels = append(am.channels, make([]*channel, max(id+1-len(am.channels), 0))...)
		slot = &am.channels[id]
	}
	if *slot == nil {
		window := wire.Credits{Messages: wire.ChannelMessages, Bytes: wire.ChannelBytes}
		*slot = &channel{id: id, credit: window, granted: window}
	}
	return *slot
}

func noHandler(id uint64) error {
	return fmt.Errorf("%w: the peer has none for id %d", ErrNoHandler, id)
}

// TryActive sends an active message whole, if that can be done at once. The id is a handler's, or
// wire.ReplyChannel. The call is the one that a reply answers, and else is 0.
func (c *Conn) TryActive(id int, call uint64, header []byte, buf mem.Buffer) bool {
	return c.tryActive(id, call, 0, header, buf)
}

// tryActive is TryActive that also sends the request of a call, which has a wire.CallWord and a wire.TimeLeft.
func (c *Conn) tryActive(id int, call, timeLeft uint64, header []byte, buf mem.Buffer) bool {
	ch, size := c.Active.channel(id), len(header)+buf.Len()
	if uint(size) > uint(c.Caps.MaxEager) || c.sendErr != nil || !ch.queue.Empty() || !ch.covers(size) {
		return false
	}
	if c.Active.peerDraining && id != wire.ReplyChannel {
		return false
	}
	frame := header
	switch {
	case len(header) == 0 && buf.IsFlat():
		frame = buf.Flat()
	case buf.OnDevice():
		return false
	case buf.Len() > 0:
		frame = c.scratch.join(header, buf)
	}
	h := wire.Header{Kind: wire.Active, A: wire.ActiveWord(id, len(header)) | timeLeft, B: call}
	if r := c.Link.Post(h, frame); r != transport.Sent && !c.notePost(r) {
		return false
	}
	c.spend(ch, size)
	if id == wire.ReplyChannel {
		c.Active.replyPosted(call)
	}
	return true
}

// Send begins op as an active message, with the arguments of TryActive. An error means that it has
// not begun.
func (am *ActiveMessages) Send(op *Op, id int, call uint64, header []byte, buf mem.Buffer) error {
	if uint64(buf.Len()) > wire.MaxMessage {
		return tooLarge(buf)
	}
	am.lookForCredit(id, len(header), buf.Len())
	return am.send(op, id, call, header, buf)
}

// lookForCredit polls if a message would wait for credit. A goroutine that only sends has not seen what came back.
func (am *ActiveMessages) lookForCredit(id, headerSize, size int) {
	if ch := am.channel(id); ch.queue.Empty() && !ch.covers(am.frameSizeOf(headerSize, size)) {
		am.conn.catchUp()
	}
}

func (am *ActiveMessages) send(op *Op, id int, call uint64, header []byte, buf mem.Buffer) error {
	c, ch := am.conn, am.channel(id)
	kind := Active
	if id == wire.ReplyChannel {
		kind = Reply
	}
	if !c.begin(op, kind) {
		return c.beginError(op)
	}
	op.describe(c, 0, buf.Len())
	op.buf, op.moved, op.cursor, op.header, op.call = buf, 0, mem.Cursor{}, header, call
	op.channel = ch
	if am.peerDraining && kind == Active && !c.closing {
		op.state = queued
		c.retire(op, ErrShutdown)
		return nil
	}
	am.markBusy(ch)
	c.enqueue(op, &ch.queue)
	return nil
}

func (am *ActiveMessages) markBusy(ch *channel) {
	if !ch.busy {
		ch.busy = true
		am.busy.Push(ch)
	}
}

func (ch *channel) covers(size int) bool {
	return ch.credit.Messages > 0 && ch.credit.Bytes >= int64(size)
}

func (am *ActiveMessages) goesWhole(op *Op) bool {
	return len(op.header)+op.Len <= am.conn.Caps.MaxEager
}

func (am *ActiveMessages) frameSize(op *Op) int { return am.frameSizeOf(len(op.header), op.Len) }

func (am *ActiveMessages) frameSizeOf(header, payload int) int {
	if header+payload <= am.conn.Caps.MaxEager {
		return header + payload
	}
	return header + sizeField
}

func (am *ActiveMessages) post(ch *channel, kind wire.Kind, call uint64, headerSize int, payload []byte) bool {
	c := am.conn
	h := wire.Header{Kind: kind, A: wire.ActiveWord(ch.id, headerSize), B: call}
	if call != 0 && ch.id != wire.ReplyChannel {
		timeLeft, sent := am.timesOf(am.calls.get(call))
		h.A, h.B = h.A|timeLeft, wire.CallWord(call, sent)
	}
	if !c.post(h, payload) {
		return false
	}
	c.spend(ch, len(payload))
	if call != 0 {
		am.callPosted(ch.id, call)
	}
	return true
}

func (c *Conn) spend(ch *channel, size int) {
	ch.credit.Messages--
	ch.credit.Bytes -= int64(size)
	c.Counts.Active++
	c.Counts.BytesSent += uint64(size)
}

// fill posts one message of each channel in turn.
func (am *ActiveMessages) fill() bool {
	for bytes, frames := 0, 0; am.busy.Len() > 0; frames++ {
		ch := am.busy.Peek()
		op := ch.queue.First()
		if op == nil || !ch.covers(am.frameSize(op)) {
			am.busy.Pop().busy = false
			continue
		}
		bytes += am.frameSize(op)
		if bytes > pumpBytes || frames >= pumpMessages || !am.postQueued(ch, op) {
			return false
		}
		am.busy.Push(am.busy.Pop())
	}
	return true
}

func (am *ActiveMessages) postQueued(ch *channel, op *Op) (ok bool) {
	c := am.conn
	if am.goesWhole(op) {
		buf := op.buf
		if buf.OnDevice() {
			p, here := c.whole(op)
			buf = mem.Bytes(p)
			if !here {
				return false
			}
		}
		ok = am.post(ch, wire.Active, op.call, len(op.header), c.scratch.join(op.header, buf))
		if ok {
			c.retire(op, nil)
		}
		return ok
	}
	payload := c.scratch.space(am.frameSize(op))[:0]
	payload = append(payload, op.header...)
	payload = binary.LittleEndian.AppendUint64(payload, uint64(op.Len))
	ok = am.post(ch, wire.ActiveRTS, op.call, len(op.header), payload)
	if ok {
		c.Counts.BytesSent -= sizeField
		c.sender.awaitCTS(op, true)
	}
	return ok
}

func (am *ActiveMessages) onCredit(h wire.Header) bool {
	c := am.conn
	if h.A > wire.ReplyChannel {
		return c.violation("credit for a channel that does not exist", h)
	}
	ch := am.channel(int(h.A))
	messages, bytes := wire.SplitPair(h.B)
	ch.credit.Messages = min(ch.credit.Messages+int64(messages), wire.MaxCredit)
	ch.credit.Bytes = min(ch.credit.Bytes+int64(bytes), wire.MaxCredit)
	if !ch.queue.Empty() {
		am.markBusy(ch)
		c.backlog = true
	}
	return true
}

// refund notes that a message no longer takes memory here.
func (am *ActiveMessages) refund(ch *channel, size int) {
	ch.owed.Messages++
	ch.owed.Bytes += int64(size)
	if ch.owed.Messages >= wire.ChannelMessages/4 || ch.owed.Bytes >= wire.ChannelBytes/4 {
		owed := wire.Pair(int(ch.owed.Messages), int(ch.owed.Bytes))
		am.conn.queueControl(wire.Header{Kind: wire.ActiveCredit, A: uint64(ch.id), B: owed})
		ch.owed = wire.Credits{}
	}
}

// creditPosted counts an ActiveCredit frame once the link has taken it, so that a peer that does not read
// cannot make replies pile up.
func (am *ActiveMessages) creditPosted(h wire.Header) {
	ch := am.channel(int(h.A))
	messages, bytes := wire.SplitPair(h.B)
	ch.granted.Messages += int64(messages)
	ch.granted.Bytes += int64(bytes)
}
