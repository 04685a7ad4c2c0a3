package proto

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/container"
)

// This file finds what is pending, by walking the queues that hold it anyway.

// maxListed is how many operations Waits lists from one queue, oldest first. Traffic waits while the list is made.
const maxListed = 256

// Wait is something that has begun and is not over.
type Wait struct {
	Conn      *Conn // It is nil if the operation names no peer.
	Since     time.Duration
	What, Why string
}

// stoppedClock is the value of Engine.now after StopClock.
const stoppedClock = -1

// SetClock gives the time by which operations are dated from now on.
func (e *Engine) SetClock(now time.Duration) { e.now.Store(int64(now)) }

// StopClock says that the clock will not be set until StartClock is called.
func (e *Engine) StopClock() { e.now.Store(stoppedClock) }

// date returns the time that was last set.
func (e *Engine) date() time.Duration {
	if now := e.now.Load(); now != stoppedClock {
		return time.Duration(now)
	}
	return e.StartClock()
}

// Depths has the fields of weft.Queues, which documents them.
type Depths struct{ Receives, Sends, Unmatched, UnmatchedBytes, Unread int }

// Depths returns the lengths of the connection's queues, in constant time.
func (c *Conn) Depths() Depths {
	return Depths{
		Receives:       c.matcher.receives.order.Len + c.receiver.matched,
		Sends:          c.unfinished.Len + c.sender.synchronous,
		Unmatched:      c.matcher.unexpected.order.Len + c.matcher.countClaimed(),
		UnmatchedBytes: c.matcher.stored,
		Unread:         c.Stream.held,
	}
}

// lister builds the result of Waits.
type lister struct {
	explainer
	waits    []Wait
	unlisted int
}

func (l *lister) add(op *Op) {
	l.waits = append(l.waits, Wait{op.Conn, op.since, op.what(), l.why(op)})
}

// addSome lists ops, which are some of a queue of total.
func (l *lister) addSome(ops iter.Seq[*Op], total int) {
	before := len(l.waits)
	for op := range ops {
		l.add(op)
	}
	l.unlisted += total - (len(l.waits) - before)
}

func (l *lister) addQueues(queues ...*container.List[Op]) {
	for _, q := range queues {
		l.addSome(q.UpTo(maxListed), q.Len)
	}
}

// Waits lists what is pending on c, and counts what it leaves out. It draws on the
// answer to a StatusRequest if asked is set.
func (c *Conn) Waits(asked bool) (waits []Wait, unlisted int) {
	l := lister{explainer: c.explainer(asked)}
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	l.addQueues(&c.matcher.receives.order, &c.matcher.probes.order, &c.unfinished)
	l.addQueues(&c.flusher.flushes, &c.flusher.fences, &c.flusher.awaitingAck, &c.Stream.reads, &c.target.watches)
	l.addSome(slices.Values(c.receiver.matchedReceives()), c.receiver.matched)
	l.addSome(slices.Values(c.Active.calls.oldest(maxListed, nil)), c.Active.calls.count)
	l.addClaims(&c.matcher)
	if c.sender.synchronous > 0 {
		l.addSome(slices.Values(c.sender.outgoing.oldest(maxListed, (*Op).isEagerSync)), c.sender.synchronous)
	}
	if c.gpu.receives != nil {
		l.addQueues(c.gpu.receives)
	}
	if c.closing && !c.ended {
		l.add(&c.closed)
	}
	return l.waits, l.unlisted
}

// isEagerSync reports whether op, which is in outgoing, is an eager synchronous send.
func (op *Op) isEagerSync() bool { return !op.rendezvous }

// Waits lists what is pending and names no connection, and the handlers that are at work.
func (e *Engine) Waits() (waits []Wait, unlisted int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	l := lister{explainer: explainer{engine: e}}
	l.addQueues(&e.anyPeer.order, &e.anyProbes.order, &e.anyPeerWatches)
	for _, in := range e.inboxes {
		if in.atWork() {
			why := "it has not returned from one of this peer's messages"
			if n := in.queue.Len(); n > 0 {
				why += fmt.Sprintf(", and has %d more to take", n)
			}
			since := time.Duration(in.since.Load())
			l.waits = append(l.waits, Wait{in.last.Load(), since, fmt.Sprintf("handler for id %d", in.id), why})
		}
	}
	for _, s := range e.services {
		l.listJobs(s)
	}
	return l.waits, l.unlisted
}
