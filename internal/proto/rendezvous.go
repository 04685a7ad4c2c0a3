package proto

import (
	"fmt"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the receiver's side of a rendezvous, from the match until the last byte.
// giveback.go has what happens if the receive is cancelled in between.

// receiver brings the bytes of a message to the receive or fetch that has matched it.
type receiver struct {
	matched  int                     // This many receives have a message, and not yet its bytes.
	lastID   uint64                  // This is the id of the peer's latest message that has one.
	incoming byID                    // These receives and stand-ins wait for bytes.
	arriving container.List[message] // These are the messages of incoming, in order of arrival.

	conn *Conn
}

// rendezvous is the state of a message that was announced. The message outlives any one
// receive that matches it.
type rendezvous struct {
	// active is set for the payload of an active message or a reply. It is in
	// ActiveMessages.unfetched until its handler returns, and never in the queues of tagged messages.
	active bool

	// synchronous is set if the send must not complete until a receive has.
	synchronous bool

	// reserved is set while the message's size is taken out of Engine.Reserve. The send then
	// completes when its last byte has left. Otherwise it waits for a ReceiveAck frame.
	reserved bool

	// passed is set once a later message has gone to a receive that matches this one too.
	passed bool

	place    container.Node[message] // This is its place in receiver.arriving.
	receiver *Op                     // This receive has matched the message, if any has.
	standIn  *Op                     // This took the place of a cancelled receive in receiver.incoming.
	kept     []byte                  // This is the stand-in's buffer.
	restarts int                     // The sender has been asked to begin again this many times.

	refusal wire.Refusal // The sender is told this if no handler fetches the payload.
}

// nextID returns the id that the peer's next message takes, if it is of a kind that has one.
func (r *receiver) nextID() uint64 { return r.lastID + 1 }

// takeID gives out nextID.
func (r *receiver) takeID() uint64 {
	r.lastID++
	return r.lastID
}

// announced returns the message that a frame has just announced.
func (r *receiver) announced(tag uint64, size int) *message {
	r.lastID++
	m := r.conn.matcher.newArrival(tag, size, nil, r.lastID)
	m.announced = true
	return m
}

// match gives op a message that is in no queue, and whose credit has been refunded.
func (r *receiver) match(op *Op, m *message) {
	c := r.conn
	op.describe(c, m.tag, m.size)
	switch {
	case op.Kind == Claim:
		c.credit.chargeAgain(len(m.data))
		c.matcher.answerClaim(op, m)
	case m.standIn != nil:
		r.pair(op, m)
		r.awaitStandIn(op, m.standIn)
	case m.announced:
		r.beginRendezvous(op, m)
	default:
		whole := m.bytes()
		c.engine.unreserve(m) // The copy may fault.
		c.store(op, whole)
		if m.id != 0 && !m.active {
			c.queueControl(wire.Header{Kind: wire.CTS, A: m.id})
		}
		r.consume(op, m)
	}
}

func (r *receiver) awaitStandIn(op, s *Op) {
	if s.state == suspended {
		if r.adopt(op, s) {
			return
		}
		r.askForRestart(s)
	}
	op.state = behindStandIn
}

func (r *receiver) pair(op *Op, m *message) {
	op.message, m.receiver = m, op
	r.matched++
}

func (r *receiver) unpair(op *Op) {
	op.message.receiver = nil
	op.message = nil
	r.matched--
}

// beginRendezvous asks for as much of an announced message as the receive holds.
func (r *receiver) beginRendezvous(op *Op, m *message) {
	c := r.conn
	if c.recvErr != nil {
		// The message has kept its place, so that a later one is not taken for it.
		r.release(m)
		c.finish(op, r.cutShort(op))
		return
	}
	op.want = min(m.size, op.buf.Len())
	if op.want == 0 {
		c.queueControl(wire.Header{Kind: wire.CTS, A: m.id})
		r.consume(op, m)
		return
	}
	r.pair(op, m)
	c.engine.reserve(op, m)
	op.state, op.id, op.moved, op.cursor = receiving, m.id, 0, mem.Cursor{}
	r.begin(op)
	r.askForBytes(op)
}

// askForBytes asks the sender for an announced message that op has matched, through the mover if it can
// and else with a CTS.
func (r *receiver) askForBytes(op *Op) {
	c := r.conn
	if c.mover == nil || op.want < c.mover.MinSize(transport.OpRecv) {
		c.queueControl(op.cts())
		c.gpu.askForWindow(op)
	} else {
		c.rounds.request(op)
	}
}

// cts returns the frame that asks for the rest of op's bytes as Data.
func (op *Op) cts() wire.Header {
	return wire.Header{Kind: wire.CTS, A: op.id, B: uint64(op.want) | op.ackFlag()}
}

// ackFlag returns the flag that has the sender wait for a ReceiveAck frame, or 0 if it need not.
func (op *Op) ackFlag() uint64 {
	if op.message == nil || op.message.reserved {
		return 0
	}
	return wire.WantAck
}

// receiverOf is Conn.receiverOf for the id of a message.
func (r *receiver) receiverOf(id uint64) (op *Op, over bool) {
	op = r.incoming.get(id)
	if op != nil && op.state == suspended { // The bytes have nowhere to go.
		r.askForRestart(op)
	}
	if op != nil && op.state == receiving {
		return op, false
	}
	return nil, op != nil || id <= r.lastID && r.conn.matcher.find(id) == nil
}

// complete follows the last byte of the message of a receive or a stand-in.
func (r *receiver) complete(op *Op) {
	m := op.message
	if op.Kind == standIn {
		m.arrivedWhole()
		r.endStandIn(m)
		r.rematch(m)
		return
	}
	if !m.reserved {
		r.conn.queueControl(wire.Header{Kind: wire.ReceiveAck, A: m.id})
	}
	r.end(op)
	r.unpair(op)
	r.consume(op, m)
}

// consume completes a receive whose buffer has been given all of m that it holds.
func (r *receiver) consume(op *Op, m *message) {
	r.notePassed(op, m.serial)
	r.release(m)
	r.conn.finishRecv(op)
}

// begin records that op waits for the bytes of its message.
func (r *receiver) begin(op *Op) {
	m := op.message
	var next *container.Node[message]
	for n := r.arriving.Tail; n != nil && n.Item.serial > m.serial; n = n.Prev {
		next = n
	}
	m.place.Item = m
	r.arriving.InsertBefore(&m.place, next)
	r.incoming.add(op)
	r.conn.countTransfer(op)
}

// replace hands a transfer from a receive to its stand-in, or back.
func (r *receiver) replace(from, to *Op) {
	r.incoming.remove(from)
	r.conn.endTransfer(from)
	r.incoming.add(to)
}

// end ends the transfer of a receive or a stand-in.
func (r *receiver) end(op *Op) {
	r.arriving.Remove(&op.message.place)
	r.incoming.remove(op)
	r.conn.endTransfer(op)
}

// breakOff ends the transfer of op, which is in incoming and whose bytes will not come.
// If a receive has matched the message, it fails with the error that why gives it, and
// the message is gone. Otherwise the message stays where it is, as only announced.
func (r *receiver) breakOff(op *Op, why func(receive *Op) error) {
	c := r.conn
	m := op.message
	if op.Kind == standIn {
		r.endStandIn(m)
		c.engine.unreserve(m)
	} else {
		r.end(op)
	}
	if receive := m.receiver; receive != nil {
		err := why(receive)
		r.unpair(receive)
		r.release(m)
		c.finish(receive, err)
	}
}

// fail breaks off every transfer, once no more bytes can come.
func (r *receiver) fail() {
	for _, op := range r.incoming.all() {
		r.breakOff(op, r.cutShort)
	}
}

var errWithdrawn = fmt.Errorf("%w: the peer cancelled its send", ErrInterrupted)

func withdrawn(*Op) error { return errWithdrawn }

// release frees a message that is in no queue, and has no receive and no stand-in.
func (r *receiver) release(m *message) {
	c := r.conn
	if m.active {
		c.Active.forgetPayload(m.id)
	}
	c.engine.unreserve(m)
	m.free()
}

func (r *receiver) onRTS(h wire.Header) bool {
	c := r.conn
	size := h.B &^ wire.WantAck
	if size > wire.MaxMessage {
		return c.violation(overSize, h)
	}
	if !c.charge(0) {
		return c.violation(beyondCredit, h)
	}
	if c.closing {
		r.takeID()
		return true
	}
	m := r.announced(h.A, int(size))
	m.synchronous = h.B&wire.WantAck != 0
	if op := c.matcher.takeReceive(h.A); op != nil {
		c.refund(0)
		r.match(op, m)
	} else {
		c.matcher.addUnexpected(m)
	}
	return c.keepPolling()
}

func (r *receiver) onWithdraw(h wire.Header) bool {
	c := r.conn
	if h.A&wire.IDKind == wire.WriteIDs && c.target.withdraw(h.A) {
		return c.keepPolling()
	}
	if h.A > r.lastID {
		return c.violation("a withdrawal of nothing that was offered", h)
	}
	if op := r.incoming.get(h.A); op != nil {
		r.breakOff(op, withdrawn)
	}
	if m := c.matcher.find(h.A); m != nil {
		c.matcher.drop(m)
	} else if m := c.Active.payload(h.A); m != nil {
		r.release(m)
	}
	return c.keepPolling()
}

func (r *receiver) onDeferredEager(h wire.Header, payload []byte) bool {
	c := r.conn
	m, op := c.matcher.find(h.A), r.incoming.get(h.A)
	if op != nil {
		m = op.message
	}
	hadCredit := c.credit.chargeDeferred(len(payload))
	c.Counts.arrived(0, len(payload))
	switch {
	case !hadCredit || len(payload) > wire.MaxEager:
		return c.violation(beyondCredit, h)
	case h.A > r.lastID, m != nil && (!m.announced || m.active || m.size != len(payload)):
		return c.violation("a message that is not the one announced", h)
	case op != nil && op.state == receiving: // It crossed the CTS.
		c.land(op, 0, payload)
		r.complete(op)
	case m != nil:
		if op != nil { // It crossed the CTS, and any Restart now gets no reply.
			r.endStandIn(m)
		}
		m.setPayload(payload)
		if m.receiver == nil {
			c.matcher.noteStored(len(payload))
			return true
		}
		r.rematch(m)
	}
	c.credit.refundDeferred(len(payload))
	return c.keepPolling()
}

// cutShort is the error of a receive whose message will not come in full.
func (r *receiver) cutShort(op *Op) error {
	return r.whyNoMore(op.anyPeer || op.message != nil && op.message.claimed.forAnyPeer())
}

// whyNoMore is cutShort for a receive of this connection's, or for one from any peer.
func (r *receiver) whyNoMore(anyPeer bool) error {
	c := r.conn
	switch {
	case c.finReceived && !c.closing:
		return fmt.Errorf("%w: the peer closed without sending the message", ErrInterrupted)
	case c.closing && anyPeer && c.engine.closeErr() == nil:
		return fmt.Errorf("%w: this side closed the endpoint", ErrInterrupted)
	}
	return c.recvErr
}

// matchedReceives returns the oldest receives that wait for their messages' bytes.
func (r *receiver) matchedReceives() []*Op {
	ops := r.incoming.oldest(maxListed, func(op *Op) bool { return op.message.receiver != nil })
	for i, op := range ops {
		ops[i] = op.message.receiver
	}
	return ops
}
