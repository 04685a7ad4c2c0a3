package weft_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

// The dialler is so slow that a crowded listener takes it for a stranger.
func TestSlowDiallerThatIsDroppedGetsIn(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for timeouts")
	}
	r, ca := rig.New(t, "tcp"), authtest.NewAuthority(t)
	server := r.Open(weft.Config{TLS: ca.Config("listener"), HandshakeTimeout: testproc.Patience})
	l := r.Listen(server)
	stalled, resume := make(chan struct{}), make(chan struct{})
	release := sync.OnceFunc(func() { close(resume) })
	defer release()
	stallOnce := sync.OnceFunc(func() {
		close(stalled)
		<-resume
	})
	sluggish := rig.AdjustTLS(ca.Config("dialler"), func(c *tls.Config) {
		c.VerifyConnection = func(tls.ConnectionState) error {
			stallOnce()
			return nil
		}
	})
	client := r.Open(weft.Config{TLS: sluggish, HandshakeTimeout: testproc.Patience})
	dialled := rig.Async(func() error {
		_, err := client.Dial(r.Ctx, l.Addr().String())
		return err
	})
	<-stalled
	for range 1024 {
		r.RawDial(l)
	}
	r.Is(awaitRefusal(r, server, "crowded"), nil, "stalled")
	release()
	r.OK(<-dialled)
}

func TestHandshakeEndsWithItsContextInsideATLSFunction(t *testing.T) {
	r, ca := rig.New(t, "tcp"), authtest.NewAuthority(t)
	waiting := rig.AdjustTLS(ca.Config("a"), func(c *tls.Config) {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			<-hello.Context().Done()
			return nil, hello.Context().Err()
		}
		c.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			<-request.Context().Done()
			return nil, request.Context().Err()
		}
	})
	prompt := r.Open(weft.Config{TLS: ca.Config("a")})
	stuck := r.Open(weft.Config{TLS: waiting, HandshakeTimeout: 5 * rig.Moment})
	_, err := stuck.Dial(r.Ctx, r.Listen(prompt).Addr().String())
	r.Is(err, context.DeadlineExceeded)
	_, err = prompt.Dial(r.Ctx, r.Listen(stuck).Addr().String())
	r.Is(err, nil)
	r.Is(awaitRefusal(r, stuck, "timeout"), nil, "no handshake within")
}

func TestBacklogIsBounded(t *testing.T) {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil || files.Cur < 10_000 {
		testproc.Skip(t, "it needs 10,000 open files")
	}
	r := rig.New(t, "tcp")
	// Without sock_diag, as under qemu-user, finding each caller's user would read the list of all sockets.
	client, server := r.Open(weft.Config{}), r.Open(weft.Config{Insecure: true})
	l := r.Listen(server)
	for range 4096 {
		r.Dial(client, l.Addr().String())
	}
	_, err := client.Dial(r.Ctx, l.Addr().String())
	r.Is(err, weft.ErrLimit, "4096 endpoints are waiting for Accept")
	r.Is(awaitRefusal(r, server, "backlog"), nil, "4096 endpoints")
	r.Accept(l)
	r.Dial(client, l.Addr().String())
}

// awaitRefusal waits until a node has turned a caller away for this reason, and returns why.
func awaitRefusal(r *rig.Rig, n *weft.Node, reason string) (err error) {
	r.Helper()
	r.Eventually("a refusal for "+reason, func() bool { _, err = n.Refusals(reason); return err != nil })
	return err
}

func TestBothSidesNameWhyCredentialsWereRefused(t *testing.T) {
	ca, other := authtest.NewAuthority(t), authtest.NewAuthority(t)
	none, secret := weft.Config{Insecure: true}, weft.Config{Secret: rig.Secret}
	wrong, certified := weft.Config{Secret: rig.Secret + "!"}, weft.Config{TLS: ca.Config("a")}
	both := weft.Config{Secret: secret.Secret, TLS: certified.TLS}
	halfWrong := weft.Config{Secret: wrong.Secret, TLS: certified.TLS}
	with := func(change func(*tls.Config)) weft.Config {
		return weft.Config{TLS: rig.AdjustTLS(ca.Config("a"), change)}
	}
	foreign := with(func(c *tls.Config) {
		c.Certificates, c.ClientAuth = other.Config("a").Certificates, tls.NoClientCert
	})
	otherName := with(func(c *tls.Config) { c.ServerName = "b" })
	nextYear := with(func(c *tls.Config) { c.Time = func() time.Time { return time.Now().AddDate(1, 0, 0) } })
	const (
		accuses = "this side did not accept the peer's certificate"
		accused = "the peer did not accept this side's certificate"
		lacks   = "this side has no credentials, and the peer has a secret; give both"
		has     = "this side has a secret, and the peer has no credentials; give both"
	)
	for name, c := range map[string]struct {
		dialler, listener weft.Config
		dialled, answered string
	}{
		"no secret":        {none, secret, lacks + " the same WEFT_SECRET", has},
		"open listener":    {secret, none, has, lacks},
		"wrong secret":     {wrong, secret, "different secrets; give both", "different secrets; give both"},
		"other kind":       {certified, secret, "the peer has a secret", "WEFT_TLS_CERT"},
		"half":             {certified, both, "the peer has a secret and a TLS certificate", "WEFT_SECRET"},
		"half wrong":       {halfWrong, both, "different secrets", "different secrets"},
		"foreign dialler":  {foreign, certified, accused, accuses},
		"foreign listener": {certified, foreign, accuses, accused},
		"other name":       {otherName, certified, "WEFT_TLS_SERVER_NAME", "must name the dialled host"},
		"expired":          {certified, nextYear, accused, "expired"},
		"lax choice": {foreign, with(func(c *tls.Config) {
			c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) { return ca.Config("a"), nil }
		}), accused, accuses},
		"own verifier": {certified, with(func(c *tls.Config) {
			c.VerifyConnection = func(tls.ConnectionState) error { return errors.New("not on the list") }
		}), accused, "not on the list"},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.New(t, "")
			server := r.Open(c.listener)
			l := r.Listen(server)
			_, dialled := r.Open(c.dialler).Dial(r.Ctx, l.Addr().String())
			r.Is(dialled, weft.ErrCredentials, c.dialled)
			answered := awaitRefusal(r, server, "credentials")
			r.Is(answered, weft.ErrCredentials, c.answered)
			if text := fmt.Sprint(dialled, answered); strings.Contains(text, rig.Secret) || l.Admitted() != 0 {
				t.Fatalf("%d were admitted, with the errors %s", l.Admitted(), text)
			}
		})
	}
}

var (
	secretOpening = wire.Record{Opening: &wire.Opening{Version: 1, Secret: true}}
	tcpHello      = wire.Record{Hello: &wire.Hello{
		OldestVersion: 2, NewestVersion: 2, Offers: []wire.Offer{{Name: "tcp"}}, Window: wire.Credits{Messages: 1},
	}}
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
		{"secret", rig.Secret, secretOpening, 1},
	} {
		// Each case closes its sockets before the next, to fit Linux's default limit of 4,096.
		t.Run(c.name, func(t *testing.T) {
			r := rig.New(t, "tcp")
			// If a dial waited for a stranger's handshake to time out, the test would.
			server := r.Open(weft.Config{Secret: c.secret, HandshakeTimeout: 2 * testproc.Patience})
			l := r.Listen(server)
			others := rig.OpenFiles() + strangers // the callers' own ends are in this process too
			filesEach := func() int { return int(math.Round(float64(rig.OpenFiles()-others) / strangers)) }
			for range strangers {
				conn := r.RawDial(l)
				r.OK(wire.WriteRecord(conn, c.first))
				_, err := wire.ReadRecord(conn)
				r.OK(err)
			}
			if l.Admitted() != 0 {
				t.Fatalf("%d strangers have places in the backlog", l.Admitted())
			}
			if n := filesEach(); n != c.files {
				t.Fatalf("each stranger costs %d descriptors, not %d", n, c.files)
			}
			peer := r.Open(weft.Config{Secret: c.secret, Stripes: 1}) // Each stripe would be one more caller.
			r.Talks(r.Dial(peer, l.Addr().String()), r.Accept(l))
			r.Is(awaitRefusal(r, server, "crowded"), nil, "too many callers")
			r.OK(l.Close())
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
	r := rig.New(t, "")
	hasty := r.Open(weft.Config{HandshakeTimeout: rig.Moment})
	r.RawDial(r.Listen(hasty))
	r.Is(awaitRefusal(r, hasty, "timeout"), nil, "no handshake within 30ms")

	server := r.Open(weft.Config{Transports: []string{"tcp"}})
	l := r.Listen(server)
	for range 40 {
		r.OK(r.RawDial(l).Close())
	}
	r.Eventually("all are counted", func() bool { n, _ := server.Refusals("protocol"); return n == 40 })
	hello := *tcpHello.Hello
	hello.Offers = nil
	r.OK(wire.WriteRecord(r.RawDial(l), wire.Record{Hello: &hello}))
	r.Is(awaitRefusal(r, server, "no path"), errors.ErrUnsupported)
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
	cfgs := []weft.Config{{Secret: rig.Secret}, {Secret: rig.Secret}, {TLS: authtest.NewAuthority(f).Config("a")}}
	openings := [][]byte{nil, record(secretOpening), record(wire.Record{Opening: &wire.Opening{Version: 1, TLS: true}})}
	var listeners []*weft.Listener
	for _, cfg := range cfgs {
		listeners = append(listeners, listenOnTCP(f, cfg))
	}
	f.Fuzz(func(t *testing.T, kind uint8, input []byte) {
		r, l := rig.New(t, ""), listeners[kind%3]
		conn := r.RawDial(l).(*net.TCPConn)
		r.OK(conn.SetLinger(0))                                            // or the ports run out
		_, _ = conn.Write(append(bytes.Clone(openings[kind%3]), input...)) // it may have hung up
		_ = conn.CloseWrite()
		answer, _ := io.ReadAll(conn)
		leaked := bytes.Contains(answer, []byte(`{"hello"`)) || bytes.Contains(answer, []byte(rig.Secret))
		if l.Admitted() != 0 || leaked {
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
	cfgs := []weft.Config{{}, {Secret: rig.Secret}, {TLS: authtest.NewAuthority(b).Config("a")}}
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
