package proto

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's active messages. The header of each is its index on its side.

const (
	handlerIDs = 3
	forEver    = math.MaxInt
)

// handlerQueue is the handlers of one id. One that was removed takes what waits before the next starts.
type handlerQueue struct {
	inboxes      []*Inbox
	crews        []*crew // in place of inboxes, for concurrentID
	listening    *call
	lackedUntil  int // the clock when the id last had no handler
	removedUntil int // the same, but leaving out the node's close
}

type activeTraffic struct {
	actives []*call
	next    [handlerIDs]int // all before these are handled or passed over
	awaited map[uint64]*call
	owed    []*IncomingCall // the peer's calls, which a handler has yet to answer
	held    []heldReply

	peerQueues []*peerQueue

	channelWindow wire.Credits
}

func (h *host) lacksHandler(id int) bool { return h.handlers[id].lackedUntil == forEver }

func (r *run) setHandler(h *host, id int) {
	l := &h.handlers[id]
	if id == concurrentID {
		service, err := h.engine.OpenService(id, pick(r, 1, 2, 5))
		r.ok(err)
		l.crews = append(l.crews, &crew{Service: service, awake: 1, workers: 1})
	} else {
		in, err := h.engine.OpenInbox(id)
		r.ok(err)
		l.inboxes = append(l.inboxes, in)
	}
	if l.lackedUntil == forEver {
		l.lackedUntil, l.removedUntil = r.clock, r.clock
	}
	r.note(h, "handler", "is set")
}

func (r *run) toggleHandler(s *side) {
	switch h, id := s.host, r.rng.IntN(handlerIDs); {
	case h.closed:
	case h.lacksHandler(id):
		r.setHandler(h, id)
	default:
		r.note(h, "handler", "is removed")
		h.handlers[id].lackedUntil, h.handlers[id].removedUntil = forEver, forEver
		h.engine.CloseHandler(id)
	}
}

func (c *call) mayLackHandler() bool {
	lines := &c.side.peer.host.handlers
	if c.kind == Flush {
		return slices.ContainsFunc(c.side.actives, (*call).mayLackHandler)
	}
	return lines[c.handler].removedUntil >= c.serial
}

// narrowChannels may leave s a few messages' credit, just short of the peer's next grant, since
// no run is long enough to use up a channel's own.
func (r *run) narrowChannels(s *side) {
	s.channelWindow = wire.Credits{Messages: wire.ChannelMessages, Bytes: wire.ChannelBytes}
	if r.oneIn(2) {
		return
	}
	credit, owed := s.channelWindow, wire.Credits{}
	if r.oneIn(3) {
		credit.Messages = 1 + r.rng.Int64N(6)
		owed.Messages = wire.ChannelMessages/4 - credit.Messages
	} else {
		credit.Bytes = int64(s.link.MaxEager) + 1 + r.rng.Int64N(40)
		owed.Bytes = wire.ChannelBytes/4 - credit.Bytes + int64(s.link.MaxEager)
	}
	s.channelWindow = wire.Credits{Messages: credit.Messages + owed.Messages, Bytes: credit.Bytes + owed.Bytes}
	for _, id := range [...]int{0, 1, concurrentID, wire.ReplyChannel} {
		theirs := s.peer.conn.Active.channel(id)
		s.conn.Active.channel(id).credit, theirs.granted, theirs.owed = credit, credit, owed
	}
}

func (r *run) active(s *side) {
	c := r.newOutput(s, Active, body(r.clock, r.size(pick(r, 2000, s.link.MaxEager))))
	header := binary.LittleEndian.AppendUint32(nil, uint32(len(s.actives)))
	c.handler, s.actives = r.rng.IntN(handlerIDs), append(s.actives, c)
	c.after = func() { spoil(header) }
	c.waits = func() bool { return r.waitsForHandler(c) }
	if r.oneIn(2) {
		r.callHandler(c, header)
	} else {
		r.sendActive(c, c.handler, 0, header)
	}
}

func (r *run) sendActive(c *call, channel int, id uint64, header []byte) {
	r.begins(c)
	if buf := r.buffer(c.buf); r.oneIn(2) && c.side.conn.TryActive(channel, id, header, buf) {
		r.fastPath(c, "active", len(c.buf))
	} else {
		r.ok(c.side.conn.Active.Send(c.op, channel, id, header, buf))
	}
}

// deliveries calls f for each of the peer's messages that s keeps for a handler.
func (s *side) deliveries(id int, f func(*Delivery)) {
	for _, w := range s.host.handlers[id].crews {
		w.queuedJobs(s, f)
	}
	for _, in := range s.host.handlers[id].inboxes {
		if in.Current.Conn == s.conn {
			f(&in.Current)
		}
		for i := range in.queue.Len() {
			if d := in.queue.At(i); d.Conn == s.conn {
				f(d)
			}
		}
	}
}

func (s *side) messageOf(d *Delivery) (index int, m *call) {
	index = int(binary.LittleEndian.Uint32(d.Header()))
	return index, s.peer.actives[index]
}

func (s *side) inInbox(m *call) (found bool) {
	look := func(d *Delivery) {
		_, other := s.messageOf(d)
		found = found || other == m
	}
	s.deliveries(m.handler, look)
	for _, job := range s.jobs(m.handler) {
		look(&job.Delivery)
	}
	return found
}

func (r *run) waitsForHandler(c *call) bool {
	peer, behind := c.side.peer, false
	if c.op.state != queued {
		r.note(c, "waits", "for a handler")
		return (c.other == nil || c.other.cancelled) && peer.inInbox(c)
	}
	r.note(c, "waits", "for channel credit")
	peer.deliveries(c.handler, func(*Delivery) { behind = true })
	l := c.side.conn.Active.channel(c.handler)
	return behind && !l.covers(c.side.conn.Active.frameSize(l.queue.First()))
}

func (r *run) handle(s *side) { r.dispatch(s.host, r.rng.IntN(handlerIDs)) }

// dispatch is one turn of a handler's goroutine, and reports whether that was awake.
func (r *run) dispatch(h *host, id int) bool {
	if id == concurrentID {
		return r.work(h)
	}
	l := &h.handlers[id]
	if len(l.inboxes) == 0 || l.listening != nil {
		return false
	}
	in := l.inboxes[0]
	if !in.Next() {
		c := r.newCall(h, nil, Listen, 0)
		c.waits = func() bool { return !in.closed.Load() && in.queue.Len() == 0 }
		c.after = func() {
			l.listening = nil
			if c.err != nil {
				l.inboxes = l.inboxes[1:]
			}
		}
		r.begins(c)
		l.listening = c
		in.Listen(c.op)
		return true
	}
	if d := &in.Current; d.Late() {
		r.awaitCheck(d)
		if !d.Conn.Active.StartLate(in) {
			return r.dispatch(h, id)
		}
	}
	if in.Current.store == nil {
		r.note(h, "fast path", "next")
	}
	r.takeDelivery(&in.Current, id, Ticket{Inbox: in, Serial: in.Current.Serial})
	return true
}

func (r *run) takeDelivery(d *Delivery, id int, t Ticket) {
	s := d.Conn.Owner.(*side)
	var m *call
	if !s.tainted {
		m = r.checkDelivery(s, d, id)
	}
	if d.Call != 0 {
		s.owed = append(s.owed, d.Incoming)
	}
	if r.oneIn(4) {
		r.note(s, "handler", "skips a payload")
	} else {
		r.fetch(t, s, m)
	}
	if r.oneIn(2) {
		r.reply(s)
	}
}

// fetch begins to receive the payload of m, which is in the hands of its handler.
func (r *run) fetch(t Ticket, s *side, m *call) {
	c := r.newCall(s.host, s, Fetch, pick(r, 30, 2000, 2000))
	c.other, c.check = m, func() { r.checkContents(c, m.want) }
	if m != nil {
		m.other = c
	}
	c.again = func() {
		if s.conn.Active.current(t) != nil {
			r.note(s, "handler", "fetches again")
			r.fetch(t, s, m)
		}
	}
	r.begins(c)
	r.ok(s.conn.Active.Fetch(c.op, t, r.buffer(c.buf)))
}

func (r *run) checkDelivery(s *side, d *Delivery, id int) *call {
	from := s.peer
	index, m := s.messageOf(d)
	if index < from.next[id] || m.handler != id || m.tag != d.Call || d.Len != len(m.buf) {
		r.fail(1, "%v comes out of turn, or not as it was sent", m)
	}
	if !d.Announced() && !bytes.Equal(d.Payload(), m.want) {
		r.fail(2, "%v comes with other bytes", m)
	}
	for _, earlier := range from.actives[from.next[id]:index] {
		excused := earlier.failed() || earlier.mayLackHandler() || earlier.mayBeSkipped() || s.closed || s.host.closed
		if earlier.handler == id && !excused {
			r.fail(1, "%v comes ahead of %v", m, earlier)
		}
	}
	if m.twin != nil && m.twin.givenUp && !s.closed {
		r.fail(4, "%v is started, though its caller has given it up", m)
	}
	if m.hadNoEffect() || m.twin != nil && m.twin.hadNoEffect() {
		r.fail(2, "%v is handled, though it failed as having had no effect", m)
	}
	from.next[id], m.handled = index+1, true
	return m
}

// checkActivesArrived requires that the peer has each of these that succeeded, unless its loss was reported.
func (r *run) checkActivesArrived(s *side, actives []*call, why string, guarantee int) {
	for _, c := range actives {
		if c.err != nil || c.handled || c.mayBeSkipped() || s.peer.cut || c.mayLackHandler() && (s.reported || c.tag != 0) {
			continue
		}
		if !s.peer.inInbox(c) {
			r.fail(guarantee, "%s, and %v has not arrived", why, c)
		}
	}
}

// checkChannelsAtRest requires that all of each channel's credit is accounted for.
func (r *run) checkChannelsAtRest(s *side) {
	for id := range handlerIDs {
		mine, theirs := s.conn.Active.channel(id), s.peer.conn.Active.channel(id)
		sum := wire.Credits{Messages: mine.credit.Messages + theirs.owed.Messages,
			Bytes: mine.credit.Bytes + theirs.owed.Bytes}
		s.peer.deliveries(id, func(d *Delivery) { sum.Messages, sum.Bytes = sum.Messages+1, sum.Bytes+int64(len(d.frame)) })
		if sum != s.channelWindow || mine.credit != theirs.granted {
			r.fail(7, "channel %d of %v accounts for %+v of %+v, and has %+v where %+v was granted",
				id, s, sum, s.channelWindow, mine.credit, theirs.granted)
		}
	}
}
