package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/diag/loss"
)

// A port is a node with at most one listener. It is all that a job needs of the network,
// but for symmetric regions, so that thousands of ranks can be simulated.
type port interface {
	listen(address string) (netip.AddrPort, error)
	accept(ctx context.Context) (link, error)
	dial(ctx context.Context, address string) (link, error)

	// dialRank is dial that waits for a process that is only stopped.
	dialRank(ctx context.Context, address string) (link, error)

	node() *weft.Node
	Close() error
}

// A link is an endpoint and its stream.
type link interface {
	io.ReadWriter
	Send(context.Context, weft.Tag, weft.Buffer) error
	Flush(context.Context) error

	// post begins to receive the next message, whatever its tag, and wait ends that.
	// They are for one goroutine at a time.
	post(weft.Buffer) error
	wait(context.Context) (weft.Status, error)

	// lost reports whether the peer has been found lost.
	lost() bool

	// watchLoss has f called before an operation returns that the peer is lost. Nil undoes that.
	watchLoss(f func())

	LocalAddr() net.Addr
	RemoteAddr() net.Addr
	SetName(string)
	Abort()
	endpoint() *weft.Endpoint
}

type nodePort struct {
	*weft.Node
	listener *weft.Listener
}

func openNode(cfg weft.Config) (port, error) {
	node, err := weft.Open(cfg)
	if err != nil {
		return nil, err
	}
	return &nodePort{Node: node}, nil
}

func (p *nodePort) listen(address string) (at netip.AddrPort, err error) {
	p.listener, err = p.Listen(address)
	if err != nil {
		return at, err
	}
	return addrPort(p.listener.Addr()), nil
}

func (p *nodePort) accept(ctx context.Context) (link, error) { return linkOf(p.listener.Accept(ctx)) }

func (p *nodePort) dial(ctx context.Context, address string) (link, error) {
	return linkOf(p.Dial(ctx, address))
}

const (
	// knockTimeout is how long a host has to take a connection, and then its process to hang up.
	knockTimeout = 2 * time.Second

	// maxStalls is how many handshakes in a row may time out with a process that runs. It may
	// have been stopped during the first.
	maxStalls = 2
)

// A stopped process answers no handshake, but its kernel takes connections, until their queue is full.
func (p *nodePort) dialRank(ctx context.Context, address string) (link, error) {
	for stalls := 0; ; {
		l, err := p.dial(ctx, address)
		if !errors.Is(err, context.DeadlineExceeded) {
			return l, err
		}
		hostAnswers, processRuns := knock(ctx, address)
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

// knock connects to a listener and ends its own side of the stream. A process that runs hangs up.
func knock(ctx context.Context, address string) (hostAnswers, processRuns bool) {
	conn, err := (&net.Dialer{Timeout: knockTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return false, false
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(knockTimeout)) // The read meets any error of these two.
	_ = conn.(*net.TCPConn).CloseWrite()
	_, err = io.Copy(io.Discard, conn)
	return true, err == nil
}

func (p *nodePort) node() *weft.Node { return p.Node }

func addrPort(a net.Addr) netip.AddrPort {
	at, _ := netip.ParseAddrPort(a.String()) // it is TCP's
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

type endpointLink struct {
	*weft.Endpoint
	receive weft.Request
}

func linkOf(ep *weft.Endpoint, err error) (link, error) {
	if err != nil {
		return nil, err
	}
	return &endpointLink{Endpoint: ep}, nil
}

func (l *endpointLink) Read(p []byte) (int, error)  { return l.Conn().Read(p) }
func (l *endpointLink) Write(p []byte) (int, error) { return l.Conn().Write(p) }
func (l *endpointLink) endpoint() *weft.Endpoint    { return l.Endpoint }

// lost asks for a message that no program is likely to have left unreceived, which would hide the error.
func (l *endpointLink) lost() bool {
	_, _, err := l.TryProbe(weft.Match{Tag: weft.AllBits - 0x5eed})
	return errors.Is(err, weft.ErrPeerLost)
}

func (l *endpointLink) watchLoss(f func()) {
	if f == nil {
		loss.Forget(l.Endpoint)
	} else {
		loss.Watch(l.Endpoint, f)
	}
}

func (l *endpointLink) post(buf weft.Buffer) error {
	return l.StartRecv(&l.receive, weft.Match{Ignore: weft.AllBits}, buf)
}

func (l *endpointLink) wait(ctx context.Context) (weft.Status, error) {
	st, err := l.receive.Wait(ctx)
	if err != nil && ctx.Err() != nil {
		l.receive.Cancel()
	}
	return st, err
}
