package weft

import (
	"context"
	"net"

	"github.com/weftcomm/weft/internal/connect/unixsock"
)

// DialContext is Dial for a byte stream, and returns a *Conn. It has the form of
// net.Dialer's, which http.Transport takes, and its error is a *net.OpError.
//
// The network is that of the handshake, whatever path then carries the bytes. With "tcp"
// the address is any that Dial takes. "tcp4" and "tcp6" keep to one version of IP.
// With "unix" the address is a socket's path, with or without "unix:" before it.
func (n *Node) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	switch network {
	case "tcp":
		network = networkOf(address)
	case "tcp4", "tcp6", unixsock.Network:
	default:
		return nil, &net.OpError{Op: "dial", Net: network, Err: net.UnknownNetworkError(network)}
	}
	ep, err := n.dialInTime(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return ep.Conn(), nil
}

// Net returns l as a net.Listener, whose Accept returns each endpoint's *Conn. Its errors are *net.OpError.
func (l *Listener) Net() net.Listener { return netListener{l} }

type netListener struct{ *Listener }

func (l netListener) Accept() (net.Conn, error) {
	ep, err := l.accept(context.Background())
	if err != nil {
		return nil, err
	}
	return ep.Conn(), nil
}

func (l netListener) Close() error {
	if !l.close() {
		return l.failure("close", net.ErrClosed)
	}
	return nil
}
