// Package authtest makes certificates for tests of credentials.
package authtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Authority issues certificates.
type Authority struct {
	tb   testing.TB
	root tls.Certificate
}

// NewAuthority returns an authority that no other trusts.
func NewAuthority(tb testing.TB) *Authority {
	a := &Authority{tb: tb}
	a.root = a.issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "authority"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	return a
}

func (a *Authority) ok(err error) {
	if err != nil {
		a.tb.Fatal(err)
	}
}

func (a *Authority) issue(template *x509.Certificate) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	a.ok(err)
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	parent, signer := a.root.Leaf, a.root.PrivateKey
	if parent == nil {
		parent, signer = template, key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	a.ok(err)
	leaf, err := x509.ParseCertificate(der)
	a.ok(err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

// Config trusts the authority, and has a new certificate for name and for 127.0.0.1.
func (a *Authority) Config(name string) *tls.Config {
	pool := x509.NewCertPool()
	pool.AddCert(a.root.Leaf)
	leaf := a.issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	})
	return &tls.Config{Certificates: []tls.Certificate{leaf}, RootCAs: pool}
}

// Env is Config as WEFT_TLS_ variables, each as NAME=VALUE.
func (a *Authority) Env(name string) []string {
	leaf, dir := a.Config(name).Certificates[0], a.tb.TempDir()
	key, err := x509.MarshalPKCS8PrivateKey(leaf.PrivateKey)
	a.ok(err)
	write := func(variable, kind string, der []byte) string {
		path := filepath.Join(dir, variable)
		a.ok(os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return variable + "=" + path
	}
	return []string{
		write("WEFT_TLS_CERT", "CERTIFICATE", leaf.Certificate[0]),
		write("WEFT_TLS_KEY", "PRIVATE KEY", key),
		write("WEFT_TLS_CA", "CERTIFICATE", a.root.Certificate[0]),
	}
}
