package transport

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
)

// Provider makes the links of one transport.
type Provider struct {
	Name string

	// Private says that no network sees its data in the clear if Setup.Encrypt is set.
	Private bool

	// Striped says that its large messages may take further TCP connections (package stripe).
	Striped bool

	// OverUnix says that Connect also works if Setup.Conn is a Unix socket. Otherwise that is a *net.TCPConn.
	OverUnix bool

	// Probe tries out what the transport needs of this host. Its error says what is missing.
	Probe func() error

	// Devices, unless it is nil, says that Config.Devices applies to the transport. It lists the names that the
	// transport's library has for this host's devices, whether or not they work.
	Devices func() []string

	// Connect runs on both sides at once, and returns this side's link. The two sides must take turns to send
	// on s.Tokens, the listener first. If Connect fails, the handshake tells the peer why and tries the next
	// transport.
	Connect func(s Setup) (Link, error)

	// Close, unless it is nil, frees what the node's links have shared. It follows the last poll of the node.
	Close func()
}

// Setup is what a Provider gets from the handshake.
type Setup struct {
	// Context ends when the handshake is given up. Tokens and Conn fail then, and any other wait in Connect
	// must end too.
	Context context.Context

	Tokens  TokenExchange
	Dialled bool // This side is the dialler.

	// Conn is the handshake's connection. The handshake closes it at the end,
	// so a link that uses it keeps a duplicate, and leaves it alone until its
	// first Post or Poll.
	Conn auth.Conn

	// Encrypt, if not nil, must protect all that a link sends over Conn.
	Encrypt *auth.Ciphers

	// PeerTimeout is how long this side tolerates a silent host, and RemotePeerTimeout is how long the peer does.
	PeerTimeout, RemotePeerTimeout time.Duration

	// MayUseTCP says that both sides let Conn carry data, should the transport fail.
	MayUseTCP bool
}

// Local returns this side's address in a handshake over TCP.
func (s Setup) Local() netip.Addr { return s.Conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap() }

// TokenExchange carries tokens, which are a transport's own set-up messages, between the two sides of a
// Connect. ReceiveToken fails if the peer's Connect has failed.
type TokenExchange interface {
	SendToken(token []byte) error
	ReceiveToken() ([]byte, error)
}
