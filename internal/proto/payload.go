package proto

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file lets a handler fetch the payload of its active message, and keeps those that were only announced.

// expectPayload keeps track of a payload that has just been announced.
func (am *ActiveMessages) expectPayload(size int) *message {
	m := am.conn.receiver.announced(0, size)
	m.active = true
	if am.unfetched == nil {
		am.unfetched = map[uint64]*message{}
	}
	am.unfetched[m.id] = m
	return m
}

// payload returns the announced payload with that id, or nil if nothing can fetch it.
func (am *ActiveMessages) payload(id uint64) *message { return am.unfetched[id] }

// abandoned reports whether m is a payload that nothing can ask for again.
func (am *ActiveMessages) abandoned(m *message) bool { return m.active && am.unfetched[m.id] != m }

func (am *ActiveMessages) forgetPayload(id uint64) { delete(am.unfetched, id) }

// dropPayloads frees every announced payload, as this side closes.
func (am *ActiveMessages) dropPayloads() {
	for _, m := range am.unfetched {
		am.conn.receiver.release(m)
	}
}

var errReturned = errors.New("the message's handler has returned")

// Ticket names one message of an Inbox, or a Job. That came on the connection that it is used with.
type Ticket struct {
	Inbox  *Inbox
	Serial uint64
	Job    *Job
}

// Fetch begins op, which receives the message's payload into buf. An error means that it has not begun.
func (am *ActiveMessages) Fetch(op *Op, t Ticket, buf mem.Buffer) error {
	if d := am.current(t); d != nil && d.id != 0 && t.Job == nil {
		t.Inbox.Fetched.Store(t.Serial)
	}
	return am.FetchToHold(op, t, buf)
}

// FetchToHold is Fetch on the handler's behalf, for Hold.
func (am *ActiveMessages) FetchToHold(op *Op, t Ticket, buf mem.Buffer) error {
	c := am.conn
	d := am.current(t)
	if d == nil {
		return errReturned
	}
	if !c.begin(op, Fetch) {
		return c.beginError(op)
	}
	op.buf = buf
	am.take(op, d)
	if d.id != 0 {
		c.pumpSoon()
	}
	return nil
}

// Require says that the message's handler needs the payload. Its send then succeeds
// only if a fetch that begins later does, and otherwise fails for that reason.
func (am *ActiveMessages) Require(t Ticket, otherwise wire.Refusal) {
	d := am.current(t)
	if d == nil {
		return
	}
	if m := am.unfetched[d.id]; m != nil && m.receiver == nil {
		m.synchronous, m.refusal = true, otherwise
	}
}

// Hold keeps a payload that has been fetched, for further fetches of the message.
func (am *ActiveMessages) Hold(t Ticket, payload []byte) {
	if d := am.current(t); d != nil {
		d.held = payload
	}
}

// HasPayload reports whether a fetch of the message needs nothing from its sender.
func (am *ActiveMessages) HasPayload(t Ticket) bool {
	d := am.current(t)
	return d != nil && (d.id == 0 || d.held != nil)
}

// current returns the message, or nil if its handler has returned.
func (am *ActiveMessages) current(t Ticket) *Delivery {
	switch in := t.Inbox; {
	case t.Job != nil && !t.Job.finished:
		return &t.Job.Delivery
	case t.Job == nil && am.channel(in.id).serving == in && in.Current.Serial == t.Serial:
		return &in.Current
	}
	return nil
}

// take receives d's payload with op.
func (am *ActiveMessages) take(op *Op, d *Delivery) {
	c := am.conn
	op.describe(c, 0, d.Len)
	switch m := am.unfetched[d.id]; {
	case d.id == 0:
		c.store(op, d.Payload())
		c.finishRecv(op)
	case d.held != nil:
		c.store(op, d.held)
		c.finishRecv(op)
	case m != nil && m.receiver == nil:
		c.receiver.match(op, m)
	case c.closing:
		c.finish(op, c.recvErr)
	default:
		c.finish(op, fmt.Errorf("%w: the peer cancelled its send, or the payload was fetched before", ErrInterrupted))
	}
}

// skip ends the time in which d's payload can be asked for. A fetch that has begun goes on.
func (am *ActiveMessages) skip(d *Delivery) {
	if d.id == 0 {
		return
	}
	switch m := am.unfetched[d.id]; {
	case m == nil:
	case m.receiver == nil:
		am.conn.receiver.discard(m)
	default:
		delete(am.unfetched, d.id)
	}
}
