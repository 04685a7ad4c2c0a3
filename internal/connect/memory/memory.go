// Package memory is the seam between package weft and the network of package wefttest. It keeps the hooks out of
// the public API, and the network out of programs that do not test.
package memory

import (
	"context"
	"net"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Transport is the name of the path.
const Transport = "memory"

// Package weft sets these. Each node is a *weft.Node.
var (
	// Open takes a weft.Config, and returns a node that listens and dials through host.
	Open func(config any, host Host) (node any, err error)

	// AbortEndpoints aborts every endpoint that the node has.
	AbortEndpoints func(node any)
)

// Host is one node's place on a network. Each call takes the credit that the node grants its peers.
type Host interface {
	// Listen takes an address. Each dial to it then calls answer, which must not block. The link is answer's
	// to close, and an error refuses the dial.
	Listen(address string, window wire.Credits, answer func(Connection) error) (Port, error)

	// Dial connects to an address, or fails with the context's error.
	Dial(ctx context.Context, address string, window wire.Credits) (Connection, error)
}

// Port is an address that a Host listens on.
type Port interface {
	Addr() net.Addr

	// Close frees the address, and returns when no dial is being answered. It may be called again.
	Close()
}

// Connection is one side's part of a dial.
type Connection struct {
	Link          transport.Link // It is a transport.Notifier.
	Window        wire.Credits   // This is the credit that the peer grants.
	Local, Remote net.Addr
}
