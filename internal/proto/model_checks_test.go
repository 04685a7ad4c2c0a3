package proto

import (
	"slices"

	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's checks that span every kind of traffic: at each step, at
// a flush, at rest, and at the end.

// output is what a side has begun to send by some time.
type output struct {
	sends, actives []*call
	changes        []*change
	written, clock int
}

func (r *run) outputOf(s *side) output {
	return output{s.sends, s.actives, s.changes, s.sentBytes(), r.clock}
}

func (r *run) flush(s *side) {
	before, c := r.outputOf(s), r.newCall(s.host, s, Flush, 0)
	var only *Remote
	c.held = pick(r, nil, nil, r.attachment(s, 0))
	if c.held != nil {
		only, c.area = c.held.Remote, c.held.area
	}
	c.check = func() {
		r.checkArrived(s, before, c.held, "a flush has completed", 3)
		r.checkNoStrays(s, before.changes)
	}
	c.after = func() { s.reported = s.reported || reportsDrop(c.err) }
	c.waits = func() bool {
		return slices.ContainsFunc(s.host.open, func(o *call) bool { return o.side == s && o.gives() && o.serial < c.serial })
	}
	r.begins(c)
	r.ok(s.conn.Flush(c.op, only))
}

// checkArrived requires that the peer has all of an output that has not failed. With an
// attachment, only what was dropped for that one must have been reported.
func (r *run) checkArrived(s *side, o output, only *attachment, why string, guarantee int) {
	r.checkMessagesArrived(s, o.sends, why, guarantee)
	strict := func(t *attachment) bool { return t == only || only == nil && !s.reported }
	r.checkLanded(s, o.changes, strict, why, guarantee)
	if only == nil {
		r.checkActivesArrived(s, o.actives, why, guarantee)
	}
	if !s.peer.closed && s.peer.arrivedBytes() < o.written {
		r.fail(guarantee, "%s, and %v has %d of %d bytes", why, s.peer, s.peer.arrivedBytes(), o.written)
	}
	for _, a := range s.asked {
		for _, c := range a.adds {
			c.flushed = c.flushed || c.side == s && c.serial <= o.clock && !a.closed
		}
	}
}

// checkEnd runs when a connection has ended at s.
func (r *run) checkEnd(s *side) {
	if s.conn.fault != nil {
		r.note(s, "side", "is accused")
		if !s.tainted {
			r.fail(4, "%v accuses a peer that kept the rules: %v", s, s.conn.fault)
		}
	}
	switch err := s.conn.Undelivered(); {
	case s.tainted || s.cut:
	case !s.closed && !s.peer.closed:
		r.fail(4, "%v has ended, and neither side asked for that", s)
	case err == nil:
		r.note(s, "side", "ends with all handed over")
		r.checkArrived(s, r.outputOf(s), nil, "the close reports no loss", 5)
	case s.peer.closed || reportsDrop(err):
		r.note(s, "side", "ends undelivered")
	default:
		r.fail(5, "the close of %v fails, though its peer took everything: %v", s, err)
	}
}

// checkBounds requires, at every step, that s keeps no more for its peer than it has granted.
func (r *run) checkBounds(s *side) {
	c, window := s.conn, s.host.engine.Window()
	messages, size := s.stored()
	if messages+c.credit.granted.Messages+c.credit.owed.Messages > window.Messages ||
		size+c.credit.granted.Bytes+c.credit.owed.Bytes > window.Bytes ||
		messages+min(c.credit.owed.Messages, 0) > window.Messages || size > window.Bytes {
		r.fail(7, "%v stores %d messages of %d bytes, has granted %+v and owes %+v, with a window of %+v",
			s, messages, size, c.credit.granted, c.credit.owed, window)
	}
	st := &c.Stream
	if st.held+st.granted+st.owed > s.peer.streamWindow || st.granted < 0 || st.chunks.Len() > st.held/chunkSize+2 {
		r.fail(7, "%v holds %d bytes of the stream in %d chunks, has granted %d and owes %d",
			s, st.held, st.chunks.Len(), st.granted, st.owed)
	}
	if c.initiator.openReads > 2*wire.MaxReads || c.initiator.readsByID.count > wire.MaxReads ||
		c.target.answers+c.target.serves.count > 2*wire.MaxReads {
		r.fail(7, "%v has asked %d times, and owes %d answers",
			s, c.initiator.openReads, c.target.answers+c.target.serves.count)
	}
}

// requestStatus takes a snapshot, which must list each call that is pending, and give it a reason.
func (r *run) requestStatus(s *side) {
	r.note(s, "side", "asks for status")
	s.conn.Status.Request()
	r.observe(s.host)
	waits, unlisted := s.conn.Waits(r.oneIn(2))
	loose, _ := s.host.engine.Waits()
	pending, receives := s.claimsWaiting(), 0
	for _, c := range s.host.open {
		if c.side == s && c.op.state != settling { // Its request stands for a call that waits only for that.
			pending++
		}
		if c.side == s && (c.kind == Claim || c.takes() && c.op.state != settling && (c.kind == Recv || c.op.Described)) {
			receives++
		}
	}
	if s.closed && !s.gone {
		pending++
	}
	unexplained := func(w Wait) bool { return w.What == "" || w.Why == "" }
	if len(waits)+unlisted != pending || slices.ContainsFunc(append(loose, waits...), unexplained) {
		r.fail(9, "%v has %d calls pending, and lists %+v and %d more", s, pending, waits, unlisted)
	}
	messages, size := s.stored()
	d := s.conn.Depths()
	if d.Receives != receives || int64(d.Unmatched) != messages || int64(d.UnmatchedBytes) != size ||
		d.Sends < 0 || s.gone && d.Sends != 0 {
		r.fail(9, "%v has %d receives and %d messages of %d bytes, and reports %+v", s, receives, messages, size, d)
	}
}

// rest lets the network fall quiet, and then requires a reason for everything that is pending.
func (r *run) rest(*side) {
	r.settle()
	for _, h := range r.hosts {
		for _, c := range h.open {
			if !h.stopped {
				r.checkPending(c)
			}
		}
	}
	for _, s := range r.sides {
		if !s.host.stopped && !s.peer.host.stopped {
			r.checkSideAtRest(s)
		}
	}
}

func (r *run) checkPending(c *call) {
	switch s := c.side; {
	case c.op.state == settling && c.twin.op != nil: // Its request is checked by itself.
	case c.kind == Listen && c.waits(): // Handlers take what has arrived, also after their node has closed.
	case s == nil && c.host.closed, s != nil && (s.gone || s.closed && !c.gives() && c.kind != Flush && c.kind != Fence):
		r.fail(4, "%v outlasts its connection or its node", c)
	case s != nil && s.tainted:
	case s != nil && s.peer.host.stopped:
		r.note(c, "waits", "for a stopped peer")
	case c.waits == nil || !c.waits():
		r.fail(8, "%v hangs in state %d, with nothing to wait for", c, c.op.state)
	}
}

func (r *run) checkSideAtRest(s *side) {
	c, theirs := s.conn, s.peer.conn
	if s.peer.lawless && !s.gone {
		r.fail(10, "%v still listens to a peer that has broken the protocol", s)
	}
	if s.tainted {
		return
	}
	toHandOver := func(o *call) bool { return o.side == s && o.gives() }
	if !s.gone && (s.peer.gone || s.closed && !slices.ContainsFunc(s.host.open, toHandOver)) {
		r.fail(4, "%v has not ended, and has nothing to hand over", s)
	}
	if !s.peer.closed {
		r.checkMessagesAtRest(s)
		if got := s.peer.arrivedBytes(); got > s.sentBytes() || got < s.sentBytes() && !s.cut {
			r.fail(2, "%v has reported %d bytes as written, and %d have arrived", s, s.sentBytes(), got)
		}
	}
	if !s.healthy() {
		return
	}
	if _, open := c.Status.Unanswered(); open {
		r.fail(7, "%v has no answer to its StatusRequest", s)
	}
	r.checkLanded(s, s.changes, nil, "all is at rest", 7)
	r.checkChannelsAtRest(s)
	r.checkCallsAtRest(s)
	messages, size := s.peer.stored()
	sum := wire.Credits{
		Messages: messages + c.credit.left.Messages + theirs.credit.owed.Messages,
		Bytes:    size + c.credit.left.Bytes + theirs.credit.owed.Bytes,
	}
	if sum != s.peer.host.engine.Window() ||
		c.Stream.credit+theirs.Stream.held+theirs.Stream.owed != s.streamWindow {
		r.fail(7, "%v accounts for %+v of its credit, and has %d for the stream", s, sum, c.Stream.credit)
	}
	if c.initiator.openReads != 0 || c.initiator.openSpans != 0 || c.target.answers != 0 || c.target.serves.count != 0 ||
		c.target.servedSpans != 0 || c.target.confirms != 0 || c.target.landing.id != 0 ||
		len(c.initiator.remotes) != len(theirs.target.grants) || c.control.Len() != 0 || c.receiver.incoming.count != 0 ||
		!c.rounds.waiting.Empty() || !c.native.ops.Empty() || c.native.cancelledAtomics != 0 {
		r.fail(7, "%v is at rest with %+v as initiator, %+v as target and %+v for its mover",
			s, c.initiator, &c.target, []any{c.tasks, c.rounds, c.native})
	}
}

// checkCounts requires that a connection tells by which ways its traffic went.
func (r *run) checkCounts(s *side) {
	got := s.conn.Counts
	if got.Mover.Transfers > 0 {
		r.note(s, "mover", "moved a message")
	}
	if got.Mover.Native > 0 {
		r.note(s, "mover", "made an access")
	}
	want := s.counts
	if got.Eager != want.Eager || got.Rendezvous != want.Rendezvous ||
		got.Throttled != want.Throttled || got.Active != want.Active ||
		got.Served+got.Mover.Native > s.accesses ||
		s.mover == nil && (got.Served != s.accesses || got.Mover.Transfers != 0) {
		r.fail(9, "%v counts %+v, and sent %+v and %d accesses", s, got, want, s.accesses)
	}
}

// checkNothingLeft runs when a node has closed and its handlers have returned.
func (r *run) checkNothingLeft(h *host) {
	e := &h.engine
	if len(h.open) > 0 || e.pending != 0 || e.leftoverBytes != 0 || e.Reserve.Load() != h.reserve ||
		len(e.regions) != 0 || !e.armedRegions.Empty() || !e.unexpected.order.Empty() {
		r.fail(10, "%v is left with the calls %v, %d pending and %d leftover bytes, "+
			"or with regions or messages", h, h.open, e.pending, e.leftoverBytes)
	}
	for _, s := range h.sides {
		c := s.conn
		if !s.gone || len(c.matcher.byID) != 0 || len(c.Active.unfetched) != 0 ||
			c.receiver.matched != 0 || !c.receiver.arriving.Empty() ||
			len(c.target.grants) != 0 || c.target.serves.count != 0 || c.inPlaceSends.Len() != 0 ||
			c.Stream.chunks.Len() != 0 || c.unfinishedWork() != 0 || c.target.landing.id != 0 {
			r.fail(10, "%v has not ended, or still holds memory", s)
		}
	}
	for _, c := range h.calls {
		if !filled(c.memory, poison) {
			r.fail(2, "%v was written after it had completed", c)
		}
	}
}
