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
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport/tcp"
)

// Dial connects to a Listener at "host:port", where host is a name or an IPv4
// or IPv6 address, and agrees with it on the best path. It does not
// wait for Accept. A node may dial itself, and two nodes that dial each other
// get two connections. If the two sides share no path, the error is
// errors.ErrUnsupported and lists what each offers. If their credentials do not
// agree, or the listener admits only another user, it is ErrCredentials. If either
// side is short of descriptors or memory, or too many endpoints wait for Accept, it
// is ErrLimit, and a later Dial may succeed.
func (n *Node) Dial(ctx context.Context, address string) (*Endpoint, error) {
	limited, cancel := context.WithTimeout(ctx, n.config.HandshakeTimeout)
	defer cancel()
	defer context.AfterFunc(n.life, cancel)()

	ep, err := n.dialWithRetry(limited, address)
	if deadline, _ := limited.Deadline(); err != nil && !time.Now().Before(deadline) {
		<-limited.Done() // A socket can time out just ahead of its context.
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
	return nil, fmt.Errorf("weft: dial %s: %w", address, handshake.MarkShortage(err))
}

// dialWithRetry dials again for as long as a crowded listener may be dropping the connection. The listener
// cannot tell an unknown caller that stalls from a peer whose process or network is slow.
func (n *Node) dialWithRetry(ctx context.Context, address string) (*Endpoint, error) {
	for {
		began := time.Now()
		ep, err := n.dial(ctx, address)
		dropped := errors.Is(err, auth.ErrHungUp) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
		if !dropped || time.Since(began) < auth.Grace || ctx.Err() != nil {
			return ep, err
		}
	}
}

func (n *Node) dial(ctx context.Context, address string) (*Endpoint, error) {
	if err := n.life.Err(); err != nil {
		return nil, err
	}
	if n.host != nil {
		return n.dialInMemory(ctx, address)
	}
	err := headroom.Descriptors(1 + auth.LinkDescriptors)
	if err != nil {
		return nil, err
	}
	// The descriptors are checked again, since other dials may take the spare ones
	// while a name is looked up.
	dialer := net.Dialer{Control: func(_, resolved string, socket syscall.RawConn) error {
		return cmp.Or(headroom.Descriptors(auth.LinkDescriptors), tcp.Prepare(socket, resolved))
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, unwrapOpError(err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { auth.Interrupt(conn) })()
	host, _, _ := net.SplitHostPort(address) // The address is valid, since it has been dialled.
	result, err := n.side.Dial(ctx, conn.(*net.TCPConn), host)
	if err != nil {
		return nil, unwrapOpError(err)
	}
	return n.attach(result, nil, conn.LocalAddr(), conn.RemoteAddr())
}

// unwrapOpError drops the operation and address from an error of package net, since the
// caller names them.
func unwrapOpError(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost
		return op.Err
	}
	return err
}
