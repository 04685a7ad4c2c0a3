package ofi

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

// node is what the links of one weft.Node share.
type node struct {
	Config
	port    packet.Port
	opening turn // It is taken while a device is opened.

	mu       sync.Mutex
	devices  []*device
	domains  []*bulkDomain
	failedAt map[option]time.Duration // The device carried no test packet at this time.
}

// Provider returns the transport, for one node.
func Provider(cfg Config) transport.Provider {
	n := &node{Config: cfg, opening: make(turn, 1), failedAt: map[option]time.Duration{}}
	return transport.Provider{
		Name:    "ofi",
		Probe:   func() error { return headroom.Probe(n.probe) },
		Devices: deviceNames,
		Connect: n.connect,
		Close:   n.port.Close,
	}
}

func (n *node) probe() error {
	_, err := n.options(context.Background(), "")
	return err
}

// useDevice returns the node's endpoint on a device, for one more rail. That calls releaseDevice.
func (n *node) useDevice(ctx context.Context, o option) (*device, error) {
	if d := n.findDevice(o); d != nil {
		return d, nil
	}
	if err := n.opening.take(ctx); err != nil {
		return nil, err
	}
	defer n.opening.end()
	if d := n.findDevice(o); d != nil {
		return d, nil
	}
	d, err := openDevice(o, &n.port)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	d.users, n.devices = 1, append(n.devices, d)
	return d, nil
}

func (n *node) findDevice(o option) *device {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, d := range n.devices {
		if d.option == o && !d.wornOut.Load() {
			d.users++
			return d
		}
	}
	return nil
}

func (n *node) releaseDevice(d *device) {
	n.mu.Lock()
	d.users--
	last := d.users == 0
	if last {
		n.devices = slices.DeleteFunc(n.devices, func(other *device) bool { return other == d })
	}
	n.mu.Unlock()
	if last {
		d.close()
	}
}

// maxGenerations bounds the endpoints for packets on one device that retire leads to. A path that keeps failing would
// otherwise have each new link keep one more open.
const maxGenerations = 4

// retire has new rails get another endpoint than d, unless its device has too many. It reports whether they will.
func (n *node) retire(d *device) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	generations := 0
	for _, other := range n.devices {
		if other.option == d.option {
			generations++
		}
	}
	if generations < maxGenerations {
		d.wornOut.Store(true)
	}
	return d.wornOut.Load()
}

// useDomain returns the node's bulkDomain for an offer. The caller must Release it.
func (n *node) useDomain(offer libfabric.Offer) *bulkDomain {
	n.mu.Lock()
	defer n.mu.Unlock()
	i := slices.IndexFunc(n.domains, func(d *bulkDomain) bool { return d.offer == offer })
	if i < 0 {
		i, n.domains = len(n.domains), append(n.domains, newBulkDomain(n, offer))
	}
	n.domains[i].users++
	return n.domains[i]
}

// doubtTime is how long a device that has failed its test is tried after the others.
const doubtTime = time.Minute

// noteFailure follows a failed test on a device. If the device has other rails, the fault is likely the peer's.
func (n *node) noteFailure(d *device) {
	if d.carriesPackets() {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.failedAt[d.option] = sys.Now()
}

// doubtfulLast moves the devices that have failed of late to the end.
func (n *node) doubtfulLast(options []option) []option {
	n.mu.Lock()
	defer n.mu.Unlock()
	var good, doubtful []option
	for _, o := range options {
		if at, failed := n.failedAt[o]; failed && sys.Now()-at < doubtTime {
			doubtful = append(doubtful, o)
		} else {
			good = append(good, o)
		}
	}
	return append(good, doubtful...)
}
