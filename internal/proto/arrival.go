package proto

import (
	"encoding/binary"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file takes in the frame of an active message, and finds it its handler's queue or its call.

func (c *Conn) chargeChannel(ch *channel, size int) bool {
	c.seen++
	c.Counts.arrived(1, size)
	ch.granted.Messages--
	ch.granted.Bytes -= int64(size)
	return ch.granted.Messages >= 0 && ch.granted.Bytes >= 0
}

func (am *ActiveMessages) onActive(h wire.Header, frame []byte) bool {
	c := am.conn
	id, headerSize, left := wire.SplitActiveWord(h.A)
	d := Delivery{Conn: c, Len: len(frame) - headerSize, frame: frame, headerSize: headerSize}
	d.Call, d.sent = wire.SplitCallWord(h.B)
	if id > wire.ReplyChannel || headerSize > wire.MaxHeader || d.Len < 0 || len(frame) > wire.MaxEager ||
		h.Kind == wire.ActiveRTS && d.Len != sizeField {
		return c.violation("a malformed active message", h)
	}
	ch := am.channel(id)
	if !c.chargeChannel(ch, len(frame)) {
		return c.violation(beyondCredit, h)
	}
	if id != wire.ReplyChannel && am.open.Get(d.Call) != nil {
		return c.violation("a call whose number is in use", h)
	}
	if h.Kind == wire.ActiveRTS {
		size := binary.LittleEndian.Uint64(frame[headerSize:])
		if size > wire.MaxMessage {
			return c.violation(overSize, h)
		}
		c.Counts.BytesReceived -= sizeField
		d.id, d.Len = c.receiver.nextID(), int(size)
	}
	if id == wire.ReplyChannel && !c.closing {
		if d.id != 0 {
			am.expectPayload(d.Len).refusal = wire.Abandoned
		}
		am.onReply(&d)
		am.refund(ch, len(frame))
		return am.calls.count > 0 || c.keepPolling() // Other callers wait for the frames behind this one.
	}
	why, refused := am.refusal()
	refused = refused && d.Call != 0
	if d.Call != 0 && !c.closing && !refused {
		d.arrived = c.engine.Clock.Now()
		if am.isLate(&d, left) {
			d.check = am.requestCheck()
		}
	}
	if !c.closing && !refused && am.queue(ch, d, left) {
		if d.id != 0 {
			am.expectPayload(d.Len)
		}
		if d.Call != 0 {
			am.callWeight += len(frame)
		}
		if ch.peer != nil || left > 0 {
			c.Want = nil // The poll goes on past frames of any kind, since the one that cancels a call may follow.
		}
		// Without a fast path, the handler gains nothing from frames that stay in the link. And if it has many at
		// once, its replies can leave together.
		return c.peeker == nil || c.keepPolling()
	}
	if d.id != 0 {
		c.receiver.takeID()
	}
	switch {
	case c.closing:
		return true
	case refused:
		am.refuse(&d, id, why)
	case c.engine.closeErr() != nil: // The handlers went with the node, and Closing is about to say so.
		c.discarded++
	case d.id != 0:
		c.queueControl(wire.Header{Kind: wire.Decline, A: d.id, B: uint64(wire.NoHandler)})
	default:
		c.queueControl(wire.Header{Kind: wire.Unhandled, A: uint64(id), B: d.Call})
	}
	am.refund(ch, len(frame))
	return c.keepPolling()
}

// refuse answers a call that has just arrived, and that no handler is to get.
func (am *ActiveMessages) refuse(d *Delivery, id int, why wire.CallFailure) {
	c := am.conn
	am.queueFailure(d.Call, why, 0)
	if d.id != 0 {
		c.queueControl(wire.Header{Kind: wire.Decline, A: d.id, B: uint64(wire.Unwanted)})
	}
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	if h := c.engine.handler(id); h != nil {
		h.counts.NotStarted.Add(1)
	}
}

// tryOpenCall opens the call of a frame that a handler takes straight from the link, unless onActive is needed.
func (am *ActiveMessages) tryOpenCall(d *Delivery, id int, left time.Duration) bool {
	if _, refused := am.refusal(); refused || am.open.Get(d.Call) != nil {
		return false
	}
	d.arrived = am.conn.engine.Clock.Now()
	if am.isLate(d, left) {
		return false
	}
	am.openCall(am.newCall(), d, id, left)
	d.Incoming.started = true
	return true
}

// queue gives a copy of d to the handler for ch's id, and reports whether there is one.
func (am *ActiveMessages) queue(ch *channel, d Delivery, left time.Duration) bool {
	// The engine's lock is not held across the copy, so that is made for the kind of handler that the id had last.
	for concurrent := ch.peer != nil; ; concurrent = !concurrent {
		if queued, exists := am.queueAs(concurrent, ch, d, left); queued || !exists {
			return queued
		}
	}
}

// queueAs is queue for one kind of handler. It reports whether it has queued d, and whether the id has any handler.
func (am *ActiveMessages) queueAs(concurrent bool, ch *channel, d Delivery, left time.Duration) (queued, exists bool) {
	c := am.conn
	var job *Job
	if concurrent {
		job = newJob(&d)
	} else {
		d.store = newMessage(len(d.frame))
		mem.Copy(d.store.data, d.frame)
		d.frame = d.store.data
	}

	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	switch to := c.engine.handler(ch.id); {
	case to != nil && to.service != nil && concurrent:
		if d.Call != 0 {
			am.openCall(&job.Context, &job.Delivery, ch.id, left)
		}
		am.queueJob(to.service, ch, job)
	case to != nil && to.inbox != nil && !concurrent:
		if d.Call != 0 {
			am.openCall(am.newCall(), &d, ch.id, left)
		}
		ch.peer = nil
		am.queueDelivery(to.inbox, ch, &d)
	default:
		if d.store != nil {
			d.store.free()
		}
		return false, to != nil && (to.service != nil || to.inbox != nil)
	}
	c.Named = true
	am.unhandled++
	return true, true
}
