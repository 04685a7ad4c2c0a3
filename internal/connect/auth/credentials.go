package auth

import (
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/weftcomm/weft/internal/wire"
)

// ErrRefused means that one side did not accept the other's credentials, or their lack.
var ErrRefused = errors.New("credentials refused")

// The two sides must stretch a secret alike. The rounds take a few milliseconds, which
// slows a guesser down and is no substitute for a random secret.
const (
	stretchSalt   = "weft shared secret, version 1"
	stretchRounds = 1 << 14
)

// MinSecret is the fewest characters in a secret. Whoever poses as a listener gets a proof against
// which to try guesses at leisure, and 16 random hex digits, stretched, outlast that.
const MinSecret = 16

// MakeSecret is a command that prints a good secret.
const MakeSecret = "openssl rand -hex 32"

// CheckSecret refuses a secret that is short enough to guess. An empty one stands for none.
func CheckSecret(secret string) error {
	length := len(secret) // A secret that is not text has a character in each byte.
	if utf8.ValidString(secret) {
		length = utf8.RuneCountInString(strings.TrimSpace(secret))
	}
	if secret == "" || length >= MinSecret {
		return nil
	}
	return fmt.Errorf("the secret (Config.Secret, WEFT_SECRET or WEFT_SECRET_FILE) is short enough to guess: "+
		"it needs at least %d characters; make one with `%s`", MinSecret, MakeSecret)
}

// Credentials are what one side proves and requires. They are safe for concurrent use.
type Credentials struct {
	opening        wire.Opening
	key            *[sha256.Size]byte // It is behind a pointer so that fmt never prints it.
	client, server *tls.Config
}

// New returns the credentials of a side that has a secret, a configuration for
// mutual TLS, or both. With neither it returns nil. It does not change cfg.
func New(secret string, cfg *tls.Config) (*Credentials, error) {
	if secret == "" && cfg == nil {
		return nil, nil //nolint:nilnil // having none is no error
	}
	err := CheckSecret(secret)
	if err != nil {
		return nil, err
	}
	c := &Credentials{opening: wire.Opening{Version: version, Secret: secret != "", TLS: cfg != nil}}
	if secret != "" {
		key, err := pbkdf2.Key(sha256.New, secret, []byte(stretchSalt), stretchRounds, sha256.Size)
		if err != nil {
			return nil, fmt.Errorf("stretching the secret: %w", err)
		}
		c.key = (*[sha256.Size]byte)(key)
	}
	if cfg == nil {
		c.client, c.server, err = anonymous()
	} else {
		c.server, err = mutual(cfg)
		c.client = c.server
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

// anonymous returns configurations whose certificate means nothing. The proofs
// of the secret, which are bound to the connection, stand in for it.
func anonymous() (client, server *tls.Config, err error) {
	public, private, err := ed25519.GenerateKey(nil)
	var der []byte
	if err == nil {
		der, err = x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), public, private)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("making a throw-away certificate: %w", err)
	}
	certificates := []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}
	return requireTLS13(&tls.Config{InsecureSkipVerify: true}), requireTLS13(&tls.Config{Certificates: certificates}), nil
}

// mutual returns a copy of cfg with which each side verifies the other.
func mutual(cfg *tls.Config) (*tls.Config, error) {
	c := requireTLS13(cfg.Clone())
	// Left nil, either pool would mean every public authority.
	if c.ClientCAs == nil {
		c.ClientCAs = c.RootCAs
	} else if c.RootCAs == nil {
		c.RootCAs = c.ClientCAs
	}
	switch {
	case c.MaxVersion != 0 && c.MaxVersion < c.MinVersion:
		return nil, errors.New("Config.TLS has a MaxVersion below TLS 1.3, which Weft needs")
	case len(c.Certificates) == 0 && c.GetCertificate == nil && c.GetClientCertificate == nil:
		return nil, errors.New("Config.TLS has no certificate, and both sides of a connection need one")
	case c.InsecureSkipVerify && c.VerifyConnection == nil && c.VerifyPeerCertificate == nil:
		return nil, errors.New("Config.TLS verifies nothing: " +
			"it has InsecureSkipVerify, and neither VerifyConnection nor VerifyPeerCertificate")
	case c.ClientCAs != nil:
		c.ClientAuth = tls.RequireAndVerifyClientCert
	case c.InsecureSkipVerify:
		c.ClientAuth = tls.RequireAnyClientCert // The program's own function verifies it.
	default:
		return nil, errors.New("Config.TLS names no authority to trust: set RootCAs or ClientCAs")
	}
	if choose := c.GetConfigForClient; choose != nil {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := choose(hello)
			if chosen == nil || err != nil {
				return nil, err
			}
			return mutual(chosen)
		}
	}
	return c, nil
}

// requireTLS13 restricts c to full handshakes of TLS 1.3 or later, and to records of full size.
func requireTLS13(c *tls.Config) *tls.Config {
	c.MinVersion = max(c.MinVersion, tls.VersionTLS13)
	c.SessionTicketsDisabled, c.ClientSessionCache = true, nil
	c.DynamicRecordSizingDisabled = true
	return c
}
