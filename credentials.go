package weft

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"syscall"

	"github.com/weftcomm/weft/internal/auth"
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
		if c.TLS, err = auth.TLSFromEnv(); err != nil {
			return err
		}
	}
	switch {
	case c.Secret == redacted:
		return errors.New("the secret is the text that is printed in place of one, so it was lost in printing or encoding; string(secret) gives the real one")
	case c.Encrypt && c.Secret == "" && c.TLS == nil:
		return errors.New("encryption (Config.Encrypt or WEFT_ENCRYPT) needs credentials: set a secret (Config.Secret or WEFT_SECRET) or TLS (Config.TLS or WEFT_TLS_CERT)")
	}
	return nil
}

// checkExposure is called with the address that a listener is about to bind, resolved.
func (n *Node) checkExposure(_, address string, _ syscall.RawConn) error {
	at, _ := netip.ParseAddrPort(address) // an empty host does not parse, and is no loopback
	if n.side.Credentials != nil || n.config.Insecure || at.Addr().Unmap().IsLoopback() {
		return nil
	}
	return errors.New("a node with no credentials listens only on loopback: set a secret (Config.Secret or WEFT_SECRET) " +
		"or TLS (Config.TLS or WEFT_TLS_CERT), or let in anyone who can reach the port with Config.Insecure or WEFT_INSECURE=1")
}
