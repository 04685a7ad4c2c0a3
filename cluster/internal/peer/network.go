package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/diag/eventlog"
	"github.com/weftcomm/weft/internal/diag/loss"
)

// A Node is a weft.Node with at most one listener. Apart from symmetric regions, a job uses the network
// only through this interface, so that tests can simulate thousands of ranks.
type Node interface {
	Listen(address string) (netip.AddrPort, error)
	StopListening() // It leaves the connections that Accept has returned.
	Accept(ctx context.Context) (Conn, error)
	Dial(ctx context.Context, address string) (Conn, error)

	// DialRank is like Dial, but keeps waiting for a process that is only stopped.
	DialRank(ctx context.Context, address string) (Conn, error)

	Weft() *weft.Node
	Close() error
}

// A Conn is an endpoint together with its byte stream.
type Conn interface {
	io.ReadWriter
	Send(context.Context, weft.Tag, weft.Buffer) error
	Flush(context.Context) error

	// Post posts a receive for the next message, whatever its tag, and Wait waits for that receive. Only one
	// goroutine at a time may use them.
	Post(weft.Buffer) error
	Wait(context.Context) (weft.Status, error)

	// Lost reports whether the peer has been found lost.
	Lost() bool

	// WatchLoss registers f, which runs before an operation returns that the peer is lost. Nil removes it.
	WatchLoss(f func())

	LocalAddr() net.Addr
	RemoteAddr() net.Addr
	SetName(string)
	Abort()
	Weft() *weft.Endpoint
}

type realNode struct {
	node     *weft.Node
	listener *weft.Listener
}

// Open returns a Node on the real network.
func Open(cfg weft.Config) (Node, error) {
	// A job reports the ranks that it loses, and itself aborts one of two dials that cross.
	cfg.Logger = eventlog.Demote(cfg.Logger, eventlog.Departures)
	node, err := weft.Open(cfg)
	if err != nil {
		return nil, err
	}
	return &realNode{node: node}, nil
}

func (n *realNode) Listen(address string) (at netip.AddrPort, err error) {
	n.listener, err = n.node.Listen(address)
	if err != nil {
		return at, err
	}
	return AddrPort(n.listener.Addr()), nil
}

func (n *realNode) StopListening() { _ = n.listener.Close() } // It fails only if the node has closed.

func (n *realNode) Accept(ctx context.Context) (Conn, error) { return connOf(n.listener.Accept(ctx)) }

func (n *realNode) Dial(ctx context.Context, address string) (Conn, error) {
	return connOf(n.node.Dial(ctx, address))
}

const (
	// probeTimeout is how long a host has to accept a probe's connection, and then its process to hang up.
	probeTimeout = 2 * time.Second

	// maxStalls is how many handshakes in a row may time out with a process that is running. One is not
	// enough, because the process may have been stopped during it.
	maxStalls = 2
)

// DialRank probes the listener after each handshake that times out. A stopped process answers no handshake,
// but its kernel accepts connections until their queue is full.
func (n *realNode) DialRank(ctx context.Context, address string) (Conn, error) {
	for stalls := 0; ; {
		c, err := n.Dial(ctx, address)
		if !errors.Is(err, context.DeadlineExceeded) {
			return c, err
		}
		hostAnswers, processRuns := probe(ctx, address)
		switch {
		case !hostAnswers:
			return nil, err
		case !processRuns:
			stalls = 0
		default:
			stalls++
		}
		if stalls == maxStalls {
			return nil, fmt.Errorf("%w; small packets reach its process, so the path's MTU is probably too small", err)
		}
	}
}

// probe connects to a listener and ends its own side of the stream. A process that is running then hangs up.
func probe(ctx context.Context, address string) (hostAnswers, processRuns bool) {
	socket, err := (&net.Dialer{Timeout: probeTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return false, false
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	_ = socket.SetDeadline(time.Now().Add(probeTimeout)) // The read meets any error of these two calls.
	_ = socket.(*net.TCPConn).CloseWrite()
	_, err = io.Copy(io.Discard, socket)
	return true, err == nil
}

func (n *realNode) Weft() *weft.Node { return n.node }
func (n *realNode) Close() error     { return n.node.Close() }

// AddrPort converts a TCP address. An IPv4 address is never mapped into IPv6.
func AddrPort(a net.Addr) netip.AddrPort {
	at, _ := netip.ParseAddrPort(a.String()) // A TCP address always parses.
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

type endpointConn struct {
	*weft.Endpoint
	receive weft.Request
}

func connOf(ep *weft.Endpoint, err error) (Conn, error) {
	if err != nil {
		return nil, err
	}
	return &endpointConn{Endpoint: ep}, nil
}

func (c *endpointConn) Read(p []byte) (int, error)  { return c.Conn().Read(p) }
func (c *endpointConn) Write(p []byte) (int, error) { return c.Conn().Write(p) }
func (c *endpointConn) Weft() *weft.Endpoint        { return c.Endpoint }

// Lost probes for a tag that no program is likely to use, since an unexpected message that matched would hide
// the endpoint's error.
func (c *endpointConn) Lost() bool {
	_, _, err := c.TryProbe(weft.Match{Tag: weft.AllBits - 0x5eed})
	return errors.Is(err, weft.ErrPeerLost)
}

func (c *endpointConn) WatchLoss(f func()) {
	if f == nil {
		loss.Forget(c.Endpoint)
	} else {
		loss.Watch(c.Endpoint, f)
	}
}

func (c *endpointConn) Post(buf weft.Buffer) error {
	return c.StartRecv(&c.receive, weft.Match{Ignore: weft.AllBits}, buf)
}

func (c *endpointConn) Wait(ctx context.Context) (weft.Status, error) {
	st, err := c.receive.Wait(ctx)
	if err != nil && ctx.Err() != nil {
		c.receive.Cancel()
	}
	return st, err
}
