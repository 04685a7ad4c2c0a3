package weft

import (
	"context"
	"fmt"
	"net"
)

// DialContext is Dial for a byte stream, and returns a *Conn. It has the form of
// net.Dialer's, which http.Transport takes. The network is "tcp", since the
// handshake is, whatever path then carries the bytes.
func (n *Node) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if network != "tcp" {
		return nil, fmt.Errorf("weft: dial %s: %w", address, net.UnknownNetworkError(network))
	}
	ep, err := n.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	return ep.Conn(), nil
}

// Net returns l as a net.Listener, whose Accept returns each endpoint's *Conn.
func (l *Listener) Net() net.Listener { return netListener{l} }

type netListener struct{ *Listener }

func (l netListener) Accept() (net.Conn, error) {
	ep, err := l.Listener.Accept(context.Background())
	if err != nil {
		return nil, err
	}
	return ep.Conn(), nil
}
