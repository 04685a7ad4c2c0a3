package weft

import (
	"container/list"
	"fmt"
	"sync"

	"github.com/weftcomm/weft/internal/container"
)

const (
	// maxBacklog is how many endpoints may wait for Accept. For an unattended listener, it is how many
	// may have ended with data that the program has yet to take.
	maxBacklog = 4096

	// maxDeparted is how many other endpoints that have ended an unattended listener keeps for a late Accept.
	maxDeparted = 256

	// rechecks is how many endpoints that still hold data each departure looks at again, at the most.
	rechecks = 4
)

// backlogError refuses a caller for whom a backlog has no room.
type backlogError string

func (e backlogError) Error() string {
	return fmt.Sprintf("%v: %d %s", ErrLimit, maxBacklog, string(e))
}
func (backlogError) Unwrap() error { return ErrLimit }

const (
	errNotAccepted backlogError = "endpoints are waiting for Accept"
	errNotReceived backlogError = "peers have left messages or stream bytes that the program has not taken"
)

// backlog holds the endpoints of a listener that Accept has not returned.
//
// The listener is unattended while its node has a handler and Accept has never been called. Live endpoints are
// then not limited, and one that ends goes from ended to departed, by way of holding if it has data for the
// program. The node forgets it without closing it, so it works as before for whoever has it.
type backlog struct {
	node    *Node
	arrived chan struct{} // It has an element if waiting may have one.

	// mu guards the rest. It is taken after an endpoint's lock and the node's.
	mu       sync.Mutex
	places   int       // This many callers are admitted, and neither accepted nor dropped.
	waiting  list.List // Each is an *Endpoint, and the oldest is first.
	accepted bool      // Accept has been called.

	// These have elements of waiting, until Accept is called.
	ended, holding, departed container.FIFO[*list.Element]
	unsettled                int // This many have ended, and have not reached departed.
}

func newBacklog(n *Node) *backlog { return &backlog{node: n, arrived: make(chan struct{}, 1)} }

// reserve takes a place for a caller. Either add or release follows.
func (b *backlog) reserve() error {
	err := b.tryReserve()
	if err != nil {
		b.tidy(maxBacklog)
		err = b.tryReserve()
	}
	return err
}

func (b *backlog) tryReserve() error {
	hasHandlers := b.node.hasHandlers()
	b.mu.Lock()
	defer b.mu.Unlock()
	switch unattended := hasHandlers && !b.accepted; {
	case unattended && b.unsettled >= maxBacklog:
		return errNotReceived
	case !unattended && b.places >= maxBacklog:
		return errNotAccepted
	}
	b.places++
	return nil
}

// release gives back the place of a caller whose handshake has failed.
func (b *backlog) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.places--
}

// add has ep wait for Accept.
func (b *backlog) add(ep *Endpoint) {
	ep.member.Lock()
	defer ep.member.Unlock()
	b.mu.Lock()
	e := b.waiting.PushBack(ep)
	b.mu.Unlock()
	b.signal()
	ep.conn.OnEnded = func() { b.onEnded(e) }
	if ep.conn.Ended() {
		b.onEnded(e)
	}
}

func (b *backlog) signal() {
	select {
	case b.arrived <- struct{}{}:
	default:
	}
}

// attend notes a call of Accept. From then on the program is to accept and close every endpoint.
func (b *backlog) attend() {
	b.mu.Lock()
	defer b.mu.Unlock()
	var none container.FIFO[*list.Element]
	b.accepted = true
	b.ended, b.holding, b.departed = none, none, none
}

// take removes the oldest endpoint, and returns nil if there is none.
func (b *backlog) take() *Endpoint {
	b.mu.Lock()
	defer b.mu.Unlock()
	e := b.waiting.Front()
	if e == nil {
		return nil
	}
	if e.Next() != nil {
		b.signal() // Another Accept may be waiting.
	}
	b.places--
	return b.waiting.Remove(e).(*Endpoint)
}

// overdue counts the endpoints that the program is yet to accept, which is none if it need not.
// The caller holds the node's lock.
func (b *backlog) overdue() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.node.dispatchers) > 0 && !b.accepted {
		return 0
	}
	return b.waiting.Len()
}

// onEnded runs under the lock of e's endpoint, in the middle of a change, so it leaves the work to a goroutine.
func (b *backlog) onEnded(e *list.Element) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.accepted {
		return
	}
	b.ended.Push(e)
	b.unsettled++
	e.Value.(*Endpoint).member.Offload(func() { b.tidy(rechecks) }, func() {})
}

// tidy settles the endpoints that have just ended. Before that it tries those that held data, in turn,
// until it has met patience of them that still do.
func (b *backlog) tidy(patience int) {
	if !b.node.hasHandlers() {
		return
	}
	for patience > 0 {
		e := b.pop(&b.holding)
		if e == nil {
			break
		}
		if !b.settle(e) {
			patience--
		}
	}
	for e := b.pop(&b.ended); e != nil; e = b.pop(&b.ended) {
		b.settle(e)
	}
}

func (b *backlog) pop(queue *container.FIFO[*list.Element]) *list.Element {
	b.mu.Lock()
	defer b.mu.Unlock()
	if queue.Len() == 0 {
		return nil
	}
	return queue.Pop()
}

// settle moves an endpoint that has ended to departed, or to holding if it has data. It reports false for the latter.
func (b *backlog) settle(e *list.Element) bool {
	holds := e.Value.(*Endpoint).forgetUnlessUnread()
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.accepted:
		return true
	case holds:
		b.holding.Push(e)
		return false
	}
	b.unsettled--
	b.departed.Push(e)
	if b.departed.Len() > maxDeparted {
		b.waiting.Remove(b.departed.Pop())
		b.places--
	}
	return true
}

// forgetUnlessUnread has the node forget an endpoint that has ended, unless something can still be received
// from it. It reports whether the endpoint holds data for the program, which includes that for handlers.
func (ep *Endpoint) forgetUnlessUnread() (holds bool) {
	ep.member.Lock()
	defer ep.member.Unlock()
	if ep.conn.HasUnread() {
		return true
	}
	ep.member.Retire() // Node.Close may stop the driver as soon as the node has forgotten ep.
	ep.node.forget(ep)
	return ep.conn.HasUnhandled()
}

// hasHandlers reports whether the node has ever had a handler.
func (n *Node) hasHandlers() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.dispatchers) > 0
}
