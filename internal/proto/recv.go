package proto

import (
	"fmt"
	"math"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// matcher brings a connection's tagged messages and receives together. Whichever comes first waits here.
type matcher struct {
	engine *Engine // This is conn.engine, which the fast paths thus reach with one load.

	posts         uint64    // This counts the receives that have been posted.
	anyPeerFilter tagFilter // This is a copy of the engine's, from when it had counted filteredPosts.
	filteredPosts uint64

	allocating container.List[Claimed] // These messages wait for the buffers of their receives.
	receives   postedQueue             // This has the posted claims too.
	unexpected unexpectedQueue
	probes     postedQueue
	claims     container.List[Claimed] // These messages wait for the program that has claimed them.
	stored     int                     // The unexpected and the claimed messages hold this many bytes.
	byID       map[uint64]*message     // This indexes those of them that have an id.

	conn *Conn
}

// Recv begins op as a receive. An error means that it has not begun.
func (c *Conn) Recv(op *Op, tag, ignore uint64, buf mem.Buffer) error {
	return c.beginMatch(op, Recv, tag, ignore, buf)
}

// beginMatch begins a receive or a claim.
func (c *Conn) beginMatch(op *Op, kind Kind, tag, ignore uint64, buf mem.Buffer) error {
	m := c.matcher.oldest(tag, ignore)
	if !c.begin(op, kind) {
		return c.beginError(op)
	}
	op.Tag, op.ignore, op.buf, op.turn = tag, ignore, buf, c.matcher.nextTurn()
	if m != nil {
		c.matcher.receiveUnexpected(op, m)
	} else {
		c.await(op, posted, &c.matcher.receives)
	}
	return nil
}

// Probe begins op, which completes when a message that matches is waiting.
func (c *Conn) Probe(op *Op, tag, ignore uint64) error {
	m := c.matcher.oldest(tag, ignore)
	if !c.begin(op, Probe) {
		return c.beginError(op)
	}
	op.Tag, op.ignore = tag, ignore
	if m != nil {
		c.matcher.answerProbe(op, m)
	} else {
		c.await(op, probing, &c.matcher.probes)
	}
	return nil
}

func (mt *matcher) nextTurn() turn {
	mt.posts++
	return turn{mt.engine.anyPeerPosts.Load(), mt.posts}
}

// oldest returns the first unexpected message that matches.
func (mt *matcher) oldest(tag, ignore uint64) *message {
	if mt.unexpected.order.Empty() {
		return nil
	}
	m := mt.unexpected.find(tag, ignore)
	if m != nil && m.announced {
		// If its sender has withdrawn it already, the receive is better left
		// to the next message than failed.
		mt.conn.catchUp()
		m = mt.unexpected.find(tag, ignore)
	}
	return m
}

// receiveUnexpected gives op a message that is in the queues.
func (mt *matcher) receiveUnexpected(op *Op, m *message) {
	c := mt.conn
	c.Named = true
	mt.removeUnexpected(m)
	c.refund(len(m.data))
	c.receiver.match(op, m)
	if c.backlog {
		c.pumpSoon()
	}
}

// await queues op, unless no message can come.
func (c *Conn) await(op *Op, s state, q *postedQueue) {
	if c.recvErr != nil {
		c.finish(op, c.recvErr)
		return
	}
	op.state = s
	q.add(op)
}

// unpost takes a receive or a probe that has not matched out of its queue.
func (mt *matcher) unpost(op *Op) {
	if op.state == probing {
		mt.probes.remove(op)
	} else {
		mt.receives.remove(op)
	}
}

func (mt *matcher) answerProbe(probe *Op, m *message) {
	c := mt.conn
	c.Named = true
	probe.describe(c, m.tag, m.size)
	c.finish(probe, nil)
}

// postedReceive describes the oldest posted receive that a message from c matches, if there is one.
func (mt *matcher) postedReceive(tag uint64) (t turn, room int, found bool) {
	mt.engine.mu.Lock()
	defer mt.engine.mu.Unlock()
	op := older(mt.receives.find(tag), mt.findAnyPeer(tag))
	switch {
	case op == nil:
		return turn{}, 0, false
	case op.Kind == Claim:
		return op.turn, math.MaxInt, true
	}
	return op.turn, op.buf.Len(), true
}

// older returns the receive that was posted first. Either may be nil.
func older(a, b *Op) *Op {
	if a == nil || b != nil && b.turn.before(a.turn) {
		return b
	}
	return a
}

// takeReceive takes the oldest posted receive or claim that a message from c matches out of its queue, or returns nil.
func (mt *matcher) takeReceive(tag uint64) *Op { return mt.takeReceiveBefore(tag, lastTurn) }

// takeReceiveBefore is takeReceive for one that was posted before t.
func (mt *matcher) takeReceiveBefore(tag uint64, t turn) *Op {
	op := mt.receives.find(tag)
	if mt.anyPeerMayMatch(tag) {
		mt.engine.mu.Lock()
		defer mt.engine.mu.Unlock()
		op = older(op, mt.findAnyPeer(tag))
	}
	switch {
	case op == nil || !op.turn.before(t):
		return nil
	case op.anyPeer:
		mt.takeAnyPeer(op)
	default:
		mt.receives.remove(op)
	}
	return op
}

// newArrival returns a message that has just come, with a copy of its payload.
func (mt *matcher) newArrival(tag uint64, size int, payload []byte, id uint64) *message {
	m := newMessage(len(payload))
	m.conn, m.tag, m.size, m.id, m.serial, m.announced = mt.conn, tag, size, id, mt.engine.lastSerial.Add(1), false
	mem.Copy(m.data, payload)
	return m
}

// addUnexpected puts a message that takeReceive has found nothing for in its place in the queues, lets the
// sender's frames find it, and answers its probes. But if a receive for any peer has been posted since, the
// message goes to that.
func (mt *matcher) addUnexpected(m *message) {
	c := mt.conn
	e := mt.engine
	e.mu.Lock()
	if op := mt.findAnyPeer(m.tag); op != nil {
		mt.takeAnyPeer(op)
		e.mu.Unlock()
		c.refund(len(m.data))
		c.receiver.match(op, m)
		return
	}
	e.unexpected.insert(&m.inNode)
	for op := e.anyProbes.find(m.tag); op != nil; op = e.anyProbes.find(m.tag) {
		mt.takeAnyPeer(op)
		op.describe(c, m.tag, m.size)
		e.finish(op, nil)
	}
	e.mu.Unlock()

	mt.unexpected.insert(&m.inConn)
	mt.noteKept(m)
	for op := mt.probes.find(m.tag); op != nil; op = mt.probes.find(m.tag) {
		mt.probes.remove(op)
		mt.answerProbe(op, m)
	}
}

// removeUnexpected takes a message out of the connection's queue and the node's.
func (mt *matcher) removeUnexpected(m *message) {
	mt.unexpected.remove(&m.inConn)
	if !m.hidden {
		mt.hide(m)
	}
	mt.noteTaken(m)
}

// noteKept counts the bytes of a message that begins to wait, and lets the sender's frames find it.
func (mt *matcher) noteKept(m *message) {
	mt.stored += len(m.data)
	if m.id != 0 {
		if mt.byID == nil {
			mt.byID = map[uint64]*message{}
		}
		mt.byID[m.id] = m
	}
}

// noteTaken undoes noteKept.
func (mt *matcher) noteTaken(m *message) {
	mt.stored -= len(m.data)
	if m.id != 0 {
		delete(mt.byID, m.id)
	}
}

// noteStored counts the bytes that have come for an unexpected or a claimed message.
func (mt *matcher) noteStored(n int) { mt.stored += n }

// drop frees an unexpected or a claimed message that its sender has withdrawn.
func (mt *matcher) drop(m *message) {
	if m.claimed != nil {
		mt.dropClaimed(m.claimed, errWithdrawn)
		return
	}
	mt.removeUnexpected(m)
	mt.conn.refund(len(m.data))
	mt.conn.receiver.release(m)
}

// dropAll frees every unexpected and claimed message, as this side closes.
func (mt *matcher) dropAll() {
	mt.dropClaims()
	for a := mt.unexpected.order.First(); a != nil; a = mt.unexpected.order.First() {
		m := a.message
		mt.removeUnexpected(m)
		mt.conn.receiver.release(m)
	}
}

// find returns the unexpected or claimed message with that id, or nil.
func (mt *matcher) find(id uint64) *message { return mt.byID[id] }

// forgetID keeps the sender's frames from finding a message.
func (mt *matcher) forgetID(id uint64) { delete(mt.byID, id) }

// countAnnounced counts the unexpected and claimed messages whose bytes are still with the sender.
func (mt *matcher) countAnnounced() (n int) {
	for _, m := range mt.byID {
		if m.announced {
			n++
		}
	}
	return n
}

// fail completes every posted receive and probe with err.
func (mt *matcher) fail(err error) {
	for _, q := range [...]*postedQueue{&mt.receives, &mt.probes} {
		for op := q.order.First(); op != nil; op = q.order.First() {
			q.remove(op)
			mt.conn.finish(op, err)
		}
	}
}

// hide takes a message out of the node's queue.
func (mt *matcher) hide(m *message) {
	mt.engine.mu.Lock()
	defer mt.engine.mu.Unlock()
	mt.engine.unexpected.remove(&m.inNode)
}

// deliver completes a receive with an eager message.
func (c *Conn) deliver(op *Op, tag uint64, payload []byte, id uint64) {
	op.describe(c, tag, len(payload))
	c.store(op, payload)
	c.refund(len(payload))
	if id != 0 {
		c.queueControl(wire.Header{Kind: wire.CTS, A: id})
	}
	if c.receiver.matched > 0 || !c.matcher.allocating.Empty() {
		c.receiver.notePassed(op, math.MaxUint64)
	}
	c.finishRecv(op)
}

// store copies as much of a whole message as op's buffer holds.
func (c *Conn) store(op *Op, payload []byte) {
	c.inCopy = op
	if op.buf.IsFlat() && len(payload) <= op.buf.Len() {
		mem.Copy(op.buf.Flat(), payload)
	} else {
		op.cursor = mem.Cursor{}
		c.land(op, 0, payload)
	}
	c.inCopy = nil
}

func (c *Conn) finishRecv(op *Op) {
	var err error
	if op.gpu.transfer != nil {
		op.leave()
		if c.gpu.awaitCopies(op) {
			op.join(c.gpu.receives, copying)
			return
		}
		err = op.gpu.err()
	}
	if err == nil && op.Len > op.buf.Len() && op.Kind != discard {
		err = truncated(op)
	}
	c.finish(op, err)
}

func truncated(op *Op) error {
	return fmt.Errorf("%w: the message has %d bytes and the buffer %d", ErrTruncated, op.Len, op.buf.Len())
}

func (c *Conn) onEager(h wire.Header, payload []byte, id uint64) bool {
	if len(payload) > wire.MaxEager || !c.charge(len(payload)) {
		return c.violation(beyondCredit, h)
	}
	if c.closing {
		return true
	}
	op := c.matcher.takeReceive(h.A)
	switch {
	case op == nil:
		c.matcher.addUnexpected(c.matcher.newArrival(h.A, len(payload), payload, id))
	case op.Kind == Claim:
		c.matcher.answerClaim(op, c.matcher.newArrival(h.A, len(payload), payload, id))
	default:
		c.deliver(op, h.A, payload, id)
	}
	return c.keepPolling()
}

// hideAnnounced keeps receives from any peer off the messages that a lost peer
// will never send, and for the sake of order off all that follow one.
func (mt *matcher) hideAnnounced() {
	hide := false
	for n := mt.unexpected.order.Head; n != nil; n = n.Next {
		m := n.Item.message
		hide = hide || m.announced
		if hide && !m.hidden {
			m.hidden = true
			mt.hide(m)
		}
	}
}

// mustHide reports whether hideAnnounced has hidden m, or would have had m been in the queues then.
func (mt *matcher) mustHide(m *message) bool {
	if mt.conn.lost == nil {
		return false
	}
	before := mt.unexpected.order.Tail
	if after := firstAfter(mt.unexpected.order, &m.inConn); after != nil {
		before = after.Prev
	}
	return m.hidden || m.announced || before != nil && before.Item.message.hidden
}

// addHidden is addUnexpected for a message that mustHide has picked out.
func (mt *matcher) addHidden(m *message) {
	m.hidden = true
	mt.unexpected.insert(&m.inConn)
	mt.noteKept(m)
	if m.announced {
		mt.hideAnnounced()
	}
}
