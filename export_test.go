package weft

import (
	"errors"
	"net"

	"github.com/weftcomm/weft/internal/handshake"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/sim"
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
