package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold guarantee 5 for a stream whose writer exits as soon as it has closed.

const (
	longTail  = 5 << 20
	shortTail = 900 << 10 // It fits the kernel's buffers, and its reader still returns credit.
	tinyTail  = 40_000    // Its reader returns no credit.
)

func writerRole(name string, size int) string {
	return rig.PeerRole(name, func(_ context.Context, ep *weft.Endpoint) error {
		testproc.AwaitCue()
		_, err := ep.Conn().Write(rig.Payload(1, size))
		return errors.Join(err, ep.Conn().Close())
	})
}

var (
	longWriterRole  = writerRole("long writer", longTail)
	shortWriterRole = writerRole("short writer", shortTail)
	tinyWriterRole  = writerRole("tiny writer", tinyTail)

	// It answers one HTTP request on the endpoint's stream, and shuts down.
	webServerRole = rig.PeerRole("web server", func(ctx context.Context, ep *weft.Endpoint) error {
		testproc.AwaitCue()
		asked := make(chan struct{})
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			close(asked)
			_, _ = w.Write(rig.Payload(1, longTail)) // The client checks it.
		})}
		conns := make(oneConn, 1)
		conns <- ep.Conn()
		go func() { _ = server.Serve(conns) }() // It ends with the shutdown.
		<-asked
		return server.Shutdown(ctx)
	})
)

// oneConn is a net.Listener for the connections in it.
type oneConn chan net.Conn

func (l oneConn) Accept() (net.Conn, error) {
	if conn, open := <-l; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l oneConn) Close() error { close(l); return nil }

func (oneConn) Addr() net.Addr { return new(net.TCPAddr) }

func readsAll(r *rig.Rig, from io.Reader, child *testproc.Child, size int) {
	r.Helper()
	got, err := io.ReadAll(from)
	r.OK(err)
	r.Same("the stream", got, rig.Payload(1, size))
	if child.Wait() != 0 {
		r.Fatal("the writer failed")
	}
}

func TestSlowLinkDeliversAStreamsTailThoughTheWriterExits(t *testing.T) {
	rig.Slow(t)
	testproc.Isolate(t, func(here *testproc.Host) {
		here.Run("ip link set dev lo mtu 1500")
		here.Run("tc qdisc add dev lo root tbf rate 100mbit burst 64kb latency 100ms")
		for _, path := range []string{"tcp", rig.EncryptedTCP} {
			r := rig.New(t, path)
			ep, child := r.Spawn(longWriterRole)
			child.Cue()
			readsAll(r, ep.Conn(), child, longTail)
		}

		r := rig.New(t, "tcp")
		ep, child := r.Spawn(webServerRole)
		child.Cue()
		dial := func(context.Context, string, string) (net.Conn, error) { return ep.Conn(), nil }
		client := &http.Client{Transport: &http.Transport{DialContext: dial}}
		defer client.CloseIdleConnections()
		response, err := client.Get("http://server/")
		r.OK(err)
		readsAll(r, response.Body, child, longTail)
		r.OK(response.Body.Close())
	})
}

// The writer must go on acknowledging, or the reader takes the path for one that drops packets.
func TestSlowLinkDeliversATailThatTakesLongerThanPeerTimeout(t *testing.T) {
	rig.Slow(t)
	testproc.Isolate(t, func(here *testproc.Host) {
		here.Run("ip link set dev lo mtu 1500")
		here.Run("tc qdisc add dev lo root tbf rate 160kbit burst 3kb latency 100ms")
		r := rig.New(t, "tcp")
		a, b := r.PairWith(weft.Config{PeerTimeout: 5 * time.Second})
		const size = 120_000
		_, err := a.Conn().Write(rig.Payload(1, size))
		r.OK(err)
		closed := rig.Async(a.Conn().Close)
		time.Sleep(10 * rig.Moment)
		_, err = b.Conn().Write(make([]byte, 1000))
		r.OK(err)
		got, err := io.ReadAll(b.Conn())
		r.OK(errors.Join(err, <-closed))
		r.Same("the stream", got, rig.Payload(1, size))
	})
}

// A frame from the reader would make the kernel of a writer that has exited reset the connection.
func TestSlowLinkDeliversATinyTailThoughTheReaderWrites(t *testing.T) {
	rig.Slow(t)
	testproc.Isolate(t, func(here *testproc.Host) {
		here.Run("ip link set dev lo mtu 1500")
		here.Run("tc qdisc add dev lo root tbf rate 320kbit burst 3kb latency 100ms")
		r := rig.New(t, "tcp")
		ep, child := r.Spawn(tinyWriterRole)
		child.Cue()
		time.Sleep(10 * rig.Moment)
		r.OK(ep.Conn().CloseWrite())
		readsAll(r, ep.Conn(), child, tinyTail)
	})
}

// The reader's process has to be the stopped one, so this one only conducts.
var countingReaderRole = rig.Role("counting reader", func([]string) error {
	_, l, err := rig.ListenAndAnnounce()
	if err != nil {
		return err
	}
	conn, err := l.Net().Accept()
	if err != nil {
		return err
	}
	fmt.Println("accepted")
	got, err := io.ReadAll(conn)
	fmt.Println(string(got) == string(rig.Payload(1, shortTail)), len(got), err)
	return nil
})

func TestStoppedReaderGetsAStreamsTailThoughTheWriterExits(t *testing.T) {
	rig.Slow(t)
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		env := append(r.Env(), "WEFT_TRANSPORTS="+r.Path, "WEFT_CLOSE_TIMEOUT=24h")
		reader := testproc.Start(r, testproc.Spec{Role: countingReaderRole, Env: env})
		writer := testproc.Start(r, testproc.Spec{Role: shortWriterRole, Env: env, Args: []string{reader.Line()}})
		reader.Line()
		reader.Stop()
		writer.Cue()
		if writer.Wait() != 0 {
			r.Fatal("the writer failed")
		}
		time.Sleep(rig.Moment)
		reader.Signal(syscall.SIGCONT)
		if line := reader.Line(); line != "true 921600 <nil>" {
			r.Fatalf("whole, bytes, error: %s", line)
		}
	})
}
