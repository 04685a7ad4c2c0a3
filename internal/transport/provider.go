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

	// Probe tries what the transport needs of this host, and says what is
	// missing.
	Probe func() error

	// Connect runs on both sides at once. Its turns on s.Talk must alternate,
	// the listener's first. If it fails, the handshake tells the peer why and
	// tries the next transport.
	Connect func(s Setup) (Link, error)
}

// Setup is what a Provider gets from the handshake.
type Setup struct {
	// Context ends when the handshake is given up. Talk and Conn fail then, and any
	// other wait of Connect must end too.
	Context context.Context

	Tokens  TokenExchange
	Dialled bool // this side dialled

	// Conn is the handshake's connection. The handshake closes it at the end,
	// so a link that uses it keeps a duplicate, and leaves it alone until its
	// first Post or Poll.
	Conn *net.TCPConn

	// Encrypt, if not nil, must protect all that a link sends over Conn.
	Encrypt *auth.Ciphers

	// PeerTimeout is how long this side bears a silent host, and RemotePeerTimeout
	// how long the peer does.
	PeerTimeout, RemotePeerTimeout time.Duration

	// MayUseTCP says that both sides let Conn carry data, should the transport fail.
	MayUseTCP bool
}

// Local returns this side's address in the handshake.
func (s Setup) Local() netip.Addr { return s.Conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap() }

// TokenExchange carries tokens between the two sides of a Connect. Hear fails if the
// peer's Connect has failed.
type TokenExchange interface {
	SendToken(token []byte) error
	ReceiveToken() ([]byte, error)
}
