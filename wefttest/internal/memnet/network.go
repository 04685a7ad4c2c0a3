// Package memnet is a network in memory: its hosts and their faults (network.go), addresses (address.go),
// listening and dialling (connect.go), and links (link.go).
//
// It has no goroutines. It takes its time from package time, and sets a timer only for a frame or a dial that is
// on its way, so it works the same inside and outside a bubble of testing/synctest.
package memnet

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

// Network is a set of hosts. It is safe for concurrent use.
type Network struct {
	// mu guards the network with its hosts and links. It is taken after an endpoint's lock, and is never held
	// across a wait or a copy.
	mu          sync.Mutex
	delay       time.Duration
	delays      map[route]time.Duration // These take the place of delay.
	ports       map[address]*port
	portsPicked int
	resumed     chan struct{} // It is closed, and replaced, whenever a stall ends.
}

// route is one direction between two hosts.
type route struct{ from, to *Host }

// Host is one node's place on a Network. It implements memory.Host.
type Host struct {
	network *Network
	links   map[*link]struct{} // These are the host's ends of the links of which either end is open.
	stalled bool
	dead    bool
}

var (
	errKilled = fmt.Errorf("this node has been killed: %w", net.ErrClosed)
	errCut    = errors.New("the connection has been cut")
)

// New returns a network with no hosts and no delay.
func New() *Network {
	return &Network{delays: map[route]time.Duration{}, ports: map[address]*port{}, resumed: make(chan struct{})}
}

// AddHost returns a new host.
func (n *Network) AddHost() *Host { return &Host{network: n, links: map[*link]struct{}{}} }

// SetDelay sets the delay of every route, for what is sent from now on.
func (n *Network) SetDelay(d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.delay = d
	clear(n.delays)
}

// SetDelayTo is SetDelay for what h sends to one host.
func (h *Host) SetDelayTo(to *Host, d time.Duration) {
	n := h.network
	n.mu.Lock()
	defer n.mu.Unlock()
	n.delays[route{h, to}] = d
}

// delay returns how long the route takes.
func (r route) delay() time.Duration {
	n := r.from.network
	if d, ok := n.delays[r]; ok {
		return d
	}
	return n.delay
}

func (r route) stalled() bool { return r.from.stalled || r.to.stalled }

// Stall holds back whatever is sent to or by h from now on.
func (h *Host) Stall() {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	h.stalled = !h.dead
}

// Resume ends a stall. What was held back begins its way.
func (h *Host) Resume() {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	h.resume()
}

func (h *Host) resume() {
	if !h.stalled {
		return
	}
	h.stalled = false
	for l := range h.links {
		l.release()
		l.peer.release()
	}
	close(h.network.resumed)
	h.network.resumed = make(chan struct{})
}

// Cut fails both ends of every link between h and other, and drops what has yet to arrive.
func (h *Host) Cut(other *Host) {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	for l := range h.links {
		if l.peer.host == other {
			l.sever(errCut)
			l.peer.sever(errCut)
		}
	}
}

// Kill frees h's addresses, and lets nothing more leave it. Each peer gets what is on its way, and then the end
// of the link. The host's own ends notice nothing until FailLinks.
func (h *Host) Kill() {
	n := h.network
	n.mu.Lock()
	defer n.mu.Unlock()
	h.dead = true
	for at, p := range n.ports {
		if p.host == h {
			delete(n.ports, at)
		}
	}
	for l := range h.links {
		if h.stalled {
			l.peer.dropHeld()
		}
		l.hangUp()
	}
	h.resume()
}

// FailLinks fails h's own ends, after Kill.
func (h *Host) FailLinks() {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	for l := range h.links {
		l.sever(errKilled)
	}
}
