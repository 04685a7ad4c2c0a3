package weft

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/owner"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// Secret is a string that the nodes of a job share. Unless it is empty, fmt, slog and
// the text and JSON encoders give "[redacted]" for it. They cannot where fmt calls no
// method: in an unexported field, and under the verbs %p and %w.
type Secret string

const redacted = "[redacted]"

// String hides the secret.
func (s Secret) String() string {
	if s == "" {
		return ""
	}
	return redacted
}

// Format hides the secret.
func (s Secret) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, s.String()) }

// LogValue hides the secret.
func (s Secret) LogValue() slog.Value { return slog.StringValue(s.String()) }

// MarshalText hides the secret.
func (s Secret) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// PeerCertificate returns the certificate that the peer was verified by, or nil if
// the nodes have no Config.TLS. The caller must not change it.
func (ep *Endpoint) PeerCertificate() *x509.Certificate { return ep.certificate }

// resolveCredentials fills Secret and TLS if they are unset.
func (c *Config) resolveCredentials() (err error) {
	if c.Secret == "" {
		secret, err := auth.SecretFromEnv()
		if err != nil {
			return err
		}
		c.Secret = Secret(secret)
	}
	if c.TLS == nil {
		c.TLS, err = auth.TLSFromEnv()
		if err != nil {
			return err
		}
	}
	switch {
	case c.Secret == redacted:
		return errors.New("the secret is the text that is printed in place of one, " +
			"so it was lost in printing or encoding; string(secret) gives the real one")
	case c.Encrypt && c.Secret == "" && c.TLS == nil:
		return errors.New("encryption (Config.Encrypt or WEFT_ENCRYPT) needs credentials: " +
			"set a secret (Config.Secret or WEFT_SECRET) or TLS (Config.TLS or WEFT_TLS_CERT)")
	}
	return auth.CheckSecret(string(c.Secret))
}

// ownUserOnly reports whether the node's listeners admit only processes of its own user.
func (n *Node) ownUserOnly() bool { return n.side.Credentials == nil && !n.config.Insecure }

// notOwnUser is the refusal of a caller that is not known to be of the listener's user.
func notOwnUser(why error) error {
	if headroom.IsShortage(why) {
		return why
	}
	return fmt.Errorf("%w: a listener with no credentials admits only its own user, and %w; "+
		"give both sides the same WEFT_SECRET or Config.Secret, "+
		"or let anyone in with WEFT_INSECURE=1 or Config.Insecure on the listener", ErrCredentials, why)
}

// newOwnerFinder returns what checkOwner needs for a listener, or nil if the node needs no such check.
func (n *Node) newOwnerFinder(listener net.Addr) (*owner.Finder, error) {
	if !n.ownUserOnly() {
		return nil, nil //nolint:nilnil // Needing none is no error.
	}
	finder, err := owner.NewFinder(listener)
	if err != nil {
		return nil, notOwnUser(fmt.Errorf("this system does not say who calls (%w)", err))
	}
	return finder, nil
}

// checkOwner fails unless the other end of conn belongs to this process's user.
func checkOwner(finder *owner.Finder, conn net.Conn) error {
	theirs, err := finder.Caller(conn)
	if err != nil {
		return notOwnUser(fmt.Errorf("the caller's is unknown (%w)", err))
	}
	mine := os.Geteuid()
	if theirs != mine {
		return notOwnUser(fmt.Errorf("the caller is user %d, not %d", theirs, mine))
	}
	return nil
}

// checkExposure is called with the address that a listener is about to bind, resolved.
func (n *Node) checkExposure(address string) error {
	at, _ := netip.ParseAddrPort(address) // An empty host does not parse, and so does not count as loopback.
	if !n.ownUserOnly() || at.Addr().Unmap().IsLoopback() {
		return nil
	}
	return errors.New("a node with no credentials listens only on loopback: " +
		"set a secret (Config.Secret or WEFT_SECRET) or TLS (Config.TLS or WEFT_TLS_CERT), " +
		"or let in anyone who can reach the port with Config.Insecure or WEFT_INSECURE=1")
}
