package weft

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/weftcomm/weft/internal/auth"
)

// Dial connects to a Listener at "host:port", where host is a name or an IPv4
// or IPv6 address, and agrees with it on the best path. It does not
// wait for Accept. A node may dial itself, and two nodes that dial each other
// get two connections. If the two sides share no path, the error is
// errors.ErrUnsupported and lists what each offers. If their credentials do not
// agree, it is ErrCredentials.
func (n *Node) Dial(ctx context.Context, address string) (*Endpoint, error) {
	limited, cancel := context.WithTimeout(ctx, n.config.HandshakeTimeout)
	defer cancel()
	defer context.AfterFunc(n.life, cancel)()

	ep, err := n.dial(limited, address)
	if deadline, _ := limited.Deadline(); err != nil && !time.Now().Before(deadline) {
		<-limited.Done() // a socket can time out just ahead of its context
	}
	switch {
	case err == nil:
		return ep, nil
	case n.life.Err() != nil:
		err = net.ErrClosed
	case ctx.Err() != nil:
		err = ctx.Err()
	case limited.Err() != nil:
		err = fmt.Errorf("no handshake within %v (Config.HandshakeTimeout): %w", n.config.HandshakeTimeout, limited.Err())
	}
	return nil, fmt.Errorf("weft: dial %s: %w", address, err)
}

func (n *Node) dial(ctx context.Context, address string) (*Endpoint, error) {
	if err := n.life.Err(); err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, bare(err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { auth.Interrupt(conn) })()
	host, _, _ := net.SplitHostPort(address) // it has been dialled
	result, err := n.side.Dial(ctx, conn.(*net.TCPConn), host)
	if err != nil {
		return nil, bare(err)
	}
	return n.attach(result, conn.LocalAddr(), conn.RemoteAddr())
}

// bare drops the operation and address from an error of package net, since the
// caller names them.
func bare(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost
		return op.Err
	}
	return err
}
