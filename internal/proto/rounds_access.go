package proto

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has a large put or get go in rounds, on a connection whose mover moves only messages. The
// initiator sets wire.InRounds in its Write or Read frame. The side with the source then waits, as a send
// does after its RTS, for a RoundCTS or a CTS. A put stays the first of initiator.queue until its last
// round is confirmed, so nothing that follows can pass it.

// takesAccess reports whether puts and gets can go in rounds. An RDMA mover does those by itself.
func (r *moverRounds) takesAccess() bool { return r.conn.mover != nil && r.conn.rdma == nil }

// suits reports whether this side's put or get is worth rounds. If so, the error says why it cannot have them.
func (r *moverRounds) suits(op *Op) (bool, error) {
	c, role := r.conn, transport.OpRecv
	if op.Kind == Put {
		role = transport.OpSend
	}
	if !r.takesAccess() || op.want < c.mover.MinSize(role) {
		return false, nil
	}
	return true, r.checkMovable(op)
}

// accessPosted follows the Write or Read frame of an operation that suits rounds, with the error of suits.
func (r *moverRounds) accessPosted(op *Op, refusal error) {
	switch {
	case refusal != nil:
		r.conn.tasks.noteFallback(op, refusal)
	case op.Kind == Put:
		op.inRounds = true
	default:
		r.begin(op)
	}
}

// sourceOf returns the operation that sends the bytes of transfer id. If there is none, over says
// whether there once was.
func (r *moverRounds) sourceOf(id uint64) (op *Op, over bool) {
	c := r.conn
	op, last := c.senderOf(id), c.sender.lastID
	switch id & wire.IDKind {
	case wire.WriteIDs:
		last = wire.WriteIDs | c.initiator.writeFrames
	case wire.ReadIDs:
		last = wire.ReadIDs | c.target.readsSeen
	}
	return op, op == nil && id <= last
}

// onAccessCTS has the rest of a put or of a peer's get go as Data.
func (r *moverRounds) onAccessCTS(h wire.Header) bool {
	c := r.conn
	op, over := r.sourceOf(h.A)
	switch {
	case over:
		return true // It crossed the end of the transfer.
	case op == nil || !op.inRounds || h.B != uint64(op.want):
		return c.violation("a request for bytes that were not offered", h)
	}
	if op.task != nil {
		c.tasks.leave(op)
	}
	op.inRounds, c.backlog = false, true
	if op.Kind == serve {
		c.bulk.add(op)
	}
	return true
}

// accessSent follows the confirmation of the last round of a put or of a peer's get.
func (r *moverRounds) accessSent(op *Op) {
	c := r.conn
	c.tasks.leave(op)
	op.inRounds = false
	if op.Kind == serve {
		c.posted(op)
	}
}
