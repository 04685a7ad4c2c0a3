// Package control is a job's control plane, through which the ranks learn each other's addresses, and agree on
// whom to blame when the job fails.
//
// Rank 0 runs a [Coordinator] (coordinator.go), to which every rank's [Client] has a control connection
// (client.go). The messages on it are in record.go.
//
//  1. A rank finds the coordinator (search.go, banner.go) and registers (join.go). The coordinator sends
//     every rank the table of addresses (table.go).
//  2. A rank counts its collective calls (call.go), and tells the coordinator of any failure (failure.go).
//  3. The coordinator checks the suspects (coordinator_suspect.go), and sends all ranks one failure report
//     (coordinator_report.go), which becomes their error (error.go).
//  4. Without a coordinator, the ranks forward the report to each other (relay.go).
package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/host"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/retry"
)

// A Config says how a rank joins its job.
type Config struct {
	Rank, Size     int
	Host           string     // The name of this host.
	HostID         string     // It is the same at the ranks that share a host.
	IP             netip.Addr // Where the rank listens. If zero, it is the address that reaches the coordinator.
	OneHost        bool       // The job keeps to loopback.
	HasCredentials bool       // The ranks authenticate each other.

	Targets     []Target     // Where the coordinator may be, best first. There is at least one.
	Guessed     bool         // The targets are various addresses of rank 0's host, which other hosts may not all reach.
	Coordinator *Coordinator // Nil except at rank 0. Join takes it over, even if it fails.

	Node, ControlNode weft.Config // The settings for connections to peers, and for that to the coordinator.
	Open              func(weft.Config) (peer.Node, error)
}

// A joiner holds the state of a Join that is under way. If that fails, undo frees it.
type joiner struct {
	Config
	controlNode peer.Node
	control     *Client
	nodes       []peer.Node // Indexed by nodeRole.
	route       route
	preference  *peer.Preference // Both nodes share it.
}

// Join registers a rank with the coordinator, and returns when the job has begun.
func Join(ctx context.Context, cfg Config) (_ *Client, err error) {
	jn := &joiner{Config: cfg, preference: new(peer.Preference)}
	jn.controlNode, err = cfg.Open(controlConfig(cfg.ControlNode, leaveTimeout))
	if err == nil {
		err = jn.register(ctx)
	}
	if err != nil {
		jn.undo()
		return nil, err
	}
	ctl := jn.control
	ctl.relay = &relay{control: ctl, forwarded: make(chan struct{}), shared: make(chan struct{})}
	ctl.Program = jn.newSet(programNode)
	ctl.Internal = jn.newSet(internalNode)
	ctl.Program.Start()
	ctl.Internal.Start()
	ctl.Internal.Go(ctl.watchWithoutCoordinator)
	return ctl, nil
}

// controlConfig returns the settings for the nodes of control connections, which are mostly idle and carry
// none of the program's data. Over TCP each costs rank 0 a few KiB, where RDMA would take a queue pair and its
// buffers.
func controlConfig(cfg weft.Config, closeTimeout time.Duration) weft.Config {
	cfg.Transports, cfg.Logger, cfg.CloseTimeout = []string{"tcp"}, slog.New(slog.DiscardHandler), closeTimeout
	return cfg
}

// register connects to the coordinator, and returns once the table has arrived.
func (jn *joiner) register(ctx context.Context) error {
	var e entry
	var latest error
	for range retry.Attempts(ctx, firstPause, longestPause) {
		c, banner, err := jn.search(ctx)
		if errors.Is(err, weft.ErrCredentials) && ctx.Err() == nil {
			return err
		}
		if err != nil {
			if latest == nil || !errors.Is(err, ctx.Err()) {
				latest = err
			}
			break
		}
		local, dialled := peer.AddrPort(c.LocalAddr()).Addr(), peer.AddrPort(c.RemoteAddr()).Addr()
		jn.route = findRoute(local, dialled, banner.Addresses, host.Addresses)
		if jn.nodes == nil {
			e, err = jn.listen()
			if err != nil {
				return err
			}
		}
		hello := record{Kind: kindHello, Rank: jn.Rank, Size: jn.Size, Entry: e.String(), HostID: jn.HostID}
		jn.control = jn.newClient(c, hello)
		err = jn.awaitTable(ctx)
		if err == nil || jn.control.heard.Load() || ctx.Err() != nil {
			return err
		}
		c.Abort()
		jn.control, latest = nil, errors.New("what listens there hangs up, as an earlier job does")
	}
	const format = "rank 0 has not arrived at %s, cannot be reached there, or has given the job up"
	blamed := &Error{Ranks: []int{0}, Text: fmt.Sprintf(format, jn.Targets[0].Address)}
	if latest != nil {
		blamed.Text += " (" + latest.Error() + ")"
	}
	if errors.Is(latest, weft.ErrCredentials) {
		blamed.Causes = []error{weft.ErrCredentials}
	}
	return blamed.With(errs.Context(ctx))
}

// listen opens the program's node and the internal one, and returns the entry that says where they listen.
func (jn *joiner) listen() (entry, error) {
	name := strings.ReplaceAll(printable(jn.Host, maxHost), " ", "_")
	ip, err := jn.listenAddress(jn.route)
	if err != nil {
		return entry{}, err
	}
	e := entry{host: cmp.Or(name, "unnamed"), ip: ip}
	bind := ""
	if e.ip.IsValid() {
		bind = e.ip.String()
	}
	for role := range nodeRoles {
		p, err := jn.Open(jn.Node)
		if err != nil {
			return e, err
		}
		jn.nodes = append(jn.nodes, p)
		at, err := p.Listen(net.JoinHostPort(bind, "0"))
		if err != nil {
			return e, err
		}
		e.ports[role] = at.Port()
	}
	return e, nil
}

// awaitTable waits for the table. If the deadline passes first, it tells the coordinator, which then names the
// missing ranks or begins a partial job.
func (jn *joiner) awaitTable(ctx context.Context) error {
	ctl := jn.control
	select {
	case <-ctl.joined:
	case <-ctl.health.Done():
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.Canceled) {
			return errs.Context(ctx)
		}
		ctl.send(record{Kind: kindCallError})
		select {
		case <-ctl.health.Done():
		case <-ctl.ended:
		case <-ctl.joined:
		case <-time.After(decisionTimeout):
		}
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done() // Another rank's timer can fire first, though its deadline is later.
	}
	err := ctl.Failure(errs.Context(ctx))
	switch {
	case closed(ctl.joined):
		return nil
	case err != nil:
		return err
	}
	return (&Error{Ranks: []int{0}, Text: "rank 0 does not answer, and may be stopped"}).With(errs.Context(ctx))
}

var errAbsent = fmt.Errorf("the job began without it: %w", weft.ErrPeerLost)

// newSet returns the Set that connects a node to the other ranks' nodes of the same role.
func (jn *joiner) newSet(role nodeRole) *peer.Set {
	ctl, way := jn.control, jn.route
	addresses := func(rank int) (addresses []string, _ error) {
		e, arrived := ctl.table.entry(rank)
		if !arrived {
			return nil, errAbsent
		}
		ips := way.rankZero
		if e.ip.IsValid() {
			ips = []netip.Addr{rezone(e.ip, way.local)}
		}
		for _, ip := range ips {
			addresses = append(addresses, netip.AddrPortFrom(ip, e.ports[role]).String())
		}
		return addresses, nil
	}
	return peer.NewSet(jn.nodes[role], peer.Config{
		Job: ctl.job, Rank: ctl.rank, Size: ctl.size, Preference: jn.preference,
		Addresses: addresses, Name: ctl.Name, OnLoss: ctl.handleLoss, ReadRelay: ctl.relay.read,
	})
}

func (jn *joiner) undo() {
	for _, p := range jn.nodes {
		_ = p.Close() // The node has carried no data.
	}
	if jn.control != nil {
		jn.control.leave()
		return
	}
	if jn.controlNode != nil {
		_ = jn.controlNode.Close()
	}
	if jn.Coordinator != nil {
		jn.Coordinator.Wait()
	}
}
