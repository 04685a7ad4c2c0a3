package host

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// The listener is so busy that no handshake ends within the grace that a stalled caller gets.
func TestBusyListenerDropsNobodyOfABurst(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for timeouts")
	}
	const dials, places = 1100, 1024
	r, ca := rig.New(t, "tcp"), authtest.NewAuthority(t)
	arrived, resume := make(chan struct{}, 2*dials), make(chan struct{})
	release := sync.OnceFunc(func() { close(resume) })
	defer release()
	busy := rig.AdjustTLS(ca.Config("listener"), func(c *tls.Config) {
		c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			arrived <- struct{}{}
			<-resume
			return nil, nil //nolint:nilnil // It keeps the configuration.
		}
	})
	server := r.Open(weft.Config{TLS: busy, HandshakeTimeout: testproc.Patience})
	client := r.Open(weft.Config{TLS: ca.Config("dialler"), HandshakeTimeout: testproc.Patience})
	l := r.Listen(server)
	var outcomes []<-chan error
	for range dials {
		outcomes = append(outcomes, rig.Async(func() error {
			ep, err := client.Dial(r.Ctx, l.Addr().String())
			if err == nil {
				ep.Abort()
			}
			return err
		}))
	}
	r.Eventually("every place is taken", func() bool { return len(arrived) >= places })
	time.Sleep(1500 * time.Millisecond)
	if len(arrived) != places {
		t.Errorf("%d handshakes have begun in %d places", len(arrived), places)
	}
	release()
	for _, outcome := range outcomes {
		r.OK(<-outcome)
	}
}

func TestStalledCallersCannotHoldTheLastDescriptors(t *testing.T) {
	rig.Slow(t)
	r := rig.New(t, "tcp")
	child := testproc.Start(r, testproc.Spec{Role: rig.FewFilesRole, Env: []string{"WEFT_HANDSHAKE_TIMEOUT=1h"}})
	address := child.Line()
	for range 130 {
		conn, err := new(net.Dialer).DialContext(r.Ctx, "tcp", address)
		r.OK(err)
		r.Cleanup(func() { _ = conn.Close() })
	}
	r.Dial(r.Open(weft.Config{HandshakeTimeout: testproc.Patience}), address)
}

// A stranger is turned away before a transport is chosen, so only the credentials make a difference.
func TestStrangersNeverDelayAPeerOrReachAccept(t *testing.T) {
	rig.OnPaths(t, []string{"tcp", rig.EncryptedTCP}, func(r *rig.Rig) {
		// If a dial waited for a stranger's handshake to time out, the test would.
		l := r.Listen(r.Open(weft.Config{HandshakeTimeout: 2 * testproc.Patience}))
		oldest := r.RawDial(l)
		for range 1100 {
			r.RawDial(l)
		}
		texts := []string{
			"GET / HTTP/1.1\r\n\r\n", "\x16\x03\x01", "\x89WEFT\n\xff\xff", "\x89WEFT\n\x02\x00{]", "\x89WEFT\n\x02\x00{}",
		}
		for _, text := range texts {
			conn := r.RawDial(l)
			_, err := io.WriteString(conn, text)
			r.OK(err)
			if answer, _ := io.ReadAll(conn); len(answer) > 0 {
				r.Fatalf("%q was answered with %q", text, answer)
			}
		}
		_, err := io.WriteString(r.RawDial(l), "\x89WE")
		r.OK(err)
		r.Talks(r.Dial(r.Open(weft.Config{}), l.Addr().String()), r.Accept(l))
		_, err = l.Accept(r.Soon())
		r.Is(err, context.DeadlineExceeded)
		_, err = oldest.Read(make([]byte, 1))
		r.Is(err, io.EOF)
	})
}
