package sim

import (
	"errors"
	"sync"

	"github.com/weftcomm/weft/internal/transport"
)

// Network gives simulated links to the nodes of one process. Its zero value is ready for use.
type Network struct {
	ends sync.Map // It maps an end to its *Link.
}

// end names one side of a connection to a listener.
type end struct {
	listener string
	dialled  bool
}

// Expect makes the path that the next connection to a listener's address will get.
func (n *Network) Expect(address string, c Config) (dialler, listener *Link) {
	dialler, listener = Pair(c)
	n.ends.Store(end{address, true}, dialler)
	n.ends.Store(end{address, false}, listener)
	return dialler, listener
}

// Provider returns the transport "sim".
func (n *Network) Provider() transport.Provider {
	return transport.Provider{Name: "sim", Probe: func() error { return nil }, Connect: n.connect}
}

func (n *Network) connect(s transport.Setup) (transport.Link, error) {
	address := s.Conn.LocalAddr()
	if s.Dialled {
		address = s.Conn.RemoteAddr()
	}
	value, found := n.ends.LoadAndDelete(end{address.String(), s.Dialled})
	if !found {
		return nil, errors.New("no simulated path is expected at this address")
	}
	link := value.(*Link)
	err := link.AddBell()
	if err != nil {
		return nil, err
	}
	return link, nil
}
