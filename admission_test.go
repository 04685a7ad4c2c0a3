package weft_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestPathKeepsTheAgreedVersion(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		node := r.open(weft.Config{})
		a, b := r.join(node, r.open(weft.Config{}))
		for _, p := range []weft.Path{a.Path(), b.Path()} {
			if p.Version != 2 || p.Features != 0 {
				r.Errorf("the path is %#v", p)
			}
		}
		s, err := node.Snapshot(r.ctx)
		r.ok(err)
		if !strings.Contains(s.Endpoints[0].Path, "protocol 2") {
			r.Errorf("the snapshot's path is %s", s.Endpoints[0].Path)
		}
	})
}

// The listener is so busy that no handshake ends within the grace that a stalled caller gets.
func TestBusyListenerDropsNobodyOfABurst(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for timeouts")
	}
	const dials, places = 1100, 1024
	r, ca := newRig(t, "tcp"), authtest.NewAuthority(t)
	arrived, resume := make(chan struct{}, 2*dials), make(chan struct{})
	release := sync.OnceFunc(func() { close(resume) })
	defer release()
	busy := adjusted(ca.Config("listener"), func(c *tls.Config) {
		c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			arrived <- struct{}{}
			<-resume
			return nil, nil //nolint:nilnil // It keeps the configuration.
		}
	})
	server := r.open(weft.Config{TLS: busy, HandshakeTimeout: testproc.Patience})
	client := r.open(weft.Config{TLS: ca.Config("dialler"), HandshakeTimeout: testproc.Patience})
	l := r.listen(server)
	var outcomes []<-chan error
	for range dials {
		outcomes = append(outcomes, async(func() error {
			ep, err := client.Dial(r.ctx, l.Addr().String())
			if err == nil {
				ep.Abort()
			}
			return err
		}))
	}
	r.eventually("every place is taken", func() bool { return len(arrived) >= places })
	time.Sleep(1500 * time.Millisecond)
	if len(arrived) != places {
		t.Errorf("%d handshakes have begun in %d places", len(arrived), places)
	}
	release()
	for _, outcome := range outcomes {
		r.ok(<-outcome)
	}
}

// The dialler is so slow that a crowded listener takes it for a stranger.
func TestSlowDiallerThatIsDroppedGetsIn(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for timeouts")
	}
	r, ca := newRig(t, "tcp"), authtest.NewAuthority(t)
	server := r.open(weft.Config{TLS: ca.Config("listener"), HandshakeTimeout: testproc.Patience})
	l := r.listen(server)
	stalled, resume := make(chan struct{}), make(chan struct{})
	release := sync.OnceFunc(func() { close(resume) })
	defer release()
	stallOnce := sync.OnceFunc(func() {
		close(stalled)
		<-resume
	})
	sluggish := adjusted(ca.Config("dialler"), func(c *tls.Config) {
		c.VerifyConnection = func(tls.ConnectionState) error {
			stallOnce()
			return nil
		}
	})
	client := r.open(weft.Config{TLS: sluggish, HandshakeTimeout: testproc.Patience})
	dialled := async(func() error {
		_, err := client.Dial(r.ctx, l.Addr().String())
		return err
	})
	<-stalled
	for range 1024 {
		r.rawDial(l)
	}
	r.is(r.refusal(server, "crowded"), nil, "stalled")
	release()
	r.ok(<-dialled)
}

func TestHandshakeEndsWithItsContextInsideATLSFunction(t *testing.T) {
	r, ca := newRig(t, "tcp"), authtest.NewAuthority(t)
	waiting := adjusted(ca.Config("a"), func(c *tls.Config) {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			<-hello.Context().Done()
			return nil, hello.Context().Err()
		}
		c.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			<-request.Context().Done()
			return nil, request.Context().Err()
		}
	})
	prompt := r.open(weft.Config{TLS: ca.Config("a")})
	stuck := r.open(weft.Config{TLS: waiting, HandshakeTimeout: 5 * moment})
	_, err := stuck.Dial(r.ctx, r.listen(prompt).Addr().String())
	r.is(err, context.DeadlineExceeded)
	_, err = prompt.Dial(r.ctx, r.listen(stuck).Addr().String())
	r.is(err, nil)
	r.is(r.refusal(stuck, "timeout"), nil, "no handshake within")
}

func TestDialEndsWithItsContextWhileTheNodeIsStuck(t *testing.T) {
	r := newRig(t, "tcp")
	client, l := r.open(weft.Config{}), r.listen(r.open(weft.Config{}))
	release := sync.OnceFunc(client.Seize())
	defer release()
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	dialled := async(func() error {
		_, err := client.Dial(ctx, l.Addr().String())
		return err
	})
	accepted := r.accept(l)
	cancel()
	r.is(<-dialled, context.Canceled)
	release()
	r.fails(&r.startRecv(accepted, anyTag, 0).Request, weft.ErrPeerLost)
}

// fewFilesRole may have 128 descriptors. It listens, and on its first cue dials itself and says how
// that ended and how many files it can still open. On its second cue it exits.
var fewFilesRole = func() string {
	roles["few files"] = func([]string) error {
		err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128})
		if err != nil {
			return err
		}
		node, err := weft.Open(weft.Config{})
		if err != nil {
			return err
		}
		l, err := node.Listen("127.0.0.1:0")
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		testproc.AwaitCue()
		_, err = node.Dial(context.Background(), l.Addr().String())
		fmt.Println(errors.Is(err, weft.ErrLimit), spareFiles() >= 32)
		testproc.AwaitCue()
		return nil
	}
	return "few files"
}()

// spareFiles counts how many more files the process can open, up to 100.
func spareFiles() int {
	var files []io.Closer
	for len(files) < 100 {
		file, err := os.Open(os.DevNull)
		if err != nil {
			break
		}
		files = append(files, file)
	}
	for _, file := range files {
		_ = file.Close()
	}
	return len(files)
}

func TestListenerThatIsShortOfDescriptorsSaysSoAndRecovers(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		child := testproc.Start(r, testproc.Spec{Role: fewFilesRole, Env: r.env()})
		address := child.Line()
		client := r.open(weft.Config{HandshakeTimeout: testproc.Patience})
		endpoints := make([]*weft.Endpoint, 200)
		var outcomes []<-chan error
		for i := range endpoints {
			outcomes = append(outcomes, async(func() (err error) {
				endpoints[i], err = client.Dial(r.ctx, address)
				return err
			}))
		}
		admitted := 0
		for _, outcome := range outcomes {
			err := <-outcome
			if err == nil {
				admitted++
			} else {
				r.is(err, weft.ErrLimit, "RLIMIT_NOFILE")
			}
		}
		child.Cue()
		if line := child.Line(); line != "true true" || admitted < 10 {
			r.Fatalf("%d got in, and whether its own dial met the limit and it has its reserve is %s", admitted, line)
		}
		for _, ep := range endpoints {
			if ep != nil {
				ep.Abort()
			}
		}
		r.eventually("the listener serves again", func() bool {
			_, err := client.Dial(r.ctx, address)
			return err == nil
		})
	})
}

func TestStalledCallersCannotHoldTheLastDescriptors(t *testing.T) {
	slow(t)
	r := newRig(t, "tcp")
	child := testproc.Start(r, testproc.Spec{Role: fewFilesRole, Env: []string{"WEFT_HANDSHAKE_TIMEOUT=1h"}})
	address := child.Line()
	for range 130 {
		conn, err := new(net.Dialer).DialContext(r.ctx, "tcp", address)
		r.ok(err)
		r.Cleanup(func() { _ = conn.Close() })
	}
	r.dial(r.open(weft.Config{HandshakeTimeout: testproc.Patience}), address)
}
