package weft

import (
	"context"
	"net"
	"syscall"

	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/connect/memory"
	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file listens and dials for the nodes of package wefttest, which have a memory.Host in place of sockets.

func init() {
	memory.Open = func(config any, host memory.Host) (any, error) { return open(config.(Config), host) }
	memory.AbortEndpoints = func(node any) {
		for _, ep := range node.(*Node).listEndpoints() {
			ep.Abort()
		}
	}
}

// memoryOnly is the transports of a node in memory.
var memoryOnly = []handshake.Choice{{Provider: transport.Provider{Name: memory.Transport}}}

func (n *Node) listenInMemory(address string) (*Listener, error) {
	l := &Listener{node: n, backlog: newBacklog(n)}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil, net.ErrClosed
	}
	port, err := n.host.Listen(address, n.side.Window, l.answerInMemory)
	if err != nil {
		return nil, err
	}
	l.memoryAddr = port.Addr()
	l.life, l.end = context.WithCancel(context.Background())
	n.listeners[l] = struct{}{}
	l.tasks.Go(func() {
		<-l.life.Done()
		port.Close()
	})
	return l, nil
}

// answerInMemory makes an endpoint that waits for Accept, or closes the link.
func (l *Listener) answerInMemory(c memory.Connection) error {
	if err := l.backlog.reserve(); err != nil {
		c.Link.Close()
		l.noteRefusal(c.Remote, err)
		return err
	}
	ep, err := l.node.attachInMemory(c, l)
	if err != nil {
		l.backlog.release()
		return syscall.ECONNREFUSED // This node is closing, but net.ErrClosed would say that the dialler's is.
	}
	l.backlog.add(ep)
	return nil
}

func (n *Node) dialInMemory(ctx context.Context, network, address string) (*Endpoint, error) {
	if network == unixsock.Network && !unixsock.IsAddress(address) {
		address = "unix:" + address
	}
	c, err := n.host.Dial(ctx, address, n.side.Window)
	if err != nil {
		return nil, err
	}
	return n.attachInMemory(c, nil)
}

func (n *Node) attachInMemory(c memory.Connection, l *Listener) (*Endpoint, error) {
	agreed := handshake.Result{
		Link: c.Link, Transport: memory.Transport, Window: c.Window,
		Version: wire.NewestVersion, Features: n.side.Features,
	}
	return n.attach(agreed, l, c.Local, c.Remote)
}
