package weft_test

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

func (r *rig) talks(a, b *weft.Endpoint) {
	r.Helper()
	tx := r.startSend(a, 1, 1, large)
	r.recv(b, 1, 1, large)
	r.wait(tx)
	r.send(b, 2, 2, 8)
	r.recv(a, 2, 2, 8)
}

func (r *rig) rawDial(l *weft.Listener) net.Conn {
	r.Helper()
	conn, err := new(net.Dialer).DialContext(r.ctx, "tcp", l.Addr().String())
	r.ok(err)
	r.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestNodeDialsItself(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		node := r.open(weft.Config{})
		r.talks(r.join(node, node))
	})
}

func TestNodesDialEachOtherAtOnce(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		x, y := r.open(weft.Config{}), r.open(weft.Config{})
		lx, ly := r.listen(x), r.listen(y)
		for range 10 {
			var fromY *weft.Endpoint
			dialled := async(func() (err error) {
				fromY, err = y.Dial(r.ctx, lx.Addr().String())
				return err
			})
			fromX := r.dial(x, ly.Addr().String())
			r.ok(<-dialled)
			r.talks(fromX, r.accept(ly))
			r.talks(fromY, r.accept(lx))
		}
	})
}

func TestAddressForms(t *testing.T) {
	for _, c := range [][2]string{{"127.0.0.1", "127.0.0.1"}, {"::1", "::1"}, {"localhost", "localhost"}} {
		t.Run(c[0], func(t *testing.T) {
			onPaths(t, realPaths(), func(r *rig) {
				l, err := r.open(weft.Config{}).Listen(net.JoinHostPort(c[0], "0"))
				if err != nil && c[0] == "::1" {
					testproc.Skip(r, "this machine has no IPv6 loopback")
				}
				r.ok(err)
				_, port, _ := net.SplitHostPort(l.Addr().String())
				a, b := r.dial(r.open(weft.Config{}), net.JoinHostPort(c[1], port)), r.accept(l)
				r.talks(a, b)
				if a.LocalAddr().String() != b.RemoteAddr().String() {
					r.Fatalf("one side is at %v and the other sees it at %v", a.LocalAddr(), b.RemoteAddr())
				}
			})
		})
	}
}

// Guarantee 9.
func TestPathSaysWhatWasPassedOver(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs two transports")
	}
	r := newRig(t, "")
	a, b := r.pair()
	if p := a.Path(); p.Transport != "shm" || len(p.PassedOver) != 0 || p.EagerLimit != eager {
		t.Fatalf("by default the path is %v", p)
	}
	r.talks(a, b)
	if got := a.Stats(); got != (weft.Stats{Rendezvous: 1, BytesSent: large, Received: 1, BytesReceived: 8}) {
		t.Fatalf("stats are %+v", got)
	}

	a, b = r.join(r.open(weft.Config{}), r.open(weft.Config{Transports: []string{"tcp"}}))
	for ep, side := range map[*weft.Endpoint]string{a: "on the peer", b: "on this side"} {
		p := ep.Path()
		if want := (weft.Transport{Name: "shm", Reason: side + ", it is not listed in Config.Transports"}); p.Transport != "tcp" || len(p.PassedOver) != 3 || p.PassedOver[0] != want {
			t.Fatalf("the path is %v", p)
		}
	}

	l := r.listen(r.open(weft.Config{Transports: []string{"tcp"}}))
	_, err := r.open(weft.Config{Transports: []string{"shm"}}).Dial(r.ctx, l.Addr().String())
	r.is(err, errors.ErrUnsupported, "this side offers [shm]", "the peer offers [tcp]")
	_, err = l.Accept(r.soon())
	r.is(err, context.DeadlineExceeded)
}

func TestStrangersNeverDelayAPeerOrReachAccept(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		// If a dial waited for a stranger's handshake to time out, the test would.
		l := r.listen(r.open(weft.Config{HandshakeTimeout: 2 * testproc.Patience}))
		oldest := r.rawDial(l)
		for range 1100 {
			r.rawDial(l)
		}
		for _, text := range []string{"GET / HTTP/1.1\r\n\r\n", "\x16\x03\x01", "\x89WEFT\n\xff\xff", "\x89WEFT\n\x02\x00{]", "\x89WEFT\n\x02\x00{}"} {
			conn := r.rawDial(l)
			_, err := io.WriteString(conn, text)
			r.ok(err)
			if answer, _ := io.ReadAll(conn); len(answer) > 0 {
				r.Fatalf("%q was answered with %q", text, answer)
			}
		}
		_, err := io.WriteString(r.rawDial(l), "\x89WE")
		r.ok(err)
		r.talks(r.dial(r.open(weft.Config{}), l.Addr().String()), r.accept(l))
		_, err = l.Accept(r.soon())
		r.is(err, context.DeadlineExceeded)
		_, err = oldest.Read(make([]byte, 1))
		r.is(err, io.EOF)
	})
}

func TestListenerRefusesABadHelloWithItsReason(t *testing.T) {
	r := newRig(t, "")
	l := r.listen(r.open(weft.Config{}))
	for want, hello := range map[string]wire.Hello{
		"2 to 2 and the other 7 to 9": {OldestVersion: 7, NewestVersion: 9},
		"credit for 0 messages":       {OldestVersion: 1, NewestVersion: 9},
		"offers 17 transports":        {OldestVersion: 2, NewestVersion: 2, Offers: make([]wire.Offer, 17)},
	} {
		conn := r.rawDial(l)
		r.ok(wire.WriteRecord(conn, wire.Record{Hello: &hello}))
		answer, err := wire.ReadRecord(conn)
		r.ok(err)
		if !strings.Contains(answer.Failure, want) {
			t.Errorf("the refusal is %q, want %q", answer.Failure, want)
		}
	}
}

func TestDialNamesWhatIsWrongWithTheServer(t *testing.T) {
	r := newRig(t, "")
	foreign, err := new(net.ListenConfig).Listen(r.ctx, "tcp", "127.0.0.1:0")
	r.ok(err)
	address := foreign.Addr().String()
	node := r.open(weft.Config{})

	served := async(func() error {
		conn, err := foreign.Accept()
		if err != nil {
			return err
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "SSH-2.0-x\r\n")
		_, _ = io.Copy(io.Discard, conn)
		return nil
	})
	_, err = node.Dial(r.ctx, address)
	r.is(err, nil, address, "does not speak Weft")
	r.ok(<-served)

	// From here on it says nothing.
	_, err = node.Dial(r.soon(), address)
	r.is(err, context.DeadlineExceeded)
	_, err = r.open(weft.Config{HandshakeTimeout: moment}).Dial(r.ctx, address)
	r.is(err, context.DeadlineExceeded)
	dialling := async(func() error { _, err := node.Dial(r.ctx, address); return err })
	<-r.soon().Done()
	r.ok(node.Close())
	r.is(<-dialling, net.ErrClosed)

	r.ok(foreign.Close())
	node = r.open(weft.Config{})
	_, err = node.Dial(r.ctx, address)
	r.is(err, syscall.ECONNREFUSED, address)
	_, err = node.Dial(r.ctx, "127.0.0.1")
	r.is(err, nil, "missing port")
}

// lateContext ends a moment after its deadline, as any context may on a busy machine.
type lateContext struct{ context.Context }

func (lateContext) Deadline() (time.Time, bool) { return time.Now(), true }

func TestDialThatRunsOutOfTimeGivesItsContextsError(t *testing.T) {
	r := newRig(t, "")
	node := r.open(weft.Config{})
	_, err := node.Dial(lateContext{r.soon()}, r.listen(node).Addr().String())
	r.is(err, context.DeadlineExceeded, context.DeadlineExceeded.Error())
}

func TestListenerCloseAbortsOnlyTheUnaccepted(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		client, l := r.open(weft.Config{}), r.listen(r.open(weft.Config{}))
		a, b := r.dial(client, l.Addr().String()), r.accept(l)
		waiting := r.dial(client, l.Addr().String())
		r.ok(l.Close())
		r.fails(&r.startRecv(waiting, anyTag, 0).Request, weft.ErrPeerLost)
		r.talks(a, b)
	})
}

func TestEndpointMetThroughAReceiveIsClosedInGoodOrder(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		server := r.open(weft.Config{})
		client := r.dial(r.open(weft.Config{}), r.listen(server).Addr().String())
		r.send(client, 1, 1, 8)
		reply := r.startRecv(client, anyTag, huge)
		r.startSend(r.got(r.startRecv(server, anyTag, 8), 1, 8).Peer, 2, 2, huge)
		r.ok(server.Close())
		r.got(reply, 2, huge)
	})
}

func TestBacklogIsBounded(t *testing.T) {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil || files.Cur < 10_000 {
		testproc.Skip(t, "it needs 10,000 open files")
	}
	r := newRig(t, "tcp")
	client, server := r.open(weft.Config{}), r.open(weft.Config{})
	l := r.listen(server)
	for range 4096 {
		r.dial(client, l.Addr().String())
	}
	_, err := client.Dial(r.ctx, l.Addr().String())
	r.is(err, weft.ErrLimit, "4096 endpoints are waiting for Accept")
	r.is(r.refusal(server, "backlog"), nil, "4096 endpoints")
	r.accept(l)
	r.dial(client, l.Addr().String())
}
