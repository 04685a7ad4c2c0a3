package host

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/relaytest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestBadCredentialsAreNamed(t *testing.T) {
	ca := authtest.NewAuthority(t)
	with := func(change func(*tls.Config)) weft.Config {
		return weft.Config{TLS: rig.AdjustTLS(ca.Config("a"), change)}
	}
	files := ca.Env("a")
	_, key, _ := strings.Cut(files[1], "=")
	for want, c := range map[string]struct {
		cfg weft.Config
		env []string
	}{
		"needs credentials":      {cfg: weft.Config{Encrypt: true, Insecure: true}},
		"at least 16 characters": {cfg: weft.Config{Secret: weft.Secret(rig.Secret[:15])}},
		"openssl rand -hex 32":   {env: []string{"WEFT_SECRET=  " + rig.Secret[:15]}},
		"lost in printing":       {cfg: weft.Config{Secret: weft.Secret(weft.Secret("x").String())}},
		"verifies nothing":       {cfg: with(func(c *tls.Config) { c.InsecureSkipVerify = true })},
		"no authority":           {cfg: with(func(c *tls.Config) { c.RootCAs = nil })},
		"has no certificate":     {cfg: with(func(c *tls.Config) { c.Certificates = nil })},
		"below TLS 1.3":          {cfg: with(func(c *tls.Config) { c.MaxVersion = tls.VersionTLS12 })},
		"WEFT_SECRET is blank":   {env: []string{"WEFT_SECRET= \n"}},
		"_FILE is blank":         {env: []string{"WEFT_SECRET_FILE=" + os.DevNull}},
		"limit of 4096 bytes":    {env: []string{"WEFT_SECRET_FILE=/dev/zero"}},
		"both set":               {env: []string{"WEFT_SECRET=" + rig.Secret, "WEFT_SECRET_FILE=" + key}},
		"_FILE must name a file": {env: []string{"WEFT_SECRET_FILE=" + rig.Secret}},
		"also needs WEFT_TLS_CA": {env: files[:2]},
		"needs WEFT_TLS_CERT":    {env: []string{"WEFT_TLS_SERVER_NAME=a"}},
		"CA holds no":            {env: []string{files[0], files[1], "WEFT_TLS_CA=" + key}},
		"does not match":         {env: []string{files[0], ca.Env("b")[1], files[2]}},
	} {
		t.Run(want, func(t *testing.T) {
			setEnv(t, c.env...)
			_, err := weft.Open(c.cfg)
			rig.New(t, "").Is(err, nil, want)
			if strings.Contains(err.Error(), rig.Secret) {
				t.Fatal(err)
			}
		})
	}
}

func TestShortestSecretIsAccepted(t *testing.T) {
	r := rig.New(t, "")
	r.Talks(r.PairWith(weft.Config{Secret: "0123456789abcdef"}))
}

func setEnv(t *testing.T, entries ...string) {
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
}

func TestCredentialsComeFromTheEnvironment(t *testing.T) {
	r, ca := rig.New(t, "tcp"), authtest.NewAuthority(t)
	given := r.Open(weft.Config{Secret: rig.Secret, TLS: ca.Config("given")})
	file := filepath.Join(t.TempDir(), "secret")
	r.OK(os.WriteFile(file, []byte(rig.Secret+"\r\n"), 0o600))
	setEnv(t, append(ca.Env("a"), "WEFT_ENCRYPT=1", "WEFT_TLS_SERVER_NAME=given")...)
	for _, env := range [][]string{{"WEFT_SECRET= " + rig.Secret + "\n"}, {"WEFT_SECRET=", "WEFT_SECRET_FILE=" + file}} {
		setEnv(t, env...)
		if a, _ := r.Join(r.Open(weft.Config{}), given); !a.Path().Encrypted {
			t.Fatalf("the path is %v", a.Path())
		}
	}
	_, err := r.Open(weft.Config{}).Dial(r.Ctx, r.Listen(r.Open(weft.Config{})).Addr().String())
	r.Is(err, weft.ErrCredentials, "not given")
}

func TestSecretIsNeverPrinted(t *testing.T) {
	r, cfg := rig.New(t, ""), weft.Config{Secret: rig.Secret}
	var out bytes.Buffer
	for _, v := range []any{cfg.Secret, cfg, &cfg, []weft.Secret{cfg.Secret}} {
		for _, verb := range strings.Fields("%v %+v %#v %s %q %x %X %d %c %10.40s") {
			fmt.Fprintf(&out, verb, v)
		}
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "v", v)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "v", v)
		_ = json.NewEncoder(&out).Encode(v) // a tls.Config has no encoding
	}
	text := strings.ToLower(out.String())
	shown := strings.Contains(text, rig.Secret) || strings.Contains(text, fmt.Sprintf("%x", rig.Secret))
	if shown || !strings.Contains(text, `"[redacted]"`) {
		r.Fatal(text)
	}
}

func TestOnlyANodeWithCredentialsListensBeyondLoopback(t *testing.T) {
	r := rig.New(t, "")
	node := r.Open(weft.Config{})
	// The last is no address of this machine's, so it is judged before it is bound.
	for _, address := range []string{"", ":0", "0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0", "203.0.113.1:0"} {
		_, err := node.Listen(address)
		r.Is(err, nil, "only on loopback", "WEFT_SECRET", "WEFT_TLS_CERT", "WEFT_INSECURE")
	}
	certificate := authtest.NewAuthority(t).Config("a")
	for _, cfg := range []weft.Config{{Insecure: true}, {Secret: rig.Secret}, {TLS: certificate}} {
		l, err := r.Open(cfg).Listen(":0")
		r.OK(err)
		r.OK(l.Close())
	}
}

// proxied joins two new nodes over TCP, through a proxy.
func proxied(r *rig.Rig, dialler, listener weft.Config) (a, b *weft.Endpoint, p *relaytest.Tap) {
	r.Helper()
	l := r.Listen(r.Open(listener))
	p = relaytest.StartTap(r, l.Addr().String())
	return r.Dial(r.Open(dialler), p.Address), r.Accept(l), p
}

func TestWhatTheNetworkSees(t *testing.T) {
	usual, optedOut := weft.Config{Secret: rig.Secret}, weft.Config{Secret: rig.Secret, Cleartext: true}
	overridden := weft.Config{Secret: rig.Secret, Cleartext: true, Encrypt: true}
	certified := weft.Config{Secret: rig.Secret, TLS: authtest.NewAuthority(t).Config("a")}
	for c, sides := range map[string][2]weft.Config{
		"by default":            {usual, usual},
		"with certificates":     {certified, certified},
		"the dialler opts out":  {optedOut, usual},
		"the listener opts out": {usual, optedOut},
		"Encrypt overrides":     {optedOut, overridden},
		"both opt out":          {optedOut, optedOut},
	} {
		r, encrypted := rig.New(t, "tcp"), c != "both opt out"
		a, b, p := proxied(r, sides[0], sides[1])
		r.Talks(a, b)
		for _, bytes := range [][]byte{rig.Payload(1, rig.Large)[rig.Large/2:][:16], rig.Payload(2, 8)} {
			if p.Saw(string(bytes)) == encrypted {
				t.Errorf("%s: whether a payload was seen is %v", c, encrypted)
			}
		}
		if p.Saw(rig.Secret) || p.Saw("hello") || p.Saw("token") || !p.Saw(`{"opening":{"version":1,"secret":true`) {
			t.Errorf("%s: the handshake shows more or less than its opening", c)
		}
		if a.Path().Encrypted != encrypted || strings.HasPrefix(b.Path().String(), "tcp, encrypted") != encrypted {
			t.Errorf("%s: the paths are %v and %v", c, a.Path(), b.Path())
		}
	}
}

func TestTamperingLosesAnEncryptedEndpoint(t *testing.T) {
	r := rig.New(t, rig.EncryptedTCP)
	a, b, p := proxied(r, weft.Config{}, weft.Config{})
	r.Send(a, 1, 1, 100)
	r.Recv(b, 1, 1, 100)
	p.Flip()
	r.Send(a, 1, 2, 100)
	r.Fails(&r.StartRecv(b, rig.AnyTag, 100).Request, weft.ErrPeerLost, "altered on its way")
	r.Fails(&r.StartRecv(a, rig.AnyTag, 0).Request, weft.ErrPeerLost)
}

// Guarantee 9.
func TestEncryptionPassesOverRDMAAndNotSharedMemory(t *testing.T) {
	r := rig.New(t, "")
	const reason = "encryption is required"
	paths := []string{"verbs", "ofi", "tcp"}
	strict := r.Open(weft.Config{Secret: rig.Secret, Encrypt: true, Transports: paths})
	a, b := r.Join(strict, r.Open(weft.Config{Secret: rig.Secret, Transports: paths}))
	r.Is(errors.New(a.Path().String()), nil, "tcp, encrypted",
		"not verbs: on this side, "+reason, "not ofi: on this side, "+reason)
	r.Talks(a, b)
	_, err := weft.Open(weft.Config{Secret: rig.Secret, Encrypt: true, Transports: paths[:2]})
	r.Is(err, errors.ErrUnsupported, "verbs: "+reason)
	a, _ = r.PairWith(weft.Config{Secret: rig.Secret, Encrypt: true})
	if runtime.GOOS == "linux" && (a.Path().Transport != "shm" || a.Path().Encrypted) {
		t.Fatalf("the path is %v", a.Path())
	}
}
