package doctor

import (
	"crypto/x509"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
)

// credentials holds the facts about this process's secret and certificate. It holds nothing that is secret.
type credentials struct {
	bad    bool // They cannot be read. The "values" check reports why.
	secret bool
	short  bool
	modes  map[string]fs.FileMode // The modes of the files that must be private, by the variable that names each.

	chain     []*x509.Certificate // This side's certificate, and then its intermediates.
	untrusted error               // Why the chain fails against this side's own authorities, or nil.
	now       time.Time
}

// advisedSecret is the length that Config.Secret advises, which is more than it requires.
const advisedSecret = 32

// readCredentials reads this process's credentials in the way that weft.Open does.
func readCredentials(now time.Time) credentials {
	secret, badSecret := auth.SecretFromEnv()
	config, badTLS := auth.TLSFromEnv()
	c := credentials{
		bad: badSecret != nil || badTLS != nil, secret: secret != "", short: len(secret) < advisedSecret,
		modes: map[string]fs.FileMode{}, now: now,
	}
	for _, variable := range privateFiles {
		if info, err := os.Stat(os.Getenv(variable)); err == nil && info.Mode().IsRegular() {
			c.modes[variable] = info.Mode().Perm()
		}
	}
	if config == nil {
		return c
	}
	between := x509.NewCertPool()
	for _, der := range config.Certificates[0].Certificate {
		// TLSFromEnv has parsed the first certificate, so the chain cannot end up empty.
		if certificate, err := x509.ParseCertificate(der); err == nil {
			c.chain = append(c.chain, certificate)
			between.AddCert(certificate)
		}
	}
	// A node is a client when it dials and a server when it listens.
	for _, use := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		options := x509.VerifyOptions{
			Roots: config.RootCAs, Intermediates: between, CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{use},
		}
		if _, err := c.chain[0].Verify(options); err != nil {
			c.untrusted = err
		}
	}
	return c
}

var privateFiles = []string{"WEFT_SECRET_FILE", "WEFT_TLS_KEY"}

// expectOwnCertificate sets the expected server name to a name in this process's own certificate. A spawned
// server has that certificate and is dialled on loopback, which certificates seldom name.
func (h *host) expectOwnCertificate() {
	if len(h.credentials.chain) == 0 {
		return
	}
	own, name := h.credentials.chain[0], ""
	if len(own.DNSNames) > 0 {
		name = strings.Replace(own.DNSNames[0], "*", "weft", 1)
	} else if len(own.IPAddresses) > 0 {
		name = own.IPAddresses[0].String()
	}
	if h.getenv("WEFT_TLS_SERVER_NAME") == "" {
		_ = os.Setenv("WEFT_TLS_SERVER_NAME", name) // If this fails, the dial reports that the name is wrong.
	}
}
