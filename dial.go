package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport/tcp"
)

// Dial connects to a Listener at "host:port", where host is a name or an IPv4
// or IPv6 address, or at a Unix socket's address as Listen takes it. It agrees with
// the listener on the best path, and does not wait for Accept. A node may dial itself,
// and two nodes that dial each other get two connections.
//
// The error wraps a *net.OpError. If the two sides share no path, it is
// errors.ErrUnsupported and lists what each offers. If their credentials do not
// agree, or the listener admits only another user, it is ErrCredentials. If either
// side is short of descriptors or memory, or too many endpoints wait for Accept, it
// is ErrLimit, and a later Dial may succeed.
func (n *Node) Dial(ctx context.Context, address string) (*Endpoint, error) {
	ep, err := n.dialInTime(ctx, networkOf(address), address)
	if err != nil {
		return nil, inOwnWords("dial "+address, err)
	}
	return ep, nil
}

// dialInTime dials within the limits of ctx, Config.HandshakeTimeout and the node's life.
func (n *Node) dialInTime(ctx context.Context, network, address string) (*Endpoint, *net.OpError) {
	limited, cancel := context.WithTimeout(ctx, n.config.HandshakeTimeout)
	defer cancel()
	defer context.AfterFunc(n.life, cancel)()

	ep, err := n.dialWithRetry(limited, network, address)
	if deadline, _ := limited.Deadline(); err != nil && !time.Now().Before(deadline) {
		<-limited.Done() // A socket can time out just ahead of its context.
	}
	switch {
	case err == nil:
		return ep, nil
	case n.life.Err() != nil:
		err = net.ErrClosed
	case ctx.Err() != nil:
		return nil, opError("dial", network, address, errs.Context(ctx))
	case limited.Err() != nil:
		err = fmt.Errorf("no handshake within %v (Config.HandshakeTimeout): %w", n.config.HandshakeTimeout, limited.Err())
	}
	failure := opError("dial", network, address, err)
	failure.Err = handshake.MarkShortage(failure.Err)
	return nil, failure
}

// dialWithRetry dials again for as long as a crowded listener may be dropping the connection. The listener
// cannot tell an unknown caller that stalls from a peer whose process or network is slow.
func (n *Node) dialWithRetry(ctx context.Context, network, address string) (*Endpoint, error) {
	for {
		began := time.Now()
		ep, err := n.dial(ctx, network, address)
		dropped := errors.Is(err, auth.ErrHungUp) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
		if !dropped || time.Since(began) < auth.Grace || ctx.Err() != nil {
			return ep, err
		}
	}
}

func (n *Node) dial(ctx context.Context, network, address string) (*Endpoint, error) {
	if err := n.life.Err(); err != nil {
		return nil, err
	}
	if n.host != nil {
		return n.dialInMemory(ctx, network, address)
	}
	err := headroom.Descriptors(1 + auth.LinkDescriptors)
	if err != nil {
		return nil, err
	}
	conn, host, err := openSocket(ctx, network, address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { auth.Interrupt(conn) })()
	result, err := n.side.Dial(ctx, conn, host)
	if err != nil {
		return nil, unwrapOpError(err)
	}
	return n.attach(result, nil, conn.LocalAddr(), conn.RemoteAddr())
}

// openSocket connects the socket of a handshake. It also returns the host that the listener's certificate must name.
func openSocket(ctx context.Context, network, address string) (_ auth.Conn, host string, err error) {
	if network == unixsock.Network {
		conn, err := unixsock.Dial(ctx, address)
		return conn, "localhost", err
	}
	// The descriptors are checked again, since other dials may take the spare ones
	// while a name is looked up.
	dialer := net.Dialer{Control: func(_, resolved string, socket syscall.RawConn) error {
		return cmp.Or(headroom.Descriptors(auth.LinkDescriptors), tcp.Prepare(socket, resolved))
	}}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, "", err
	}
	host, _, _ = net.SplitHostPort(address) // The address is valid, since it has been dialled.
	return conn.(*net.TCPConn), host, nil
}
