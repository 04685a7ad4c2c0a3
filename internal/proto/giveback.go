package proto

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file cancels a receive whose message is on its way, so that the message is not lost
// and its send does not fail. The message goes back to its place in the queues, and a
// stand-in takes the receive's place in the transfer. There are two sorts of stand-in.
//
// If the node reserved memory for the message at the match, the stand-in takes over the
// bytes so far and receives the rest. The sender never learns of it, so its send may
// complete as soon as the last byte has left.
//
// Otherwise the sender was told to wait for a Received frame. The stand-in sends Return in
// its place, and drops all that arrives until the sender answers Returned. The message is
// then only announced, and its next receive begins the transfer again.
//
// A receive that matches a message with a stand-in waits for that, in the state claiming.

const (
	// MaxReserved is a node's Engine.Reserve.
	MaxReserved = 64 << 20

	// A receive that is worth finishing is cancelled after minPatience without bytes. That
	// doubles with each restart of its message, or a long round trip would never let it through.
	minPatience  = 100 * time.Millisecond
	maxDoublings = 4
)

var errGivenBack = errors.New("a receive of the message was cancelled")

// reserve sets memory aside for m, if a stand-in could take over from op and there is room.
func (e *Engine) reserve(op *Op, m *message) {
	if op.want == m.size && !m.synchronous && !op.buf.IsKnown() && m.size <= e.Reserve {
		m.reserved = true
		e.Reserve -= m.size
	}
}

func (e *Engine) unreserve(m *message) {
	if m.reserved {
		m.reserved, m.kept = false, nil
		e.Reserve += m.size
	}
}

// Patience says for how long op, whose context has ended, should be waited for while Progress
// stands still, before it is cancelled. Cancel loses nothing at any time. But it can break the
// order of messages, repeat a transfer, or leave a send in doubt, and a short wait avoids those.
// A program that cancels for another reason than a deadline is not kept waiting to save work,
// unless its message would otherwise never get through.
func (op *Op) Patience(deadline bool) time.Duration {
	m := op.message
	switch {
	case op.receipt && (op.state == lending || op.state == unconfirmed):
		return minPatience
	case m == nil || op.Conn.abandoned(m):
		return 0
	}
	wastesWork := op.state == receiving && (!m.reserved || op.task != nil)
	if wastesWork && (deadline || m.restarts > 0) || !m.active && op.Conn.overtaking.passed(m) {
		return minPatience << min(m.restarts, maxDoublings)
	}
	return 0
}

// Progress changes while a pending receive comes nearer to its end. Transfers take turns on a
// link, so it counts the bytes of all of them.
func (op *Op) Progress() uint64 {
	if op.message == nil {
		return 0
	}
	return op.Conn.Counts.BytesReceived
}

// overtaking records the latest messages that were received while earlier ones were still on
// their way. To give such an earlier one back could break their order. Tags share slots, so it
// may report a message as passed that was not.
type overtaking struct {
	byTag  [7]uint64 // Serials, for receives of one tag.
	byMask uint64    // The serial for all other receives.
}

func (o *overtaking) note(op *Op, serial uint64) {
	switch {
	case op.Kind != Recv:
	case op.ignore != 0:
		o.byMask = max(o.byMask, serial)
	default:
		slot := &o.byTag[op.Tag%uint64(len(o.byTag))]
		*slot = max(*slot, serial)
	}
}

func (o *overtaking) passed(m *message) bool {
	return max(o.byMask, o.byTag[m.tag%uint64(len(o.byTag))]) > m.serial
}

// abandoned reports whether m is a payload that nothing can ask for again.
func (c *Conn) abandoned(m *message) bool { return m.active && c.unfetched[m.id] != m }

// giveBack cancels a receive that has matched.
func (c *Conn) giveBack(op *Op, cause error) {
	m := op.message
	abandoned := c.abandoned(m)
	if abandoned && op.state == receiving {
		c.endIncoming(op)
		c.unpair(op)
	} else {
		c.unmatch(op)
	}
	op.Described = false
	if op.anyPeer {
		op.Conn = nil
	}
	c.engine.finish(op, cause)
	switch {
	case abandoned:
		c.discard(m)
	case !m.active:
		c.requeue(m)
	}
	c.pumpSoon()
}

// unmatch parts op from its message, which then has a stand-in. Nothing more writes op's buffer.
func (c *Conn) unmatch(op *Op) {
	m := op.message
	if op.state == receiving {
		s := &Op{Kind: standIn, Conn: c, Len: m.size, id: m.id, message: m}
		s.place.item = s
		if m.reserved {
			c.takeOver(s, op)
		} else {
			c.askForRestart(s, op)
		}
		if op.gpu.conn != nil {
			op.leaveGPU()
		}
		c.endIncoming(op)
		c.incoming.add(s)
		m.standIn = s
	}
	c.unpair(op)
}

// takeOver has a stand-in go on with op's transfer, in memory of its own.
func (c *Conn) takeOver(s, op *Op) {
	written := op.moved
	switch t := op.task; {
	case t != nil && t.taken: // The round is in the buffer, and waits for Confirm.
		written += t.round
		s.task, t.op, op.task = t, s, nil
	case t != nil:
		c.acceptRest(op, errGivenBack)
	case c.Caps.Overtake > 0: // The bytes may have landed anywhere.
		written = op.want
	}
	m := op.message
	m.kept = make([]byte, m.size)
	op.buf.Read(&mem.Cursor{}, 0, m.kept[:written])
	s.state, s.buf, s.want, s.moved = receiving, mem.Bytes(m.kept), op.want, op.moved
	c.engine.countTransfer(s)
}

func (c *Conn) askForRestart(s, op *Op) {
	if op.task != nil {
		c.leaveCard(op)
	}
	s.state = returning
	op.message.restarts++
	c.reply(wire.Header{Kind: wire.Return, A: s.id})
}

func (c *Conn) endStandIn(m *message) {
	s := m.standIn
	m.standIn = nil
	c.endIncoming(s)
	if s.task != nil {
		c.leaveCard(s)
	}
}

// rematch follows the end of m's stand-in, for the receive that may have waited for it.
func (c *Conn) rematch(m *message) {
	if op := m.receiver; op != nil {
		c.unpair(op)
		c.match(op, m)
	}
}

// requeue puts a tagged message where it would be had its receive never been posted. So the
// receives that it matches, and that wait for later messages, each move up by one.
func (c *Conn) requeue(m *message) {
	for _, op := range c.receivesBehind(m) {
		later := op.message
		if later.serial < m.serial || !op.matches(m.tag) {
			continue
		}
		if posted := c.oldestReceive(m.tag); posted != nil && posted.id < op.turn {
			break
		}
		c.unmatch(op)
		c.match(op, m)
		m = later
	}
	if op := c.claim(m.tag); op != nil {
		c.match(op, m)
		return
	}
	c.owed.Messages-- // It takes its credit again.
	c.unmatched.insert(&m.inConn)
	c.engine.unmatched.insert(&m.inNode)
	c.publish(m)
}

// receivesBehind lists the receives that wait for later tagged messages than m, oldest first.
func (c *Conn) receivesBehind(m *message) []*Op {
	var ops []*Op
	for _, transfer := range c.incoming.all() {
		if op := transfer.message.receiver; op != nil && op.Kind == Recv && op.message.serial > m.serial {
			ops = append(ops, op)
		}
	}
	slices.SortFunc(ops, func(a, b *Op) int { return cmp.Compare(a.turn, b.turn) })
	return ops
}

// discard lets the sender of a payload that nobody wants finish.
func (c *Conn) discard(m *message) {
	if m.standIn != nil {
		c.endStandIn(m)
	}
	if m.announced {
		c.reply(wire.Header{Kind: wire.Decline, A: m.id, B: uint64(m.refusal)})
	}
	c.release(m)
}

func (c *Conn) onReturned(h wire.Header) bool {
	s := c.incoming.get(h.A)
	switch {
	case s == nil && h.A <= c.lastSeenID: // It crossed a Decline or a Closing.
	case s == nil || s.state != returning:
		return c.violation("the return of a message that was not given back", h)
	default:
		c.endStandIn(s.message)
		c.rematch(s.message)
	}
	return c.engine.goOn()
}
