package proto

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// These are exported and documented by package weft.
var (
	ErrTruncated   = errors.New("message truncated")
	ErrPeerLost    = errors.New("peer lost")
	ErrInterrupted = errors.New("transfer interrupted")
	ErrLimit       = headroom.ErrLimit
	ErrAccess      = errors.New("access refused")
	ErrKeyRefused  = errors.New("key refused")
	ErrNoHandler   = errors.New("no handler")
)

// maxPending is the most operations that an Engine holds at once.
const maxPending = 1 << 20

// Engine is the protocol state of one node.
type Engine struct {
	// Attention is set whenever Changed, Held or Transfers rises, so that the caller's fast path has only
	// one thing to test. The caller clears it.
	Attention bool

	// Failed counts the failures of operations that name no connection.
	Failed Failures

	// Limit is what each peer may leave unmatched. Set it before any Attach.
	Limit wire.Credits

	// Reserve is how many more bytes may be set aside for messages whose receives could be
	// cancelled. The caller gives it its first value.
	Reserve int

	// StageAll keeps GPU memory from being shared with peers, in either direction.
	StageAll bool

	// Want makes a poll stop when that operation completes. The frames behind
	// it stay in the link, where the next receive takes them with one copy.
	Want *Op

	// These two tell Repair what a panic has interrupted. Serving is the connection that is being polled,
	// which need not be the caller's own. inCopy is an operation that is in no queue while its buffer is copied.
	Serving *Conn
	inCopy  *Op

	// Changed lists the connections that have output to push, or have ended.
	// The caller empties it with TakeChanged.
	Changed []*Conn

	// Held is set when a link keeps a frame back. The caller clears it.
	Held bool

	// Transfers counts the operations that take more than one step, and so
	// need polling whether or not anyone waits.
	Transfers int

	now          time.Duration // See SetClock.
	clockStopped bool
	undated      []*time.Duration

	conns      int // This many connections have not ended.
	pending    int
	posts      uint64      // This orders posted receives across queues.
	lastSerial uint64      // This orders messages across queues.
	anyPeer    postedQueue // These posted receives name no connection.
	anyProbes  postedQueue
	unexpected unexpectedQueue // This has every connection's messages, in order of arrival.
	scratch    []byte          // One frame's payload is gathered here.
	pieces     [][]byte        // One frame's pieces are listed here.
	closed     error

	regions        map[wire.Key]*Region
	anyPeerWatches list[Op]     // These watches name no connection.
	armedRegions   list[Region] // A goroutine sleeps on a word in each of these.
	lateChecks     int          // Sweep has yet to check armedRegions this many times.
	inboxes        []*Inbox     // These are indexed by handler id, and nil where there is no handler.
	draining       []*Inbox     // These have closed, but their handlers may still be running.
	leftoverBytes  int          // See maxLeftover.
	spareServes    FreeList[Op] // These are for the peers' Read frames.
}

// Window is the credit that the handshake grants each peer. It is a little
// over the limit, because credit goes back in batches.
func (e *Engine) Window() wire.Credits {
	batch := creditBatch(e.Limit)
	return wire.Credits{Messages: e.Limit.Messages + batch.Messages, Bytes: e.Limit.Bytes + batch.Bytes}
}

// NewConn starts the protocol on a link. theirs is the credit that the peer granted in the handshake.
func (e *Engine) NewConn(link transport.Link, theirs wire.Credits) *Conn {
	c := &Conn{
		Link: link, Caps: link.Caps(), engine: e,
		credit: theirs, granted: e.Window(), batch: creditBatch(e.Limit),
	}
	e.conns++
	c.closed.Kind, c.closed.state, c.closed.Conn = closure, following, c
	c.sink = (*inbound)(c)
	c.peeker, _ = link.(transport.Peeker)
	c.gatherer, _ = link.(transport.Gatherer)
	c.mapper, _ = link.(transport.Mapper)
	c.mover = c.Caps.Mover
	c.stream.credit, c.stream.granted = wire.StreamWindow, wire.StreamWindow
	if c.Caps.MaxReorder > 0 {
		c.sink = &resequencer{inbound: (*inbound)(c)}
	}
	return c
}

// TakeChanged removes one connection from Changed, which is not empty.
func (e *Engine) TakeChanged() *Conn {
	last := len(e.Changed) - 1
	c := e.Changed[last]
	e.Changed[last], e.Changed = nil, e.Changed[:last]
	c.changed = false
	return c
}

// Close fails the operations that name no connection, now and later, and
// closes every region.
func (e *Engine) Close(err error) {
	e.closed = err
	e.failAll(&e.anyPeer, err)
	e.failAll(&e.anyProbes, err)
	// The Revoke frames leave in this order, so it must not depend on the map's.
	byKey := func(a, b *Region) int { return bytes.Compare(a.Key[:], b.Key[:]) }
	for _, r := range slices.SortedFunc(maps.Values(e.regions), byKey) {
		r.Close()
	}
	for id := range e.inboxes {
		e.CloseInbox(id)
	}
}

// Cancel completes op at once, with cause unless it has just succeeded. A receive gives its message back.
// Op.Grace says when it is better to wait a little first.
func (e *Engine) Cancel(op *Op, cause error) {
	c := op.Conn
	switch op.state {
	case idle, done:
	case posted:
		e.receives(c).remove(op)
		e.finish(op, cause)
	case probing:
		e.probes(c).remove(op)
		e.finish(op, cause)
	case queued, awaitingCTS, sendingData, inPlacePending, awaitingAck, awaitingReply, offloaded:
		c.giveUp(op, cause)
		c.pumpSoon()
	case receiving, claiming:
		e.Serving = c
		c.giveBack(op, cause)
		e.Serving = nil
	case waiting:
		op.leave()
		e.finish(op, cause)
	case watching:
		if !e.CheckWatch(op) {
			e.endWatch(op, cause)
		}
	case calling:
		c.calls.remove(op)
		e.finish(op, cause)
	case copying:
		op.gpu.pipe.Wait(op.gpu.ticket)
		c.finishRecv(op)
	case following, suspended, awaitingRestart:
		panic("proto: Cancel of a follower or a stand-in")
	}
}

// begin readies op for a new operation. If it cannot, beginError says why.
func (e *Engine) begin(op *Op, kind Kind, c *Conn) bool {
	if op.state > done || e.pending >= maxPending {
		return false
	}
	e.pending++
	e.date(&op.since)
	op.settled.Set(0)
	op.Kind, op.Conn, op.Described, op.place.item = kind, c, false, op
	return true
}

// Record makes op, which is not pending, the record of something that needed no Op.
func (op *Op) Record(kind Kind, c *Conn, size int, err error) {
	op.settled.Set(0)
	op.Kind, op.state, op.Err = kind, done, err
	op.describe(c, 0, size)
	if err == nil {
		op.settled.Set(1)
	}
}

// ErrInUse refuses to begin an Op that is pending.
var ErrInUse = errors.New("the request is still in use; wait for it or cancel it first")

func (e *Engine) beginError(op *Op) error {
	if op.state > done {
		return ErrInUse
	}
	return fmt.Errorf("%w: the node has %d operations pending", ErrLimit, e.pending)
}

// countTransfer counts op in Transfers, so that its link is polled until endTransfer.
func (e *Engine) countTransfer(op *Op) {
	if !op.transfer {
		op.transfer, e.Attention = true, true
		e.Transfers++
	}
}

func (e *Engine) endTransfer(op *Op) {
	if op.transfer {
		op.transfer = false
		e.Transfers--
	}
}

// finish completes op, which is in no queue.
func (e *Engine) finish(op *Op, err error) {
	if op.gpu.conn != nil {
		op.leaveGPU()
	}
	if op.task != nil {
		op.Conn.leaveMover(op)
	}
	e.pending--
	op.state, op.Err = done, err
	op.release()
	if err != nil {
		e.countFailure(op, err)
	} else if op.Described {
		op.settled.Set(1)
	}
}

func (e *Engine) failAll(q *postedQueue, err error) {
	for op := q.order.first(); op != nil; op = q.order.first() {
		q.remove(op)
		e.finish(op, err)
	}
}

// failWaiting completes the operations of q, which are all in the state waiting.
func (e *Engine) failWaiting(q *list[Op], err error) {
	for op := q.first(); op != nil; op = q.first() {
		op.leave()
		e.finish(op, err)
	}
}

// receives, probes and unexpectedFor return a connection's queue, or the node's if c is nil.
func (e *Engine) receives(c *Conn) *postedQueue {
	if c == nil {
		return &e.anyPeer
	}
	return &c.receives
}

func (e *Engine) probes(c *Conn) *postedQueue {
	if c == nil {
		return &e.anyProbes
	}
	return &c.probes
}

func (e *Engine) unexpectedFor(c *Conn) *unexpectedQueue {
	if c == nil {
		return &e.unexpected
	}
	return &c.unexpected
}
