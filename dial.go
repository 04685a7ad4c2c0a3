package weft

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/sys/headroom"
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

	ep, err := n.dialUntilHeard(limited, address)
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
	return nil, fmt.Errorf("weft: dial %s: %w", address, handshake.MarkShortage(err))
}

// dialUntilHeard dials again for as long as a crowded listener may be dropping it. The listener
// cannot tell a stranger that stalls from a peer whose process or network is slow.
func (n *Node) dialUntilHeard(ctx context.Context, address string) (*Endpoint, error) {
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
	err := headroom.Descriptors(1 + auth.LinkDescriptors)
	if err != nil {
		return nil, err
	}
	// While a name is looked up, other dials may take what could be spared.
	dialer := net.Dialer{Control: func(string, string, syscall.RawConn) error {
		return headroom.Descriptors(auth.LinkDescriptors)
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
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
	return n.attachWithin(ctx, result, conn.LocalAddr(), conn.RemoteAddr())
}

// attachWithin is attach for a caller that waits only until ctx ends. The work is another
// goroutine's, since the node's lock takes no context and a driver's call can hold it for long.
func (n *Node) attachWithin(ctx context.Context, r handshake.Result, local, remote net.Addr) (*Endpoint, error) {
	var ep *Endpoint
	attached := make(chan error)
	go func() {
		var err error
		ep, err = n.attach(r, local, remote)
		select {
		case attached <- err:
		case <-ctx.Done():
			if err == nil {
				ep.Abort()
			}
		}
	}()
	select {
	case err := <-attached:
		return ep, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// bare drops the operation and address from an error of package net, since the
// caller names them.
func bare(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost
		return op.Err
	}
	return err
}
