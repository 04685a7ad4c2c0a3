package weft

import (
	"errors"
	"net"

	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
)

// JoinSimulated connects two nodes through the simulator. The count is of the
// frames that have reached b out of order.
func JoinSimulated(a, b *Node, cfg sim.Config) (epA, epB *Endpoint, overtaken func() int, err error) {
	linkA, linkB := sim.Pair(cfg)
	if err := errors.Join(linkA.AddBell(), linkB.AddBell()); err != nil {
		return nil, nil, nil, err
	}
	addrA, addrB := &net.UnixAddr{Name: "a"}, &net.UnixAddr{Name: "b"}
	epA, errA := a.attach(handshake.Result{Link: linkA, Transport: "sim", Window: b.side.Window}, addrA, addrB)
	epB, errB := b.attach(handshake.Result{Link: linkB, Transport: "sim", Window: a.side.Window}, addrB, addrA)
	return epA, epB, linkB.Overtaken, errors.Join(errA, errB)
}

// Replace has the node use another provider of the same name.
func (n *Node) Replace(p transport.Provider) {
	for i := range n.side.Choices {
		if n.side.Choices[i].Name == p.Name {
			n.side.Choices[i].Provider = p
		}
	}
}

// Refusals counts the connections that were turned away for a reason, and gives the
// latest one's error if the node remembers it.
func (n *Node) Refusals(reason string) (count int, latest error) {
	n.refusals.mu.Lock()
	defer n.refusals.mu.Unlock()
	for kind, c := range n.refusals.counts {
		if refusal(kind).String() == reason {
			count = int(c)
		}
	}
	for _, r := range n.refusals.recent {
		if r.reason.String() == reason {
			latest = r.err
		}
	}
	return count, latest
}

// Admitted is how many places of the backlog are taken.
func (l *Listener) Admitted() int { return len(l.places) }

// Seize takes the node's lock, as a call that is stuck in a driver would hold it.
func (n *Node) Seize() (release func()) {
	n.driver.Lock()
	return n.driver.Unlock
}
