package weft_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

// refusal waits until a node has turned a caller away for this reason, and returns why.
func (r *rig) refusal(n *weft.Node, reason string) (err error) {
	r.Helper()
	r.eventually("a refusal for "+reason, func() bool { _, err = n.Refusals(reason); return err != nil })
	return err
}

// adjusted returns cfg after a change.
func adjusted(cfg *tls.Config, change func(*tls.Config)) *tls.Config {
	change(cfg)
	return cfg
}

func TestPeersWithTheSameCredentialsMeet(t *testing.T) {
	ca := authtest.NewAuthority(t)
	for name, of := range map[string]func(name string) weft.Config{
		"secret": func(string) weft.Config { return weft.Config{Secret: testSecret} },
		"TLS":    func(name string) weft.Config { return weft.Config{TLS: ca.Config(name)} },
		"both":   func(name string) weft.Config { return weft.Config{Secret: testSecret, TLS: ca.Config(name)} },
		"own verifier": func(name string) weft.Config {
			return weft.Config{TLS: adjusted(ca.Config(name), func(c *tls.Config) {
				c.RootCAs, c.InsecureSkipVerify, c.VerifyConnection = nil, true, func(tls.ConnectionState) error { return nil }
			})}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onPaths(t, realPaths(), func(r *rig) {
				a, b := r.join(r.open(of("dialler")), r.open(of("listener")))
				r.talks(a, b)
				for ep, peer := range map[*weft.Endpoint]string{a: "listener", b: "dialler"} {
					if c := ep.PeerCertificate(); (c == nil) != (name == "secret") || c != nil && c.Subject.CommonName != peer {
						r.Errorf("the %s's certificate is %v", peer, c)
					}
				}
			})
		})
	}
}

func TestBothSidesNameWhyCredentialsWereRefused(t *testing.T) {
	ca, other := authtest.NewAuthority(t), authtest.NewAuthority(t)
	none, secret, certified := weft.Config{Insecure: true}, weft.Config{Secret: testSecret}, weft.Config{TLS: ca.Config("a")}
	with := func(change func(*tls.Config)) weft.Config { return weft.Config{TLS: adjusted(ca.Config("a"), change)} }
	foreign := with(func(c *tls.Config) { c.Certificates, c.ClientAuth = other.Config("a").Certificates, tls.NoClientCert })
	const accuses, accused = "this side did not accept the peer's certificate", "the peer did not accept this side's certificate"
	for name, c := range map[string]struct {
		dialler, listener weft.Config
		dialled, answered string
	}{
		"no secret":        {none, secret, "this side has no credentials, and the peer has a secret; give both the same WEFT_SECRET", "this side has a secret, and the peer has no credentials; give both"},
		"open listener":    {secret, none, "this side has a secret, and the peer has no credentials; give both", "this side has no credentials, and the peer has a secret; give both"},
		"wrong secret":     {weft.Config{Secret: testSecret + "!"}, secret, "different secrets; give both", "different secrets; give both"},
		"other kind":       {certified, secret, "the peer has a secret", "WEFT_TLS_CERT"},
		"half":             {certified, weft.Config{Secret: testSecret, TLS: certified.TLS}, "the peer has a secret and a TLS certificate", "WEFT_SECRET"},
		"half wrong":       {weft.Config{Secret: testSecret + "!", TLS: certified.TLS}, weft.Config{Secret: testSecret, TLS: certified.TLS}, "different secrets", "different secrets"},
		"foreign dialler":  {foreign, certified, accused, accuses},
		"foreign listener": {certified, foreign, accuses, accused},
		"other name":       {with(func(c *tls.Config) { c.ServerName = "b" }), certified, "WEFT_TLS_SERVER_NAME", "must name the dialled host"},
		"expired":          {certified, with(func(c *tls.Config) { c.Time = func() time.Time { return time.Now().AddDate(1, 0, 0) } }), accused, "expired"},
		"lax choice": {foreign, with(func(c *tls.Config) {
			c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) { return ca.Config("a"), nil }
		}), accused, accuses},
		"own verifier": {certified, with(func(c *tls.Config) {
			c.VerifyConnection = func(tls.ConnectionState) error { return errors.New("not on the list") }
		}), accused, "not on the list"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "")
			server := r.open(c.listener)
			l := r.listen(server)
			_, dialled := r.open(c.dialler).Dial(r.ctx, l.Addr().String())
			r.is(dialled, weft.ErrCredentials, c.dialled)
			answered := r.refusal(server, "credentials")
			r.is(answered, weft.ErrCredentials, c.answered)
			if text := fmt.Sprint(dialled, answered); strings.Contains(text, testSecret) || l.Admitted() != 0 {
				t.Fatalf("%d were admitted, with the errors %s", l.Admitted(), text)
			}
		})
	}
}

func TestBadCredentialsAreNamed(t *testing.T) {
	ca := authtest.NewAuthority(t)
	with := func(change func(*tls.Config)) weft.Config { return weft.Config{TLS: adjusted(ca.Config("a"), change)} }
	files := ca.Env("a")
	_, key, _ := strings.Cut(files[1], "=")
	for want, c := range map[string]struct {
		cfg weft.Config
		env []string
	}{
		"needs credentials":      {cfg: weft.Config{Encrypt: true, Insecure: true}},
		"at least 16 characters": {cfg: weft.Config{Secret: weft.Secret(testSecret[:15])}},
		"openssl rand -hex 32":   {env: []string{"WEFT_SECRET=  " + testSecret[:15]}},
		"lost in printing":       {cfg: weft.Config{Secret: weft.Secret(weft.Secret("x").String())}},
		"verifies nothing":       {cfg: with(func(c *tls.Config) { c.InsecureSkipVerify = true })},
		"no authority":           {cfg: with(func(c *tls.Config) { c.RootCAs = nil })},
		"has no certificate":     {cfg: with(func(c *tls.Config) { c.Certificates = nil })},
		"below TLS 1.3":          {cfg: with(func(c *tls.Config) { c.MaxVersion = tls.VersionTLS12 })},
		"WEFT_SECRET is blank":   {env: []string{"WEFT_SECRET= \n"}},
		"_FILE is blank":         {env: []string{"WEFT_SECRET_FILE=" + os.DevNull}},
		"limit of 4096 bytes":    {env: []string{"WEFT_SECRET_FILE=/dev/zero"}},
		"both set":               {env: []string{"WEFT_SECRET=" + testSecret, "WEFT_SECRET_FILE=" + key}},
		"_FILE must name a file": {env: []string{"WEFT_SECRET_FILE=" + testSecret}},
		"also needs WEFT_TLS_CA": {env: files[:2]},
		"needs WEFT_TLS_CERT":    {env: []string{"WEFT_TLS_SERVER_NAME=a"}},
		"CA holds no":            {env: []string{files[0], files[1], "WEFT_TLS_CA=" + key}},
		"does not match":         {env: []string{files[0], ca.Env("b")[1], files[2]}},
	} {
		t.Run(want, func(t *testing.T) {
			setEnv(t, c.env...)
			_, err := weft.Open(c.cfg)
			newRig(t, "").is(err, nil, want)
			if strings.Contains(err.Error(), testSecret) {
				t.Fatal(err)
			}
		})
	}
}

func TestShortestSecretIsAccepted(t *testing.T) {
	r := newRig(t, "")
	r.talks(r.pairWith(weft.Config{Secret: "0123456789abcdef"}))
}

func setEnv(t *testing.T, entries ...string) {
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
}

func TestCredentialsComeFromTheEnvironment(t *testing.T) {
	r, ca := newRig(t, "tcp"), authtest.NewAuthority(t)
	given := r.open(weft.Config{Secret: testSecret, TLS: ca.Config("given")})
	file := filepath.Join(t.TempDir(), "secret")
	r.ok(os.WriteFile(file, []byte(testSecret+"\r\n"), 0o600))
	setEnv(t, append(ca.Env("a"), "WEFT_ENCRYPT=1", "WEFT_TLS_SERVER_NAME=given")...)
	for _, env := range [][]string{{"WEFT_SECRET= " + testSecret + "\n"}, {"WEFT_SECRET=", "WEFT_SECRET_FILE=" + file}} {
		setEnv(t, env...)
		if a, _ := r.join(r.open(weft.Config{}), given); !a.Path().Encrypted {
			t.Fatalf("the path is %v", a.Path())
		}
	}
	_, err := r.open(weft.Config{}).Dial(r.ctx, r.listen(r.open(weft.Config{})).Addr().String())
	r.is(err, weft.ErrCredentials, "not given")
}

func TestSecretIsNeverPrinted(t *testing.T) {
	r, cfg := newRig(t, ""), weft.Config{Secret: testSecret}
	var out bytes.Buffer
	for _, v := range []any{cfg.Secret, cfg, &cfg, []weft.Secret{cfg.Secret}} {
		for _, verb := range strings.Fields("%v %+v %#v %s %q %x %X %d %c %10.40s") {
			fmt.Fprintf(&out, verb, v)
		}
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "v", v)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "v", v)
		_ = json.NewEncoder(&out).Encode(v) // a tls.Config has no encoding
	}
	if text := strings.ToLower(out.String()); strings.Contains(text, testSecret) || strings.Contains(text, fmt.Sprintf("%x", testSecret)) || !strings.Contains(text, `"[redacted]"`) {
		r.Fatal(text)
	}
}

func TestOnlyANodeWithCredentialsListensBeyondLoopback(t *testing.T) {
	r := newRig(t, "")
	node := r.open(weft.Config{})
	// The last is no address of this machine's, so it is judged before it is bound.
	for _, address := range []string{"", ":0", "0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0", "203.0.113.1:0"} {
		_, err := node.Listen(address)
		r.is(err, nil, "only on loopback", "WEFT_SECRET", "WEFT_TLS_CERT", "WEFT_INSECURE")
	}
	for _, cfg := range []weft.Config{{Insecure: true}, {Secret: testSecret}, {TLS: authtest.NewAuthority(t).Config("a")}} {
		l, err := r.open(cfg).Listen(":0")
		r.ok(err)
		r.ok(l.Close())
	}
}

// proxied joins two new nodes over TCP, through a proxy.
func (r *rig) proxied(dialler, listener weft.Config) (a, b *weft.Endpoint, p *authtest.Proxy) {
	r.Helper()
	l := r.listen(r.open(listener))
	p = authtest.NewProxy(r, l.Addr().String())
	return r.dial(r.open(dialler), p.Address), r.accept(l), p
}

func TestWhatTheNetworkSees(t *testing.T) {
	usual, optedOut := weft.Config{Secret: testSecret}, weft.Config{Secret: testSecret, Cleartext: true}
	overridden := weft.Config{Secret: testSecret, Cleartext: true, Encrypt: true}
	certified := weft.Config{Secret: testSecret, TLS: authtest.NewAuthority(t).Config("a")}
	for c, sides := range map[string][2]weft.Config{
		"by default":            {usual, usual},
		"with certificates":     {certified, certified},
		"the dialler opts out":  {optedOut, usual},
		"the listener opts out": {usual, optedOut},
		"Encrypt overrides":     {optedOut, overridden},
		"both opt out":          {optedOut, optedOut},
	} {
		r, encrypted := newRig(t, "tcp"), c != "both opt out"
		a, b, p := r.proxied(sides[0], sides[1])
		r.talks(a, b)
		for _, bytes := range [][]byte{payload(1, large)[large/2:][:16], payload(2, 8)} {
			if p.Saw(string(bytes)) == encrypted {
				t.Errorf("%s: whether a payload was seen is %v", c, encrypted)
			}
		}
		if p.Saw(testSecret) || p.Saw("hello") || p.Saw("token") || !p.Saw(`{"opening":{"version":1,"secret":true`) {
			t.Errorf("%s: the handshake shows more or less than its opening", c)
		}
		if a.Path().Encrypted != encrypted || strings.HasPrefix(b.Path().String(), "tcp, encrypted") != encrypted {
			t.Errorf("%s: the paths are %v and %v", c, a.Path(), b.Path())
		}
	}
}

func TestTamperingLosesAnEncryptedEndpoint(t *testing.T) {
	r := newRig(t, encryptedTCP)
	a, b, p := r.proxied(weft.Config{}, weft.Config{})
	r.send(a, 1, 1, 100)
	r.recv(b, 1, 1, 100)
	p.Flip()
	r.send(a, 1, 2, 100)
	r.fails(&r.startRecv(b, anyTag, 100).Request, weft.ErrPeerLost, "altered on its way")
	r.fails(&r.startRecv(a, anyTag, 0).Request, weft.ErrPeerLost)
}

// Guarantee 9.
func TestEncryptionPassesOverRDMAAndNotSharedMemory(t *testing.T) {
	r := newRig(t, "")
	const reason = "encryption is required"
	paths := []string{"verbs", "ofi", "tcp"}
	a, b := r.join(r.open(weft.Config{Secret: testSecret, Encrypt: true, Transports: paths}), r.open(weft.Config{Secret: testSecret, Transports: paths}))
	r.is(errors.New(a.Path().String()), nil, "tcp, encrypted", "not verbs: on this side, "+reason, "not ofi: on this side, "+reason)
	r.talks(a, b)
	_, err := weft.Open(weft.Config{Secret: testSecret, Encrypt: true, Transports: paths[:2]})
	r.is(err, errors.ErrUnsupported, "verbs: "+reason)
	a, _ = r.pairWith(weft.Config{Secret: testSecret, Encrypt: true})
	if runtime.GOOS == "linux" && (a.Path().Transport != "shm" || a.Path().Encrypted) {
		t.Fatalf("the path is %v", a.Path())
	}
}

var (
	secretOpening = wire.Record{Opening: &wire.Opening{Version: 1, Secret: true}}
	tcpHello      = wire.Record{Hello: &wire.Hello{OldestVersion: 2, NewestVersion: 2, Offers: []wire.Offer{{Name: "tcp"}}, Window: wire.Credits{Messages: 1}}}
)

func TestCallersThatStallHoldNoPlaceAndKeepNobodyOut(t *testing.T) {
	const strangers = 1024
	for _, c := range []struct {
		name   string
		secret weft.Secret
		first  wire.Record
		files  int // that the listener holds for each stranger
	}{
		{"no credentials", "", tcpHello, 2},
		{"secret", testSecret, secretOpening, 1},
	} {
		// Each case closes its sockets before the next, to fit Linux's default limit of 4,096.
		t.Run(c.name, func(t *testing.T) {
			r := newRig(t, "tcp")
			// If a dial waited for a stranger's handshake to time out, the test would.
			server := r.open(weft.Config{Secret: c.secret, HandshakeTimeout: 2 * testproc.Patience})
			l := r.listen(server)
			others := openFiles() + strangers // the callers' own ends are in this process too
			filesEach := func() int { return int(math.Round(float64(openFiles()-others) / strangers)) }
			for range strangers {
				conn := r.rawDial(l)
				r.ok(wire.WriteRecord(conn, c.first))
				_, err := wire.ReadRecord(conn)
				r.ok(err)
			}
			if l.Admitted() != 0 {
				t.Fatalf("%d strangers have places in the backlog", l.Admitted())
			}
			if n := filesEach(); n != c.files {
				t.Fatalf("each stranger costs %d descriptors, not %d", n, c.files)
			}
			r.talks(r.dial(r.open(weft.Config{Secret: c.secret}), l.Addr().String()), r.accept(l))
			r.is(r.refusal(server, "crowded"), nil, "too many callers")
			r.ok(l.Close())
			if n, _ := server.Refusals("crowded"); n != 1 {
				t.Fatalf("%d strangers were dropped for one peer", n)
			}
			if n := filesEach(); n != 0 {
				t.Fatalf("the closed listener holds %d descriptors for each stranger", n)
			}
		})
	}
}

func TestRefusalsAreCountedByReason(t *testing.T) {
	r := newRig(t, "")
	hasty := r.open(weft.Config{HandshakeTimeout: moment})
	r.rawDial(r.listen(hasty))
	r.is(r.refusal(hasty, "timeout"), nil, "no handshake within 30ms")

	server := r.open(weft.Config{Transports: []string{"tcp"}})
	l := r.listen(server)
	for range 40 {
		r.ok(r.rawDial(l).Close())
	}
	r.eventually("all are counted", func() bool { n, _ := server.Refusals("protocol"); return n == 40 })
	hello := *tcpHello.Hello
	hello.Offers = nil
	r.ok(wire.WriteRecord(r.rawDial(l), wire.Record{Hello: &hello}))
	r.is(r.refusal(server, "no path"), errors.ErrUnsupported)
}

// FuzzListener requires that no bytes get a caller in, or past the opening's answer in the clear.
func FuzzListener(f *testing.F) {
	record := func(r wire.Record) []byte {
		var b bytes.Buffer
		_ = wire.WriteRecord(&b, r)
		return b.Bytes()
	}
	near, far := net.Pipe()
	go func() { _ = tls.Client(near, &tls.Config{ServerName: "a"}).Handshake() }()
	clientHello := make([]byte, 4096)
	n, _ := far.Read(clientHello)
	far.Close()
	for kind := range uint8(3) {
		f.Add(kind, record(tcpHello))
		f.Add(kind, clientHello[:n])
	}
	cfgs := []weft.Config{{Secret: testSecret}, {Secret: testSecret}, {TLS: authtest.NewAuthority(f).Config("a")}}
	openings := [][]byte{nil, record(secretOpening), record(wire.Record{Opening: &wire.Opening{Version: 1, TLS: true}})}
	var listeners []*weft.Listener
	for _, cfg := range cfgs {
		listeners = append(listeners, listenOnTCP(f, cfg))
	}
	f.Fuzz(func(t *testing.T, kind uint8, input []byte) {
		r, l := newRig(t, ""), listeners[kind%3]
		conn := r.rawDial(l).(*net.TCPConn)
		r.ok(conn.SetLinger(0))                                            // or the ports run out
		_, _ = conn.Write(append(bytes.Clone(openings[kind%3]), input...)) // it may have hung up
		_ = conn.CloseWrite()
		if answer, _ := io.ReadAll(conn); l.Admitted() != 0 || bytes.Contains(answer, []byte(`{"hello"`)) || bytes.Contains(answer, []byte(testSecret)) {
			t.Fatalf("%d were admitted, and the answer is %q", l.Admitted(), answer)
		}
	})
}

func openOnTCP(tb testing.TB, cfg weft.Config) *weft.Node {
	cfg.Transports = []string{"tcp"}
	node, err := weft.Open(cfg)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = node.Close() })
	return node
}

func listenOnTCP(tb testing.TB, cfg weft.Config) *weft.Listener {
	l, err := openOnTCP(tb, cfg).Listen("127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	return l
}

// BenchmarkHandshake times a Dial and its Accept over loopback TCP, with both ends in this process.
func BenchmarkHandshake(b *testing.B) {
	cfgs := []weft.Config{{}, {Secret: testSecret}, {TLS: authtest.NewAuthority(b).Config("a")}}
	for i, name := range []string{"none", "secret", "TLS"} {
		b.Run(name, func(b *testing.B) {
			ctx, client, l := context.Background(), openOnTCP(b, cfgs[i]), listenOnTCP(b, cfgs[i])
			for b.Loop() {
				near, err := client.Dial(ctx, l.Addr().String())
				if err != nil {
					b.Fatal(err)
				}
				far, err := l.Accept(ctx)
				if err != nil {
					b.Fatal(err)
				}
				far.Abort()
				near.Abort()
			}
		})
	}
}
