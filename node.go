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
	"time"

	"github.com/weftcomm/weft/internal/bulk/gpumover"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/connect/memory"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/diag/eventlog"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/progress"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// Node is a set of endpoints that are served together, and among which a
// receive can take a message from any peer. Most programs need one. Goroutines
// that use different endpoints of a node move data on different cores at once.
type Node struct {
	engine proto.Engine
	driver progress.Driver
	config Config
	side   handshake.Side
	host   memory.Host // It is nil unless the node is of package wefttest.

	clock    clock
	contexts handlerContexts
	refusals refusals
	events   eventlog.Log

	snapshotBusy  chan struct{} // It is full while a snapshot is being taken.
	lockWaitSince atomic.Int64  // A snapshot has waited for a lock since this time, unless it is 0.
	watchdogDone  sync.WaitGroup

	life context.Context // It ends when Close begins.
	end  context.CancelFunc

	// mu guards the rest. It is taken after an endpoint's lock.
	mu           sync.Mutex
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
	n, err := open(cfg, nil)
	if err != nil {
		return nil, fmt.Errorf("weft: open: %w", handshake.MarkShortage(err))
	}
	return n, nil
}

// open opens a node. It is in memory unless host is nil.
func open(cfg Config, host memory.Host) (_ *Node, err error) {
	cfg, err = cfg.resolve()
	if err != nil {
		return nil, err
	}
	choices := memoryOnly
	if host == nil {
		choices, err = probeTransports(cfg)
	}
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			closeTransports(choices)
		}
	}()
	if err := requireOne(choices); err != nil {
		return nil, err
	}
	if err := checkDevices(cfg, choices); err != nil {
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
	if host == nil {
		n.clock.epoch = sys.Epoch()
		n.engine.UnixZero = time.Duration(time.Now().UnixNano()) - n.clock.Now()
	} else {
		n.clock.epoch = time.Now() // Its calls have no stamps, so that each takes just the delay that its test has set.
	}
	n.engine.Clock, n.engine.Allocate, n.engine.HandlerError = &n.clock, allocate, handlerError
	n.engine.StageAll = cfg.StageGPU
	n.engine.NewGPUMover = gpumover.New
	n.engine.Limit = wire.Credits{Messages: int64(cfg.MaxUnmatched), Bytes: int64(cfg.MaxUnmatchedBytes)}
	n.engine.Reserve.Store(proto.MaxReserved)
	n.host = host
	if host != nil {
		n.driver.StartInMemory(&n.engine)
	} else if err := n.driver.Start(&n.engine); err != nil {
		return nil, err
	}
	n.side = handshake.Side{
		Choices: choices, Features: wire.KnownFeatures, Window: n.engine.Window(), PeerTimeout: cfg.PeerTimeout,
		Credentials: credentials, Cleartext: cfg.Cleartext && !cfg.Encrypt, Stripes: cfg.Stripes,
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

// Close closes the node's listeners and endpoints, and frees all that it
// holds. The endpoints share one Config.CloseTimeout. The error joins those of
// the endpoints that were still connected and could not hand over what they
// had sent.
//
// It refuses the keys of the node's regions from then on, but leaves their
// memory for Region.Close to free. It does not wait for handlers, which go on
// to take the messages that have arrived. Shutdown waits for them.
func (n *Node) Close() error {
	first, err := n.close(context.Background())
	if !first {
		return fmt.Errorf("weft: close node: %w", net.ErrClosed)
	}
	return err
}

// close reports whether it was the first to be called. If the context ends, it aborts the endpoints that are left.
func (n *Node) close(ctx context.Context) (first bool, err error) {
	n.mu.Lock()
	again := n.closed
	n.closed = true
	listeners := slices.Collect(maps.Keys(n.listeners))
	n.mu.Unlock()
	if again {
		return false, nil
	}
	n.engine.Close(net.ErrClosed)
	n.end()
	n.contexts.release()
	for _, l := range listeners {
		_ = l.Close() // It fails only if it is closed already.
	}
	err = n.closeEndpoints(ctx)
	n.driver.Stop()
	closeTransports(n.side.Choices)
	mapped.AwaitUnmaps()
	n.watchdogDone.Wait()
	if !n.events.Close(ctx) {
		err = errors.Join(err, fmt.Errorf("the logger has not taken every event: %w", errs.Context(ctx)))
	}
	return true, err
}

// closeEndpoints closes all endpoints at once.
func (n *Node) closeEndpoints(ctx context.Context) error {
	early := ctx.Done() != nil
	ctx, cancel := context.WithTimeout(ctx, n.config.CloseTimeout)
	defer cancel()
	endpoints := n.listEndpoints()
	connected := make([]bool, len(endpoints))
	for i, ep := range endpoints {
		ep.withLock(func() {
			connected[i] = !ep.conn.Ended()
			ep.conn.Close()
		})
	}
	var errs []error
	for i, ep := range endpoints {
		var err error
		ep.withLock(func() { err = ep.awaitEnd(ctx, early) })
		if connected[i] {
			errs = append(errs, ep.closeFailure(err))
		}
		ep.stream.stopDeadlines()
	}
	return errors.Join(errs...)
}

func (n *Node) listEndpoints() []*Endpoint {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Keys(n.endpoints))
}

// attach makes an endpoint of a finished handshake, or closes its link. For a Dial, l is nil.
func (n *Node) attach(r handshake.Result, l *Listener, local, remote net.Addr) (*Endpoint, error) {
	ep := &Endpoint{node: n, local: local, remote: remote, certificate: r.Certificate, done: make(chan struct{})}
	ep.conn = n.engine.NewConn(r.Link, r.Window, &ep.member)
	ep.conn.Owner, ep.stream.ep = ep, ep
	ep.conn.OnOver = ep.onOver
	ep.conn.Active.SetClockLag(r.ClockLag)
	ep.member.Init(&n.driver, ep.conn)
	ep.path = Path{
		Transport: r.Transport, EagerLimit: ep.conn.Caps.MaxEager, Encrypted: r.Encrypted && r.Transport == "tcp",
		Version: r.Version, Features: uint64(r.Features),
	}
	for _, p := range r.Passed {
		ep.path.PassedOver = append(ep.path.PassedOver, Transport{Name: p.Name, Reason: p.Missing})
	}
	if r.Stripes != nil {
		ep.useStripes(*r.Stripes, l)
	}
	ep.logPath()
	ep.watchFallbacks()
	ep.member.Lock()
	defer ep.member.Unlock()
	if err := n.enrol(ep); err != nil {
		ep.conn.Abort(err)
		ep.member.FreeLink()
		return nil, err
	}
	return ep, nil
}

// enrol has the node serve ep, whose lock the caller holds.
func (n *Node) enrol(ep *Endpoint) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return net.ErrClosed
	}
	if err := n.driver.Add(&ep.member); err != nil {
		return err
	}
	n.endpoints[ep], ep.totals = struct{}{}, n.totalsFor(ep.path.Transport)
	return nil
}
