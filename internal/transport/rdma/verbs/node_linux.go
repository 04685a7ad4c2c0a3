package verbs

import (
	"slices"
	"sync"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

// node is what the links of one weft.Node share.
type node struct {
	Config
	port packet.Port

	known   addressList
	history history

	keepsDevices bool // Probe has succeeded, and Close has not been called.

	mu     sync.Mutex // Only rails that open or close take it.
	queues []*queues
}

// Provider returns the transport, for one node.
func Provider(cfg Config) transport.Provider {
	n := &node{Config: cfg}
	return transport.Provider{
		Name:    "verbs",
		Probe:   func() error { return headroom.Probe(n.probe) },
		Devices: deviceNames,
		Connect: n.connect,
		Close:   n.close,
	}
}

func (n *node) probe() error {
	n.keepDevices(true)
	_, err := n.addresses()
	n.keepDevices(err == nil)
	return err
}

func (n *node) close() {
	n.port.Close()
	n.keepDevices(false)
}

func (n *node) keepDevices(keep bool) {
	switch {
	case keep && !n.keepsDevices:
		countNodes(1)
	case !keep && n.keepsDevices:
		countNodes(-1)
	}
	n.keepsDevices = keep
}

// useQueues returns the node's queues on a device, for one more rail. That calls releaseQueues.
func (n *node) useQueues(d *device) (*queues, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	i := slices.IndexFunc(n.queues, func(q *queues) bool { return q.device == d && !q.broken.Load() })
	if i < 0 {
		q, err := newQueues(d, &n.port, n.Ordering)
		if err != nil {
			return nil, err
		}
		i, n.queues = len(n.queues), append(n.queues, q)
	}
	n.queues[i].users++
	return n.queues[i], nil
}

func (n *node) releaseQueues(q *queues) {
	n.mu.Lock()
	q.users--
	last := q.users == 0
	if last {
		n.queues = slices.DeleteFunc(n.queues, func(other *queues) bool { return other == q })
	}
	n.mu.Unlock()
	if last {
		q.close()
	}
}
