package proto

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/weftcomm/weft/internal/container"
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
	ErrAbandoned   = errors.New("the caller has given the call up")
	ErrShutdown    = errors.New("the peer is shutting down")
)

// Clock is the exact time, which only calls need. SetClock gives an earlier reading of the same clock.
type Clock interface {
	// Now returns the time since some moment before the Engine was made.
	Now() time.Duration

	// At returns what Now will be at a deadline.
	At(deadline time.Time) time.Duration
}

// Engine is what the connections of one node share: the receives for any peer, the regions, and the
// handlers' queues. Its methods are safe for concurrent use, and their callers hold no connection's lock.
//
// Its own lock is taken after a connection's. It is held only to change queues, and never across a copy,
// a call of a link, or a wait. A message that meets a receive of its own connection does not take it.
type Engine struct {
	// Limit is what each peer may leave unmatched. The exported fields are set before the first NewConn.
	Limit wire.Credits

	// StageAll keeps GPU memory from being shared with peers, in either direction.
	StageAll bool

	// NewGPUMover makes a connection's GPU mover, when it first meets CUDA memory or a peer's share.
	NewGPUMover func(transport.GPUConn) transport.GPUMover

	// StartClock is called for the time after StopClock, until the next SetClock.
	StartClock func() time.Duration

	// Clock times the deadlines of calls.
	Clock Clock

	// UnixZero is the Unix time at which Clock read 0. If it is 0, calls have no stamps; see late.go.
	UnixZero time.Duration

	// Allocate returns the memory for a large reply. It is called with no lock.
	Allocate func(size int) ([]byte, error)

	// HandlerError returns the error of a call whose handler has failed.
	HandlerError func(code uint32, text string) error

	// Every connection reads these, and they seldom change.
	now          atomic.Int64          // See SetClock.
	anyPeerPosts atomic.Uint64         // This counts the receives for any peer. It changes under mu.
	closed       atomic.Pointer[error] // It is set under mu.
	draining     atomic.Bool           // See Drain.

	_ cpu.CacheLinePad

	// Reserve is how many more bytes may be set aside for messages whose receives could be
	// cancelled. The caller gives it its first value.
	Reserve atomic.Int64

	lastSerial atomic.Uint64 // This orders messages across connections.
	conns      atomic.Int64  // This many connections have not ended.

	mu      sync.Mutex
	pending int      // This many of the engine's own operations are pending.
	failed  Failures // This counts the failures of operations that name no connection.

	anyPeer       postedQueue // These posted receives name no connection.
	anyPeerFilter tagFilter   // It passes every tag that one of anyPeer matches.
	anyProbes     postedQueue
	unexpected    unexpectedQueue // This has every connection's messages, in order of arrival.

	regions        map[wire.Key]*Region
	anyPeerWatches container.List[Op]     // These watches name no connection.
	armedRegions   container.List[Region] // A goroutine sleeps on a word in each of these.
	lateChecks     int                    // Sweep has yet to check armedRegions this many times.

	handlers      []*handler // These are indexed by handler id, and nil where there has been no handler.
	inboxes       []*Inbox   // These are open, or their handlers may still be running.
	services      []*Service // So are these.
	leftoverBytes int        // See maxLeftover.

	_ cpu.CacheLinePad
}

// Window is the credit that the handshake grants each peer. It is a little
// over the limit, because credit goes back in batches.
func (e *Engine) Window() wire.Credits {
	batch := creditBatch(e.Limit)
	return wire.Credits{Messages: e.Limit.Messages + batch.Messages, Bytes: e.Limit.Bytes + batch.Bytes}
}

// Close fails the operations that name no connection, now and later, and
// closes every region.
func (e *Engine) Close(err error) {
	e.mu.Lock()
	e.closed.Store(&err)
	for _, q := range [...]*postedQueue{&e.anyPeer, &e.anyProbes} {
		for op := q.order.First(); op != nil; op = q.order.First() {
			e.unpost(op)
			e.finish(op, err)
		}
	}
	for _, h := range e.handlers {
		if h != nil {
			h.close()
		}
	}
	// The Revoke frames leave in this order, so it must not depend on the map's.
	byKey := func(a, b *Region) int { return bytes.Compare(a.Key[:], b.Key[:]) }
	regions := slices.SortedFunc(maps.Values(e.regions), byKey)
	e.mu.Unlock()

	for _, r := range regions {
		r.Close()
	}
}

// closeErr returns the error that Close was given, or nil before that.
func (e *Engine) closeErr() error {
	if err := e.closed.Load(); err != nil {
		return *err
	}
	return nil
}

// Cancel completes one of the engine's own operations at once, with cause unless it has just succeeded.
// If a connection has adopted the operation, Cancel only returns that connection, and Conn.Cancel is next.
func (e *Engine) Cancel(op *Op, cause error) (adopter *Conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if op.adopter != nil || !op.Running() {
		return op.adopter
	}
	switch op.Kind {
	case Watch:
		e.cancelWatch(op, cause)
	case Listen:
		op.leave()
		e.finish(op, cause)
	default:
		e.unpost(op)
		e.finish(op, cause)
	}
	return nil
}

// begin readies op as one of the engine's own operations. The caller holds e.mu.
func (e *Engine) begin(op *Op, kind Kind, from *Conn) error {
	switch {
	case op.Running():
		return ErrInUse
	case e.pending >= maxPending && kind != Listen: // A node at its limit must not lose a handler.
		return tooManyOps("node", e.pending)
	}
	e.pending++
	op.since, op.anyPeer, op.adopter = e.date(), true, nil
	op.start(kind, from)
	return nil
}

// finish completes one of the engine's own operations, which is in no queue. The caller holds e.mu.
func (e *Engine) finish(op *Op, err error) {
	e.pending--
	if op.Conn != nil {
		op.Conn.anyPeerFailed.count(op, err)
	} else {
		e.failed.count(op, err)
	}
	op.complete(err)
}

// Subscribe is Conn.Subscribe for one of the engine's own operations.
func (e *Engine) Subscribe(op *Op, w Waiter) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return op.subscribe(w)
}

// Unsubscribe undoes Subscribe, whether or not op has completed.
func (e *Engine) Unsubscribe(op *Op, w Waiter) {
	e.mu.Lock()
	defer e.mu.Unlock()
	op.unsubscribe(w)
}
