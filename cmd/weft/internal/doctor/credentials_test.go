package doctor

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/authtest"
)

func withCredentials(t *testing.T, at time.Duration, environ ...string) *host {
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	return &host{environ: environ, credentials: readCredentials(time.Now().Add(at))}
}

// The authority's certificates last from an hour ago for 25 hours.
func TestCertificates(t *testing.T) {
	files := authtest.NewAuthority(t).Env("node.invalid")
	for at, want := range map[time.Duration]string{
		0:              "ok certificate|node.invalid",
		-2 * time.Hour: "failure certificate|not valid until|clock",
		20 * time.Hour: "warning certificate|expires on|Renew",
		25 * time.Hour: "failure certificate|expired on|Renew",
	} {
		expect(t, withCredentials(t, at, files...).judgeCredentials(), "ok credentials|a certificate", want)
	}
	other := authtest.NewAuthority(t).Env("other")[2]
	expect(t, withCredentials(t, 0, files[0], files[1], other).judgeCredentials(), "warning certificate|would refuse")
}

func TestOwnCertificateIsExpectedOnLoopback(t *testing.T) {
	h := withCredentials(t, 0, append(authtest.NewAuthority(t).Env("*.nodes.invalid"), "WEFT_TLS_SERVER_NAME=")...)
	own := h.credentials.chain[0]
	for _, change := range []func(){
		func() { own.IPAddresses = nil },
		func() { own.DNSNames, own.IPAddresses = nil, []net.IP{net.IPv4(192, 0, 2, 1)} },
	} {
		change()
		h.expectOwnCertificate()
		if err := own.VerifyHostname(os.Getenv("WEFT_TLS_SERVER_NAME")); err != nil {
			t.Error(err)
		}
	}
}

func TestSecrets(t *testing.T) {
	expect(t, withCredentials(t, 0, "WEFT_SECRET=").judgeCredentials(), "note credentials|loopback only")
	expect(t, withCredentials(t, 0, "WEFT_SECRET="+strings.Repeat("a", advisedSecret)).judgeCredentials(),
		"ok credentials|a secret|encrypted over TCP")
	cleartext := withCredentials(t, 0, "WEFT_CLEARTEXT=1")
	expect(t, cleartext.judgeCredentials(), "note credentials|not encrypted")
	expect(t, withCredentials(t, 0, "WEFT_SECRET= "+strings.Repeat("a", advisedSecret-1)).judgeCredentials(),
		"warning credentials|guessed")
}
