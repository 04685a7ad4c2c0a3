package proto

import (
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file cancels a receive whose message is on its way, so that the message is not lost
// and its send does not fail. The message goes back to its place in the queues, and a
// stand-in takes the receive's place in the transfer. A stand-in is in one of three states.
//
//   - receiving: The message fitted in the budget Engine.Reserve at the match. The stand-in takes
//     over the bytes so far and receives the rest. The sender never learns of it, so its send
//     may complete as soon as the last byte has left. In the other two cases the sender was
//     told to wait for a ReceiveAck frame.
//   - suspended: No byte had come. The next receive takes the transfer over, unless bytes come first.
//   - awaitingRestart: The stand-in has sent Restart, and drops all that arrives until the sender
//     answers RestartAck. The message is then only announced, and its transfer begins again.
//
// A receive that matches a message whose stand-in is not suspended waits for it, in the state behindStandIn.
// grace.go says when it is better not to cancel at once.

// MaxReserved is a node's Engine.Reserve.
const MaxReserved = 64 << 20

// errGivenBack says why a message went in frames, and not through the mover.
var errGivenBack = errors.New("a receive of the message was cancelled")

// reserve charges m to the budget, if a stand-in could take over from op and there is room. Nothing is
// allocated unless the receive is cancelled.
func (e *Engine) reserve(op *Op, m *message) {
	if op.want != m.size || m.synchronous || op.buf.IsCUDA() {
		return
	}
	for left := e.Reserve.Load(); left >= int64(m.size); left = e.Reserve.Load() {
		if e.Reserve.CompareAndSwap(left, left-int64(m.size)) {
			m.reserved = true
			return
		}
	}
}

func (e *Engine) unreserve(m *message) {
	if m.reserved {
		m.reserved, m.kept = false, nil
		e.Reserve.Add(int64(m.size))
	}
}

// giveBack cancels a receive that has matched.
func (r *receiver) giveBack(op *Op, cause error) {
	c := r.conn
	m := op.message
	abandoned := c.Active.abandoned(m)
	if abandoned && op.state == receiving {
		r.end(op)
		r.unpair(op)
	} else {
		r.unmatch(op)
	}
	op.Described = false
	if op.anyPeer {
		op.Conn = nil
	}
	c.finish(op, cause)
	switch {
	case abandoned:
		r.discard(m)
	case m.staysClaimed():
		c.credit.chargeAgain(len(m.data))
		c.matcher.setAside(m)
	case !m.active:
		r.requeue(m)
	}
	c.pumpSoon()
}

// unmatch parts op from its message, which then has a stand-in. Nothing more writes op's buffer.
func (r *receiver) unmatch(op *Op) {
	c := r.conn
	m := op.message
	if op.state == receiving {
		s := &Op{Kind: standIn, Conn: c, Len: m.size, id: m.id, message: m}
		s.place.Item = s
		switch {
		case m.reserved:
			r.takeOver(s, op)
		case op.untouched():
			r.suspend(s, op)
		default:
			if op.task != nil {
				c.tasks.leave(op)
			}
			r.askForRestart(s)
		}
		if op.gpu.transfer != nil {
			c.gpu.leave(op)
		}
		r.replace(op, s)
		m.standIn = s
	}
	r.unpair(op)
}

// takeOver has a stand-in go on with op's transfer, in memory of its own.
func (r *receiver) takeOver(s, op *Op) {
	c := r.conn
	written := op.moved
	switch t := op.task; {
	case t != nil && t.received: // The round is in the buffer, and waits for Confirm.
		written += t.round
		s.task, t.op, op.task = t, s, nil
	case t != nil:
		c.rounds.fallBackToData(op, errGivenBack)
	}
	m := op.message
	m.kept = make([]byte, m.size)
	op.buf.Read(&mem.Cursor{}, 0, m.kept[:written])
	s.state, s.buf, s.want, s.moved = receiving, mem.Bytes(m.kept), op.want, op.moved
	c.countTransfer(s)
}

// untouched reports whether none of the bytes that a receive has asked for have come.
func (op *Op) untouched() bool {
	return op.moved == 0 && op.gpu.offered == 0 && (op.task == nil || !op.task.received)
}

func (r *receiver) suspend(s, op *Op) {
	if op.task != nil {
		r.conn.rounds.fallBackToData(op, errGivenBack)
	}
	s.state, s.want = suspended, op.want
}

// adopt gives op the transfer of a suspended stand-in. It reports whether that asked for as many
// bytes as op takes.
func (r *receiver) adopt(op, s *Op) bool {
	m := s.message
	if min(m.size, op.buf.Len()) != s.want {
		return false
	}
	op.state, op.id, op.want, op.moved, op.cursor = receiving, m.id, s.want, 0, mem.Cursor{}
	m.standIn = nil
	r.replace(s, op)
	r.conn.countTransfer(op)
	return true
}

func (r *receiver) askForRestart(s *Op) {
	s.state = awaitingRestart
	s.message.restarts++
	r.conn.queueControl(wire.Header{Kind: wire.Restart, A: s.id})
}

func (r *receiver) endStandIn(m *message) {
	s := m.standIn
	m.standIn = nil
	r.end(s)
	if s.task != nil {
		r.conn.tasks.leave(s)
	}
}

// rematch follows the end of m's stand-in. It gives m to the receive that waited for that, if any.
func (r *receiver) rematch(m *message) {
	if op := m.receiver; op != nil {
		r.unpair(op)
		r.match(op, m)
	}
}

// requeue puts a tagged message where it would be had its receive or claim never been posted. So the
// receives that it matches, and that wait for later messages, each move up by one.
func (r *receiver) requeue(m *message) {
	c := r.conn
	m.claimed = nil
	if c.matcher.mustHide(m) {
		c.credit.chargeAgain(len(m.data))
		c.matcher.addHidden(m)
		return
	}
	for _, op := range r.movingUp(m) {
		if posted := c.matcher.takeReceiveBefore(m.tag, op.turn); posted != nil {
			r.match(posted, m)
			return
		}
		later := op.message
		r.unmatch(op)
		r.match(op, m)
		m = later
	}
	if op := c.matcher.takeReceive(m.tag); op != nil {
		r.match(op, m)
		return
	}
	c.credit.chargeAgain(len(m.data))
	c.matcher.addUnexpected(m)
}

// movingUp lists the receives that requeue moves up for m. The first takes m, and each of the others the
// message of the one before it. That ends early where a receive that is still posted is older. The
// receive of a claimed message never moves, since its buffer was chosen for that message.
func (r *receiver) movingUp(m *message) []*Op {
	var behind []*Op
	for n := r.arriving.Tail; n != nil && n.Item.serial > m.serial; n = n.Prev {
		if op := n.Item.receiver; op != nil && op.Kind == Recv && n.Item.claimed == nil {
			behind = append(behind, op)
		}
	}
	slices.SortFunc(behind, func(a, b *Op) int { return a.turn.compare(b.turn) })
	chain := behind[:0]
	for _, op := range behind {
		if op.message.serial < m.serial || !op.matches(m.tag) {
			continue
		}
		chain = append(chain, op)
		m = op.message
	}
	return chain
}

// discard lets the sender of a payload that nobody wants finish.
func (r *receiver) discard(m *message) {
	if m.standIn != nil {
		r.endStandIn(m)
	}
	if m.announced {
		r.conn.queueControl(wire.Header{Kind: wire.Decline, A: m.id, B: uint64(m.refusal)})
	}
	r.release(m)
}

func (r *receiver) onRestartAck(h wire.Header) bool {
	c := r.conn
	s := r.incoming.get(h.A)
	switch {
	case s == nil && h.A <= r.lastID: // It crossed a Decline or a Closing.
	case s == nil || s.state != awaitingRestart:
		return c.violation("the return of a message that was not given back", h)
	default:
		r.endStandIn(s.message)
		r.rematch(s.message)
	}
	return c.keepPolling()
}
