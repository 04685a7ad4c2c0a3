package proto

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Inbox holds the active messages for one handler, from every peer. One
// goroutine takes them, with Next and Listen.
type Inbox struct {
	// Current is the message that the handler has, if its Conn is not nil. The handler's goroutine may
	// read it with no lock.
	Current Delivery

	// Last is where the latest message came from, and so where to look for the next.
	Last *Conn

	// Owner is for the layer above to find its own state.
	Owner any

	// Fetched is the serial of the latest announced message that Fetch was called for. It needs no lock.
	Fetched atomic.Uint64

	engine   *Engine
	id       int
	closed   bool
	queue    fifo[Delivery]
	listener list[Op]
	serial   uint64
	since    time.Duration // Current was handed to the handler at this time.
	scratch  []byte        // This holds a message that has not had to wait.
}

// Delivery is an active message that has arrived.
type Delivery struct {
	Conn   *Conn
	Call   uint64 // It is 0 if the sender waits for no reply.
	Serial uint64 // This is its place among its Inbox's messages.
	Len    int    // This is the length of the payload.

	frame      []byte
	headerSize int
	id         uint64   // It is 0 unless the payload is still with the sender.
	store      *message // This holds frame, unless the Inbox's scratch does.
	held       []byte   // This is an announced payload that has been fetched for the handler.
}

// Header returns the message's header.
func (d *Delivery) Header() []byte { return d.frame[:d.headerSize:d.headerSize] }

// Announced reports whether the payload did not come with the header.
func (d *Delivery) Announced() bool { return d.id != 0 }

// Payload returns the payload of a message that was not Announced.
func (d *Delivery) Payload() []byte { return d.frame[d.headerSize:len(d.frame):len(d.frame)] }

// OpenInbox starts to keep the messages for a handler id.
func (e *Engine) OpenInbox(id int) (*Inbox, error) {
	e.inboxes = append(e.inboxes, make([]*Inbox, max(id+1-len(e.inboxes), 0))...)
	switch {
	case e.closed != nil:
		return nil, e.closed
	case e.inboxes[id] != nil:
		return nil, errors.New("the id has a handler already")
	}
	e.inboxes[id] = &Inbox{engine: e, id: id, scratch: make([]byte, mem.LineSize)}
	return e.inboxes[id], nil
}

// CloseInbox has later messages for id refused. Those that wait can still be taken.
func (e *Engine) CloseInbox(id int) {
	if in := e.inbox(id); in != nil {
		in.closed, e.inboxes[id] = true, nil
		finished := func(in *Inbox) bool { return in.spent() && in.Current.Conn == nil }
		e.draining = append(slices.DeleteFunc(e.draining, finished), in)
		e.failWaiting(&in.listener, net.ErrClosed)
	}
}

func (e *Engine) inbox(id int) *Inbox {
	if id < len(e.inboxes) {
		return e.inboxes[id]
	}
	return nil
}

// Next ends the Current message, which gives its credit back. It reports
// whether another was waiting, which is then Current.
func (in *Inbox) Next() bool {
	for d := &in.Current; ; {
		if c := d.Conn; c != nil {
			c.skip(d)
			c.refundChannel(c.channel(in.id), len(d.frame))
			d.Conn, d.Serial, d.held = nil, 0, nil
			if d.store != nil {
				d.store.free()
			}
			if c.control.len() > 0 {
				c.pumpSoon()
			}
		}
		if in.queue.len() == 0 {
			return false
		}
		*d = in.queue.pop()
		if d.Conn.closing {
			in.engine.leftoverBytes -= d.cost()
		}
		if d.id == 0 || d.Conn.unfetched[d.id] != nil {
			in.present()
			return true
		}
	}
}

// maxLeftover bounds the memory of the messages that still wait for their handlers after this side has
// closed their connections. Credit does not bound those.
const maxLeftover = 64 << 20

func (d *Delivery) cost() int { return 2*len(d.frame) + 256 }

// pruneInboxes drops c's messages from the inboxes, as this side closes. With keep set, those that have
// arrived whole stay, since their sender counts them as delivered. Past maxLeftover the rest are lost,
// unless no more connections can come.
func (c *Conn) pruneInboxes(keep bool) {
	e, lost := c.engine, 0
	for _, in := range c.inboxes {
		for range in.queue.len() {
			switch d := in.queue.pop(); {
			case d.Conn != c:
				in.queue.push(d)
			case keep && d.id == 0 && lost == 0 && (e.leftoverBytes+d.cost() <= maxLeftover || e.closed != nil):
				e.leftoverBytes += d.cost()
				in.queue.push(d)
			default:
				d.store.free()
				if d.id == 0 {
					lost++
				}
			}
		}
	}
	c.inboxes = nil
	if keep && lost > 0 {
		c.noteDropped(fmt.Errorf("%w: %d of the peer's active messages were dropped, "+
			"since %d MiB from closed endpoints wait for their handlers",
			ErrLimit, lost, maxLeftover>>20), 0)
	}
}

func (in *Inbox) present() {
	in.engine.date(&in.since)
	in.serial++
	in.Current.Serial, in.Last = in.serial, in.Current.Conn
}

// Listen begins op, after a Next that found nothing. It completes when there is
// a Current message, or fails if there will be no more.
func (in *Inbox) Listen(op *Op) {
	// A node at its limit of operations must not lose a handler.
	op.Kind, op.Conn, op.Described, op.place.item = Listen, nil, false, op
	in.engine.pending++
	if in.closed {
		in.engine.finish(op, net.ErrClosed)
	} else {
		op.join(&in.listener, waiting)
	}
}

// TryNext makes the next frame from Last the Current message, if it is a whole
// one for this Inbox. It follows a Next that found nothing, and waits a moment.
func (in *Inbox) TryNext() bool {
	c := in.Last
	if c.peeker == nil || c.backlog || c.recvErr != nil || in.closed {
		return false
	}
	// As much as possible is done before the frame comes, to keep it out of the latency.
	ch, d := c.channel(in.id), &in.Current
	room := int(min(ch.granted.Bytes, int64(len(in.scratch))))
	if ch.granted.Messages < 1 {
		return false
	}
	d.id, d.store, d.frame, d.headerSize, d.Serial = 0, nil, in.scratch, 0, in.serial+1
	in.engine.date(&in.since)
	h, frame := c.peeker.Peek(true)
	id, headerSize := wire.SplitPair(h.A)
	n := len(frame)
	if h.Kind != wire.Active || id != in.id || headerSize > min(n, wire.MaxHeader) || n > room {
		return false
	}
	if mem.IsWords(n) {
		mem.CopyWords(&d.frame[0], &frame[0], n)
	} else {
		mem.Copy(d.frame, frame)
	}
	c.peeker.Skip()
	c.chargeChannel(ch, n)
	in.serial++
	d.Conn, d.Call, d.Len, d.headerSize, d.frame = c, h.B, n-headerSize, headerSize, d.frame[:n]
	c.peeker.PrefetchReply()
	return true
}

func (in *Inbox) hold(frame []byte) []byte {
	if len(frame) > len(in.scratch) {
		in.scratch = make([]byte, min(2*len(frame), wire.MaxEager))
	}
	mem.Copy(in.scratch, frame)
	return in.scratch[:len(frame)]
}

func (c *Conn) chargeChannel(ch *channel, size int) bool {
	c.seen++
	c.Counts.arrived(1, size)
	ch.granted.Messages--
	ch.granted.Bytes -= int64(size)
	return ch.granted.Messages >= 0 && ch.granted.Bytes >= 0
}

func (c *Conn) onActive(h wire.Header, frame []byte) bool {
	id, headerSize := wire.SplitPair(h.A)
	d := Delivery{Conn: c, Call: h.B, Len: len(frame) - headerSize, frame: frame, headerSize: headerSize}
	if id > wire.ReplyChannel || headerSize > wire.MaxHeader || d.Len < 0 || len(frame) > wire.MaxEager ||
		h.Kind == wire.ActiveRTS && d.Len != sizeField {
		return c.violation("a malformed active message", h)
	}
	ch := c.channel(id)
	if !c.chargeChannel(ch, len(frame)) {
		return c.violation(beyondCredit, h)
	}
	if h.Kind == wire.ActiveRTS {
		size := binary.LittleEndian.Uint64(frame[headerSize:])
		if size > wire.MaxMessage {
			return c.violation(overSize, h)
		}
		c.Counts.BytesReceived -= sizeField
		d.id, d.Len = c.lastSeenID+1, int(size)
	}
	in := c.engine.inbox(id)
	wanted := !c.closing && (in != nil || id == wire.ReplyChannel)
	switch {
	case d.id != 0 && wanted:
		c.expectPayload(d.Len)
	case d.id != 0:
		c.lastSeenID++
	}
	switch {
	case c.closing:
		return true
	case in != nil:
		in.add(&d)
		return c.engine.keepPolling()
	case id == wire.ReplyChannel:
		c.onReply(&d)
	case c.engine.closed != nil: // The handlers went with the node, and Closing is about to say so.
		c.discarded++
	case d.id != 0:
		c.queueControl(wire.Header{Kind: wire.Decline, A: d.id, B: uint64(wire.NoHandler)})
	default:
		c.queueControl(wire.Header{Kind: wire.Unhandled, A: uint64(id), B: d.Call})
	}
	c.refundChannel(ch, len(frame))
	return c.engine.keepPolling()
}

// expectPayload keeps track of a payload that has just been announced.
func (c *Conn) expectPayload(size int) {
	m := c.announced(0, size)
	m.active = true
	if c.unfetched == nil {
		c.unfetched = map[uint64]*message{}
	}
	c.unfetched[m.id] = m
}

func (in *Inbox) add(d *Delivery) {
	d.Conn.Named = true
	if in.listener.empty() {
		d.store = newMessage(len(d.frame))
		mem.Copy(d.store.data, d.frame)
		d.frame = d.store.data
		in.queue.push(*d)
		if ch := d.Conn.channel(in.id); ch.inbox != in {
			ch.inbox, d.Conn.inboxes = in, append(slices.DeleteFunc(d.Conn.inboxes, (*Inbox).spent), in)
		}
		return
	}
	d.frame = in.hold(d.frame)
	in.Current = *d
	in.present()
	in.engine.failWaiting(&in.listener, nil)
}

func (in *Inbox) spent() bool { return in.closed && in.queue.len() == 0 }

var errHandled = errors.New("the message's handler has returned")

// Fetch begins op, which receives into buf the payload of the message with that
// serial. An error means that it has not begun.
func (in *Inbox) Fetch(op *Op, serial uint64, buf mem.Buffer) error {
	if d := in.current(serial); d != nil && d.id != 0 {
		in.Fetched.Store(serial)
	}
	return in.FetchToHold(op, serial, buf)
}

// FetchToHold is Fetch on the handler's behalf, for Hold.
func (in *Inbox) FetchToHold(op *Op, serial uint64, buf mem.Buffer) error {
	d := in.current(serial)
	if d == nil {
		return errHandled
	}
	if !in.engine.begin(op, Fetch, d.Conn) {
		return in.engine.beginError(op)
	}
	op.buf, op.anyPeer = buf, false
	d.Conn.take(op, d)
	if d.id != 0 {
		d.Conn.pumpSoon()
	}
	return nil
}

// Require says that the handler of the message with that serial needs the payload. Its send
// then succeeds only if a fetch that begins later does, and otherwise fails for that reason.
func (in *Inbox) Require(serial uint64, otherwise wire.Refusal) {
	d := in.current(serial)
	if d == nil {
		return
	}
	if m := d.Conn.unfetched[d.id]; m != nil && m.receiver == nil {
		m.synchronous, m.refusal = true, otherwise
	}
}

// Hold keeps a payload that has been fetched, for further fetches of the message with that serial.
func (in *Inbox) Hold(serial uint64, payload []byte) {
	if d := in.current(serial); d != nil {
		d.held = payload
	}
}

// HasPayload reports whether a fetch of the message with that serial needs nothing from its sender.
func (in *Inbox) HasPayload(serial uint64) bool {
	d := in.current(serial)
	return d != nil && (d.id == 0 || d.held != nil)
}

// current returns the message with that serial, or nil if its handler has returned.
func (in *Inbox) current(serial uint64) *Delivery {
	if d := &in.Current; d.Conn != nil && d.Serial == serial {
		return d
	}
	return nil
}

// take receives d's payload with op.
func (c *Conn) take(op *Op, d *Delivery) {
	op.describe(c, 0, d.Len)
	switch m := c.unfetched[d.id]; {
	case d.id == 0:
		c.store(op, d.Payload())
		c.finishRecv(op)
	case d.held != nil:
		c.store(op, d.held)
		c.finishRecv(op)
	case m != nil && m.receiver == nil:
		c.match(op, m)
	case c.closing:
		c.engine.finish(op, c.recvErr)
	default:
		c.engine.finish(op, fmt.Errorf("%w: the peer cancelled its send, or the payload was fetched before", ErrInterrupted))
	}
}

// skip ends the time in which d's payload can be asked for. A fetch that has begun goes on.
func (c *Conn) skip(d *Delivery) {
	if d.id == 0 {
		return
	}
	switch m := c.unfetched[d.id]; {
	case m == nil:
	case m.receiver == nil:
		c.discard(m)
	default:
		delete(c.unfetched, d.id)
	}
}
