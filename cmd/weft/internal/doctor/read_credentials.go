package doctor

import (
	"crypto/x509"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
)

// credentials has what is judged of them, and so nothing that is secret.
type credentials struct {
	bad    bool // they cannot be read, which the check of the values reports
	secret bool
	short  bool
	modes  map[string]fs.FileMode // of the files that must be private, by variable

	chain     []*x509.Certificate // this side's own first
	untrusted error               // why this side would refuse that
	now       time.Time
}

// advisedSecret is the length that Config.Secret advises, which is more than it requires.
const advisedSecret = 32

// readCredentials reads this process's, as weft.Open does.
func readCredentials(now time.Time) credentials {
	secret, badSecret := auth.SecretFromEnv()
	config, badTLS := auth.TLSFromEnv()
	c := credentials{bad: badSecret != nil || badTLS != nil, secret: secret != "", short: len(secret) < advisedSecret, modes: map[string]fs.FileMode{}, now: now}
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
		if certificate, err := x509.ParseCertificate(der); err == nil { // the first has been parsed before
			c.chain = append(c.chain, certificate)
			between.AddCert(certificate)
		}
	}
	// A node is a client when it dials and a server when it listens.
	for _, use := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		if _, err := c.chain[0].Verify(x509.VerifyOptions{Roots: config.RootCAs, Intermediates: between, CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{use}}); err != nil {
			c.untrusted = err
		}
	}
	return c
}

var privateFiles = []string{"WEFT_SECRET_FILE", "WEFT_TLS_KEY"}

// nameOwnCertificate has this process expect its own certificate of a peer on loopback,
// which that seldom names.
func (h *host) nameOwnCertificate() {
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
		_ = os.Setenv("WEFT_TLS_SERVER_NAME", name) // if it is not valid, the dial says that the name is wrong
	}
}
