package wefttest

import (
	"context"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/connect/memory"
	"github.com/weftcomm/weft/wefttest/internal/memnet"
)

// Network is a set of nodes that can reach each other, and nothing else. Its methods are safe for concurrent use.
// They fail the test, with Fatal, if they are given a node of another network or a negative delay.
//
// It is like one machine that has every name and address. A node may listen at any "host:port" that is free,
// such as "cache-1:7000", and no name is looked up. Port 0 picks a free one, and an empty host stands for all.
// The address of a Unix socket is just a name, which a Dial must spell the same way, and makes no file.
// Listen fails with syscall.EADDRINUSE if the address is taken, and Dial with syscall.ECONNREFUSED if it is not.
//
// Each direction of a connection carries 16 MiB at a time, and has no limit on its rate.
type Network struct {
	tb      testing.TB // It is nil in the network of a Call.
	network *memnet.Network

	mu    sync.Mutex
	hosts map[*weft.Node]*memnet.Host
}

// NewNetwork returns a network with no nodes and no delay.
func NewNetwork(tb testing.TB) *Network {
	n := newNetwork()
	n.tb = tb
	tb.Cleanup(n.killAll)
	return n
}

func newNetwork() *Network {
	return &Network{network: memnet.New(), hosts: map[*weft.Node]*memnet.Host{}}
}

// Pair returns the two ends of a connection between two nodes, on a network of their own.
func Pair(tb testing.TB) (a, b *weft.Endpoint) {
	tb.Helper()
	n := NewNetwork(tb)
	return n.Connect(n.Open(weft.Config{}), n.Open(weft.Config{}))
}

// Open is weft.Open for a node of the network, and fails the test if a setting is bad. The node is killed when the
// test ends, after the cleanups that were registered since NewNetwork.
//
// Its path is "memory", whatever Config.Transports says, and its regions are served. There is no handshake, so
// credentials are not checked, and Endpoint.PeerCertificate is nil.
func (n *Network) Open(cfg weft.Config) *weft.Node {
	n.tb.Helper()
	node, err := n.open(cfg)
	if err != nil {
		n.tb.Fatalf("wefttest: open: %v", err)
	}
	return node
}

func (n *Network) open(cfg weft.Config) (*weft.Node, error) {
	host := n.network.AddHost()
	opened, err := memory.Open(cfg, host)
	if err != nil {
		return nil, err
	}
	node := opened.(*weft.Node)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.hosts[node] = host
	return node, nil
}

// Connect has x dial y, and returns x's endpoint and y's. It takes a round trip, and fails the test if the dial fails.
func (n *Network) Connect(x, y *weft.Node) (a, b *weft.Endpoint) {
	n.tb.Helper()
	n.host(x)
	n.host(y)
	a, b, err := connect(context.Background(), x, y)
	if err != nil {
		n.tb.Fatalf("wefttest: connect: %v", err)
	}
	return a, b
}

func connect(ctx context.Context, x, y *weft.Node) (a, b *weft.Endpoint, err error) {
	l, err := y.Listen("127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	defer l.Close()
	a, err = x.Dial(ctx, l.Addr().String())
	if err != nil {
		return nil, nil, err
	}
	b, err = l.Accept(ctx)
	return a, b, err
}

// SetDelay has all that is sent from now on take d to arrive, but never pass what was sent before it on its
// connection. A small message takes d. A Dial, a Flush and a small Call take twice that, and a message over
// Path.EagerLimit three times, since it waits for its receive.
func (n *Network) SetDelay(d time.Duration) {
	n.tb.Helper()
	n.checkDelay(d)
	n.network.SetDelay(d)
}

// SetDelayFrom is SetDelay for what one node sends to another. It holds until the next SetDelay.
func (n *Network) SetDelayFrom(from, to *weft.Node, d time.Duration) {
	n.tb.Helper()
	n.checkDelay(d)
	n.host(from).SetDelayTo(n.host(to), d)
}

func (n *Network) checkDelay(d time.Duration) {
	n.tb.Helper()
	if d < 0 {
		n.tb.Fatalf("wefttest: the delay is %v, and must not be negative", d)
	}
}

// Kill ends a node as the death of its process would. What it has sent still arrives, unless a stall of its own holds
// that back, and then its peers get weft.ErrPeerLost. Its addresses are free when Kill returns.
//
// Its endpoints are aborted and it is closed, so its own calls fail with net.ErrClosed, and its handlers' contexts
// end. Kill does not wait for the handlers. To restart a service, open another node.
func (n *Network) Kill(node *weft.Node) {
	n.tb.Helper()
	kill(node, n.host(node))
}

func kill(node *weft.Node, host *memnet.Host) {
	host.Kill()
	memory.AbortEndpoints(node)
	host.FailLinks() // A dial that was under way may have added an endpoint since.
	_ = node.Close() // It may be closed already, and is not meant to hand anything over.
}

func (n *Network) killAll() {
	n.mu.Lock()
	hosts := maps.Clone(n.hosts)
	n.mu.Unlock()
	// The stalls keep each node from seeing the others go, which it would count as losses.
	for _, host := range hosts {
		host.Stall()
	}
	for node := range hosts {
		memory.AbortEndpoints(node)
	}
	for node, host := range hosts {
		kill(node, host)
	}
}

// Cut breaks every connection between two nodes. What has yet to arrive is lost, and both sides get
// weft.ErrPeerLost with no delay. They can dial each other again.
func (n *Network) Cut(x, y *weft.Node) {
	n.tb.Helper()
	n.host(x).Cut(n.host(y))
}

// Stall makes a node look like a process that is stopped: it stays connected, and answers nothing. Whatever is sent
// to it or by it from now on is held back until Resume, and so are dials. Its goroutines go on running.
func (n *Network) Stall(node *weft.Node) {
	n.tb.Helper()
	n.host(node).Stall()
}

// Resume ends a stall. Nothing has been lost, and what was held back arrives after the delay.
func (n *Network) Resume(node *weft.Node) {
	n.tb.Helper()
	n.host(node).Resume()
}

// host returns a node's host, or fails the test.
func (n *Network) host(node *weft.Node) *memnet.Host {
	n.tb.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	host := n.hosts[node]
	if host == nil {
		n.tb.Fatal("wefttest: the node is not from this network's Open")
	}
	return host
}
