package proto

import (
	"cmp"
	"math"

	"github.com/weftcomm/weft/internal/mem"
)

// This file has the receives, claims and probes for any peer. They are the engine's, and so is a second queue of
// every connection's unexpected messages. A message enters that queue, or takes one of those receives,
// in one step under the engine's lock, so the two never miss each other. A message leaves the queue only
// under its connection's lock.

// turn is a receive's place in the order of posting, among those of its connection and those for any peer.
// A connection can give one out without writing anything that other connections read.
type turn struct {
	anyPeer uint64 // This many receives for any peer have been posted, this one included.
	own     uint64 // This counts the connection's receives. It is 0 for a receive for any peer.
}

// lastTurn follows that of every receive.
var lastTurn = turn{anyPeer: math.MaxUint64}

func (t turn) compare(u turn) int {
	return cmp.Or(cmp.Compare(t.anyPeer, u.anyPeer), cmp.Compare(t.own, u.own))
}

func (t turn) before(u turn) bool {
	return t.anyPeer < u.anyPeer || t.anyPeer == u.anyPeer && t.own < u.own
}

// tagFilter passes every tag that some receives match, and perhaps others. Its zero value passes none.
type tagFilter struct {
	open bool
	pattern
}

func (f *tagFilter) add(op *Op) {
	if f.open {
		f.ignore |= op.ignore | (f.tag ^ op.Tag)
	} else {
		f.open, f.pattern = true, op.pattern()
	}
}

func (f *tagFilter) passes(tag uint64) bool { return f.open && (f.tag^tag)&^f.ignore == 0 }

// Recv begins op as a receive from any peer. An error means that it has not begun.
func (e *Engine) Recv(op *Op, tag, ignore uint64, buf mem.Buffer) error {
	return e.match(op, Recv, pattern{tag, ignore}, buf)
}

// Probe is Conn.Probe for a message from any peer.
func (e *Engine) Probe(op *Op, tag, ignore uint64) error {
	return e.match(op, Probe, pattern{tag, ignore}, mem.Buffer{})
}

// match begins a receive or a probe. The message that it finds may have gone by the time that it has the
// lock of the message's connection, and it then looks again.
func (e *Engine) match(op *Op, kind Kind, p pattern, buf mem.Buffer) error {
	for {
		from, err := e.postUnlessWaiting(op, kind, p, buf)
		if from == nil {
			return err
		}
		begun, err := from.matcher.matchAnyPeer(op, kind, p, buf)
		if begun || err != nil {
			return err
		}
	}
}

// postUnlessWaiting begins and posts op, or else returns the connection of the oldest message that matches.
func (e *Engine) postUnlessWaiting(op *Op, kind Kind, p pattern, buf mem.Buffer) (from *Conn, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if m := e.unexpected.find(p.tag, p.ignore); m != nil {
		return m.conn, nil
	}
	err = e.beginMatch(op, kind, p, buf)
	switch {
	case err != nil:
	case e.closeErr() != nil:
		e.finish(op, e.closeErr())
	case kind == Probe:
		op.state = probing
		e.anyProbes.add(op)
	default:
		op.state = posted
		e.anyPeer.add(op)
		e.anyPeerFilter.add(op)
	}
	return nil, err
}

// beginMatch is begin for a receive or a probe.
func (e *Engine) beginMatch(op *Op, kind Kind, p pattern, buf mem.Buffer) error {
	if err := e.begin(op, kind, nil); err != nil {
		return err
	}
	op.Tag, op.ignore, op.buf = p.tag, p.ignore, buf
	if kind != Probe {
		op.turn = turn{anyPeer: e.anyPeerPosts.Add(1)}
	}
	return nil
}

// matchAnyPeer begins op with the node's oldest message that matches, if that is one of c's.
func (mt *matcher) matchAnyPeer(op *Op, kind Kind, p pattern, buf mem.Buffer) (begun bool, err error) {
	c := mt.conn
	c.guard.Lock()
	defer c.unlockAndRepair()
	mt.oldest(p.tag, p.ignore) // This takes in any Withdraw frame that has come for the message.

	e := mt.engine
	e.mu.Lock()
	m := e.unexpected.find(p.tag, p.ignore)
	if m == nil || m.conn != c {
		e.mu.Unlock()
		return false, nil
	}
	err = e.beginMatch(op, kind, p, buf)
	if err != nil {
		e.mu.Unlock()
		return false, err
	}
	op.adopter = c
	e.mu.Unlock()

	if kind == Probe {
		mt.answerProbe(op, m)
	} else {
		mt.receiveUnexpected(op, m)
	}
	return true, nil
}

// unpost takes a receive or a probe out of the engine's queue. The caller holds e.mu.
func (e *Engine) unpost(op *Op) {
	if op.Kind == Probe {
		e.anyProbes.remove(op)
		return
	}
	e.anyPeer.remove(op)
	if e.anyPeer.order.Empty() {
		e.anyPeerFilter = tagFilter{}
	}
}

// anyPeerMayMatch reports whether a receive for any peer may match tag. It takes no lock, so it can be wrong
// only by saying true.
func (mt *matcher) anyPeerMayMatch(tag uint64) bool {
	return mt.filteredPosts != mt.engine.anyPeerPosts.Load() || mt.anyPeerFilter.passes(tag)
}

// anyPeerBefore reports whether a receive for any peer matches tag, and was posted before t.
func (mt *matcher) anyPeerBefore(tag uint64, t turn) bool {
	mt.engine.mu.Lock()
	defer mt.engine.mu.Unlock()
	op := mt.findAnyPeer(tag)
	return op != nil && op.turn.before(t)
}

// findAnyPeer returns the oldest receive for any peer that tag matches, and brings c's copy of the filter
// up to date. The caller holds the engine's lock.
func (mt *matcher) findAnyPeer(tag uint64) *Op {
	e := mt.engine
	mt.anyPeerFilter, mt.filteredPosts = e.anyPeerFilter, e.anyPeerPosts.Load()
	return e.anyPeer.find(tag)
}

// takeAnyPeer takes a receive or a probe for any peer over. The caller holds the engine's lock.
func (mt *matcher) takeAnyPeer(op *Op) {
	c := mt.conn
	mt.engine.unpost(op)
	op.adopter, c.Named = c, true
}

// AwaitWakeUps follows the completion of one of the engine's own operations. It returns when the operation's
// waiters have been woken, after which a connection's lock may guard them.
func (e *Engine) AwaitWakeUps() {
	e.mu.Lock()
	e.mu.Unlock() //nolint:staticcheck // Only the wait for the lock's holder is needed.
}

// AnyPeerCounts returns how many receives name no connection and have not matched, and the failures of
// the operations that named none.
func (e *Engine) AnyPeerCounts() (receives int, failed Failures) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.anyPeer.order.Len, e.failed
}
