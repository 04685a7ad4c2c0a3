package weft

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/progress"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// Node is a set of endpoints that are served together, and among which a
// receive can take a message from any peer. Most programs need one. A node
// moves data on one goroutine at a time, so open several to use several cores.
type Node struct {
	driver progress.Driver
	config Config
	side   handshake.Side

	refusals refusals

	snapshotBusy  chan struct{} // It is full while a snapshot is being taken.
	lockWaitSince atomic.Int64  // A snapshot has waited for the lock since this time, unless it is 0.
	watchdogDone  sync.WaitGroup

	life context.Context // It ends when Close begins.
	end  context.CancelFunc

	// The driver's lock guards the rest.
	spare        proto.FreeList[proto.Op] // These are for blocking calls.
	endpoints    map[*Endpoint]struct{}
	closedTotals []PathStats // These sum up the endpoints that have been forgotten.
	listeners    map[*Listener]struct{}
	// dispatchers has a channel for each handler id, which is closed when its latest goroutine has ended.
	dispatchers map[int]chan struct{}
	closed      bool
}

// Open returns a Node. It fails if a setting is bad, with errors.ErrUnsupported if none
// of the permitted transports can be used, and with ErrLimit if the process is short of
// descriptors or memory.
func Open(cfg Config) (*Node, error) {
	n, err := open(cfg)
	if err != nil {
		return nil, fmt.Errorf("weft: open: %w", handshake.MarkShortage(err))
	}
	return n, nil
}

func open(cfg Config) (*Node, error) {
	cfg, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	choices, err := probeTransports(cfg)
	if err != nil {
		return nil, err
	}
	if err := requireOne(choices); err != nil {
		return nil, err
	}
	credentials, err := auth.New(string(cfg.Secret), cfg.TLS)
	if err != nil {
		return nil, err
	}
	cfg.Secret, cfg.TLS = "", nil // No dump of the node may show them.
	n := &Node{
		config: cfg, endpoints: map[*Endpoint]struct{}{},
		listeners: map[*Listener]struct{}{}, dispatchers: map[int]chan struct{}{},
	}
	n.refusals.events = make(chan refusedCaller, maxRecentRefusals)
	n.driver.StageAll = cfg.StageGPU
	limit := wire.Credits{Messages: int64(cfg.MaxUnmatched), Bytes: int64(cfg.MaxUnmatchedBytes)}
	if err := n.driver.Start(limit); err != nil {
		return nil, err
	}
	n.side = handshake.Side{
		Choices: choices, Features: wire.KnownFeatures, Window: n.driver.Window(), PeerTimeout: cfg.PeerTimeout,
		Credentials: credentials, Cleartext: cfg.Cleartext && !cfg.Encrypt,
	}
	n.life, n.end = context.WithCancel(context.Background())
	n.snapshotBusy = make(chan struct{}, 1)
	for _, c := range choices {
		if c.Missing == "" {
			n.totalsFor(c.Name)
		}
	}
	if cfg.Watchdog > 0 {
		n.watchdogDone.Go(n.runWatchdog)
	}
	return n, nil
}

// Recv is Endpoint.RecvMatch for a message from any peer, which Status.Peer
// names. It goes on waiting when peers close or are lost, unless its message is
// on its way: then it fails, and Status.Peer says whose that was. A message goes
// to the oldest receive that matches it, whether of its endpoint or of the node.
func (n *Node) Recv(ctx context.Context, m Match, buf Buffer) (Status, error) {
	return n.recv(ctx, nil, m, buf)
}

// StartRecv begins Recv on r and does not wait.
func (n *Node) StartRecv(r *Request, m Match, buf Buffer) error {
	return n.startRecv(r, nil, m, buf)
}

// Probe is Endpoint.Probe for a message from any peer.
func (n *Node) Probe(ctx context.Context, m Match) (Status, error) { return n.probe(ctx, nil, m) }

// TryProbe is Endpoint.TryProbe for a message from any peer.
func (n *Node) TryProbe(m Match) (st Status, found bool, err error) { return n.tryProbe(nil, m) }

// Close closes the node's listeners and endpoints, and frees all that it
// holds. The endpoints share one Config.CloseTimeout. The error joins those of
// the endpoints that were still connected and could not hand over what they
// had sent.
//
// It refuses the keys of the node's regions from then on, but leaves their
// memory for Region.Close to free. It does not wait for handlers, which go on
// to take the messages that have arrived.
func (n *Node) Close() error {
	n.driver.Lock()
	if n.closed {
		n.driver.Unlock()
		return fmt.Errorf("weft: close node: %w", net.ErrClosed)
	}
	n.closed = true
	n.driver.Close(net.ErrClosed)
	listeners := slices.Collect(maps.Keys(n.listeners))
	n.driver.Unlock()

	n.end()
	for _, l := range listeners {
		_ = l.Close() // It fails only if it is closed already.
	}

	ctx, cancel := context.WithTimeout(context.Background(), n.config.CloseTimeout)
	defer cancel()
	n.driver.Lock()
	endpoints := slices.Collect(maps.Keys(n.endpoints))
	report := make([]bool, len(endpoints))
	for i, ep := range endpoints {
		report[i] = !ep.conn.Ended()
		ep.conn.Close()
	}
	var errs []error
	for i, ep := range endpoints {
		err := ep.finishClose(ctx)
		if report[i] {
			errs = append(errs, ep.closeFailure(err))
		}
	}
	n.driver.Unlock()
	n.driver.Stop()
	n.watchdogDone.Wait()
	for _, ep := range endpoints {
		ep.stream.stopDeadlines()
	}
	return errors.Join(errs...)
}

// attach makes an endpoint of a finished handshake, or closes its link.
func (n *Node) attach(r handshake.Result, local, remote net.Addr) (*Endpoint, error) {
	n.driver.Lock()
	defer n.driver.Unlock()
	if n.closed {
		r.Link.Close()
		return nil, net.ErrClosed
	}
	conn := n.driver.NewConn(r.Link, r.Window)
	ep := &Endpoint{node: n, conn: conn, local: local, remote: remote, certificate: r.Certificate}
	ep.conn.Owner, ep.stream.ep = ep, ep
	ep.path = Path{
		Transport: r.Transport, EagerLimit: ep.conn.Caps.MaxEager, Encrypted: r.Encrypted && r.Transport == "tcp",
		Version: r.Version, Features: uint64(r.Features),
	}
	for _, p := range r.Passed {
		ep.path.PassedOver = append(ep.path.PassedOver, Transport{Name: p.Name, Reason: p.Missing})
	}
	if err := n.driver.Add(ep.conn); err != nil {
		return nil, err
	}
	n.endpoints[ep], ep.totals = struct{}{}, n.totalsFor(r.Transport)
	return ep, nil
}
