package proto

import (
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
)

// This file has claims. A claim is posted and matched as a receive is, but only sets its message aside.
//
// A claimed message is like an unexpected one in all but that nothing can match it: it keeps its credit,
// its sender's frames find it, and a close drops it. A receive takes it from its claim, and gives it
// back there if it is cancelled.

// Claimed is a message that a claim has set aside. Its memory is the caller's, and Conn's lock guards it.
type Claimed struct {
	// Allocating is set, before the claim begins, if it is the first half of a receive whose buffer is yet
	// to be allocated. The second half is then cancelled as any receive is, and keeps the order of messages.
	Allocating bool

	// Conn is nil until the claim has matched, and does not change after that.
	Conn *Conn

	tag     uint64
	size    int
	anyPeer bool
	since   time.Duration

	message *message // It is nil while a receive has the message, and once the claim is over.
	dropped error    // This says why the message has gone, if the program did not ask for that.
	place   container.Node[Claimed]
}

var errClaimOver = errors.New("the claimed message is being received, or has been received, discarded or released")

// Claim begins op, which completes when it has set a message aside in into. An error means that it has not begun.
func (c *Conn) Claim(op *Op, tag, ignore uint64, into *Claimed) error {
	op.claimed = into
	return c.beginMatch(op, Claim, tag, ignore, mem.Buffer{})
}

// Claim is Conn.Claim for a message from any peer.
func (e *Engine) Claim(op *Op, tag, ignore uint64, into *Claimed) error {
	op.claimed = into
	return e.match(op, Claim, pattern{tag, ignore}, mem.Buffer{})
}

// answerClaim completes a claim with a message that is in no queue, and whose credit is charged.
func (mt *matcher) answerClaim(op *Op, m *message) {
	c, cl := mt.conn, op.claimed
	cl.Conn, cl.tag, cl.size, cl.anyPeer, cl.since = c, m.tag, m.size, op.anyPeer, c.engine.date()
	m.claimed, op.claimed = cl, nil
	op.describe(c, m.tag, m.size)
	c.receiver.notePassed(op, m.serial)
	mt.setAside(m)
	c.finish(op, nil)
}

// setAside has m wait in its claim.
func (mt *matcher) setAside(m *message) {
	cl := m.claimed
	cl.message, cl.place.Item = m, cl
	mt.listOf(cl).Push(&cl.place)
	mt.noteKept(m)
}

// takeClaimed undoes setAside, and refunds the message's credit.
func (mt *matcher) takeClaimed(cl *Claimed) *message {
	m := cl.message
	cl.message = nil
	mt.listOf(cl).Remove(&cl.place)
	mt.noteTaken(m)
	mt.conn.refund(len(m.data))
	return m
}

func (mt *matcher) listOf(cl *Claimed) *container.List[Claimed] {
	if cl.Allocating {
		return &mt.allocating
	}
	return &mt.claims
}

// countClaimed counts the messages that wait in claims.
func (mt *matcher) countClaimed() int { return mt.claims.Len + mt.allocating.Len }

// staysClaimed reports whether m goes back to a claim if its receive is cancelled.
func (m *message) staysClaimed() bool { return m.claimed != nil && !m.claimed.Allocating }

// forAnyPeer reports whether cl, which may be nil, is the first half of a receive for any peer.
func (cl *Claimed) forAnyPeer() bool { return cl != nil && cl.Allocating && cl.anyPeer }

// RecvClaimed begins op as the receive of one of c's claimed messages. An error means that it has not begun.
func (c *Conn) RecvClaimed(op *Op, cl *Claimed, buf mem.Buffer) error {
	if cl.message == nil && cl.dropped == nil {
		return errClaimOver
	}
	if !c.begin(op, Recv) {
		return c.beginError(op)
	}
	op.buf = buf
	c.matcher.receiveClaimed(op, cl)
	return nil
}

// Discard drops a claimed message, if it waits, by a receive into no buffer. That runs as op, which is not
// pending, and which nobody needs to wait for. It reports whether op has begun.
func (c *Conn) Discard(op *Op, cl *Claimed) (begun bool) {
	if cl.message == nil {
		return false
	}
	c.pending++ // A discard frees memory, so maxPending does not refuse it.
	op.since, op.anyPeer, op.buf = c.engine.date(), false, mem.Buffer{}
	op.start(discard, c)
	c.matcher.receiveClaimed(op, cl)
	return true
}

func (mt *matcher) receiveClaimed(op *Op, cl *Claimed) {
	c := mt.conn
	op.ignore = 0
	if cl.dropped != nil {
		op.describe(c, cl.tag, cl.size)
		c.finish(op, cl.dropped)
		return
	}
	c.receiver.match(op, mt.takeClaimed(cl))
	if c.backlog {
		c.pumpSoon()
	}
}

// Release puts a claimed message, if it waits, where it would be had it never been claimed.
func (c *Conn) Release(cl *Claimed) {
	if cl.message != nil {
		c.receiver.requeue(c.matcher.takeClaimed(cl))
		c.pumpSoon()
	}
}

// KeepClaimed turns a claim that is Allocating into one that the program holds.
func (c *Conn) KeepClaimed(cl *Claimed) {
	if cl.message != nil {
		c.matcher.allocating.Remove(&cl.place)
		c.matcher.claims.Push(&cl.place)
	}
	cl.Allocating = false
}

// dropClaimed frees a claimed message that waits, and has its receive fail with why.
func (mt *matcher) dropClaimed(cl *Claimed, why error) {
	cl.dropped = why
	mt.conn.receiver.release(mt.takeClaimed(cl))
}

// dropClaims frees every claimed message, as this side closes.
func (mt *matcher) dropClaims() {
	for _, l := range [...]*container.List[Claimed]{&mt.claims, &mt.allocating} {
		for cl := l.First(); cl != nil; cl = l.First() {
			mt.dropClaimed(cl, mt.conn.receiver.whyNoMore(cl.forAnyPeer()))
		}
	}
}

// addClaims lists the claimed messages that wait.
func (l *lister) addClaims(mt *matcher) {
	for _, claims := range [...]*container.List[Claimed]{&mt.claims, &mt.allocating} {
		for cl := range claims.UpTo(maxListed) {
			l.waits = append(l.waits, cl.wait())
		}
		l.unlisted += max(claims.Len-maxListed, 0)
	}
}

func (cl *Claimed) wait() Wait {
	size, tag := count(cl.size, "byte"), tagText(cl.tag)
	if cl.Allocating {
		return Wait{cl.Conn, cl.since, "receive for tag " + tag, "the memory for its " + size + " is being allocated"}
	}
	what := fmt.Sprintf("claimed message of %s with tag %s", size, tag)
	return Wait{cl.Conn, cl.since, what, "the program has not received, discarded or released it"}
}

// whatOfClaim is Op.what for a claim that is posted, or for a discard.
func (op *Op) whatOfClaim() string {
	switch {
	case op.Kind == discard:
		return "discard of a claimed message with tag " + tagText(op.Tag)
	case op.claimed.Allocating:
		return "receive for " + patternText(op.Tag, op.ignore)
	}
	return "claim for " + patternText(op.Tag, op.ignore)
}
