package ofi

import (
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/sys/libfabric"
)

// sparePeers is how many addresses are inserted between two looks for those that are no longer used. They are not
// removed at once, since some providers then drop a connection on which the peer may be dialling again.
const sparePeers = 64

// maxUnusedPeers is how many unused addresses an endpoint that cannot remove them has before it is replaced.
const maxUnusedPeers = 4096

// peerTable is an endpoint's address vector. Many links can have the same peer, and not every provider counts that.
type peerTable struct {
	endpoint *libfabric.Endpoint
	calls    sync.Locker // This is the lock under which the endpoint is polled.
	replace  func()      // It has the endpoint replaced, and does not wait for that.

	mu       sync.Mutex
	byName   map[string]*peer
	inserted int
	closed   bool
}

// peer is an entry of a peerTable.
type peer struct {
	address   libfabric.Address
	users     atomic.Int32
	outOfStep atomic.Bool // A failed send has used up a message number, for which the peer would wait for ever.
}

// use returns the entry for a peer's endpoint. The caller releases it when no operation to that peer is left.
func (t *peerTable) use(name []byte) (*peer, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return nil, errReplaced
	}
	p := t.byName[string(name)]
	if p == nil {
		t.inserted++
		if t.inserted%sparePeers == 0 {
			t.prune()
		}
		t.calls.Lock() // Up to version 2.2, EFA's provider reads its addresses without a lock as it polls.
		address, err := t.endpoint.Insert(name)
		t.calls.Unlock()
		if err != nil {
			return nil, err
		}
		if t.byName == nil {
			t.byName = map[string]*peer{}
		}
		p = &peer{address: address}
		t.byName[string(name)] = p
	}
	p.users.Add(1)
	return p, nil
}

// release needs no lock. p may be nil.
func (p *peer) release() {
	if p != nil {
		p.users.Add(-1)
	}
}

// prune removes the entries that have no users. Two names may stand for one address, which is removed only once.
func (t *peerTable) prune() {
	if t.endpoint.NumbersMessages() {
		if t.unused() >= maxUnusedPeers {
			t.replace()
		}
		return
	}
	keep := map[libfabric.Address]bool{}
	for _, p := range t.byName {
		keep[p.address] = keep[p.address] || p.users.Load() > 0
	}
	for name, p := range t.byName {
		if !keep[p.address] {
			delete(t.byName, name)
		}
	}
	for address, kept := range keep {
		if !kept {
			t.calls.Lock()
			t.endpoint.Remove(address)
			t.calls.Unlock()
		}
	}
}

func (t *peerTable) unused() (n int) {
	for _, p := range t.byName {
		if p.users.Load() == 0 {
			n++
		}
	}
	return n
}

// close comes before that of the endpoint.
func (t *peerTable) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
}
