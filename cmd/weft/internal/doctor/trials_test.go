package doctor

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// against returns the findings of the transfers, for a peer that is given this long.
func against(t *testing.T, address string, timeout time.Duration) (all []Finding) {
	t.Helper()
	h := &host{environ: os.Environ()}
	h.paths, h.pathsErr = weft.Transports(weft.Config{})
	report := func(f ...Finding) { all = append(all, f...) }
	e := &trialRunner{Options: Options{Address: address, Timeout: timeout}, host: h, report: report}
	e.run(t.Context())
	return all
}

func server(t *testing.T) string {
	t.Helper()
	address, stop, err := session.Loopback("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return address
}

// listen serves each TCP connection, with its number from 0, and then closes it.
func listen(t *testing.T, serve func(int, net.Conn)) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var tasks sync.WaitGroup
	t.Cleanup(func() { _ = l.Close(); tasks.Wait() })
	tasks.Go(func() {
		for i := range 1000 {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { conn.Close() })
			tasks.Go(func() { defer conn.Close(); serve(i, conn) })
		}
	})
	return l.Addr().String()
}

// spoiler changes the byte at an offset, or with drop loses all from there on.
type spoiler struct {
	io.Writer
	at   int
	drop bool
}

func (s *spoiler) Write(p []byte) (int, error) {
	at := s.at
	s.at -= len(p)
	if s.drop && at < len(p) {
		return len(p), nil
	} else if 0 <= at && at < len(p) {
		p[at] ^= 0x40
	}
	return s.Writer.Write(p)
}

// relay corrupts one direction of one connection to a server, well inside its first large payload. Connection
// 0 is the control connection, and each trial has one of its own.
func relay(t *testing.T, connection int, toServer, drop bool) string {
	t.Setenv("WEFT_TRANSPORTS", "tcp")
	target := server(t)
	return listen(t, func(i int, near net.Conn) {
		far, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer far.Close()
		ways := map[bool]io.Writer{true: far, false: near}
		if i == connection {
			ways[toServer] = &spoiler{ways[toServer], 20_000, drop}
		}
		go func() { _, _ = io.Copy(ways[true], near); _ = far.(*net.TCPConn).CloseWrite() }()
		_, _ = io.Copy(ways[false], far)
	})
}

const largeMessages, firstLargePuts = 3, 6 // The numbers of those trials' connections.

func TestAFaithfulRelayPasses(t *testing.T) {
	expect(t, against(t, relay(t, -1, true, false), testproc.Patience),
		"ok peer", "ok default-path : tcp; not shm: on this side", "ok transfer tcp|eager; rendezvous", "ok order tcp")
}

func TestAlteredBytesFailTheirCheck(t *testing.T) {
	for _, toServer := range []bool{true, false} {
		expect(t, against(t, relay(t, largeMessages, toServer, false), testproc.Patience),
			"failure transfer tcp|4194307 bytes|verification failed: byte|Data is altered", "skipped order tcp")
		expect(t, against(t, relay(t, firstLargePuts, toServer, false), testproc.Patience),
			"ok transfer tcp", "failure order tcp|puts with a signal of 65536|verification failed|before its data")
	}
}

func TestLostBytesEndInTime(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for a timeout")
	}
	expect(t, against(t, relay(t, largeMessages, true, true), 5*time.Second),
		"failure transfer tcp|did not finish in 5s|the doctor's own limit (--timeout)|MTU")
}

// The server may be the first to report a trial that this side's timeout has broken off.
func TestTheTimeoutIsNamedWhateverErrorItCauses(t *testing.T) {
	for _, err := range []error{weft.ErrPeerLost, session.ErrOver} {
		o := outcome{failed: transferTrials()[0], err: err, limit: 15 * time.Second}
		expect(t, []Finding{judgeTransfer("tcp", o)}, "failure transfer tcp|in 15s|own limit|after that|longer --timeout")
	}
}

// peerOf starts a Weft listener that passes its first endpoint to the function, and returns its address.
func peerOf(t *testing.T, cfg weft.Config, serve func(*weft.Endpoint)) string {
	t.Helper()
	node, err := weft.Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	l, err := node.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var task sync.WaitGroup
	t.Cleanup(func() { task.Wait(); _ = node.Close() })
	task.Go(func() {
		if ep, err := l.Accept(t.Context()); err == nil {
			serve(ep)
		}
	})
	return l.Addr().String()
}

func TestWhatIsNotAServerIsNamed(t *testing.T) {
	const brief = 2 * time.Second
	type peer struct {
		address string
		timeout time.Duration
		want    string
	}
	// The port of a connection's near end stays taken, and nothing listens there.
	conn, err := net.Dial("tcp", listen(t, func(_ int, c net.Conn) { _, _ = io.Copy(io.Discard, c) }))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	t.Setenv("WEFT_TRANSPORTS", "tcp")
	peers := []peer{
		{conn.LocalAddr().String(), testproc.Patience, "nothing is listening|weft perf -p"},
		{conn.RemoteAddr().String(), brief, "a TCP connection is made, but no handshake"},
		{listen(t, func(_ int, c net.Conn) {
			_, _ = io.WriteString(c, "SSH-2.0\r\n")
			_, _ = io.Copy(io.Discard, c)
		}), testproc.Patience, "another program has the port"},
		{listen(t, func(int, net.Conn) {}), testproc.Patience, "may not be Weft"},
		{peerOf(t, weft.Config{Secret: "the secret of the server"}, nil), testproc.Patience,
			"the peer has a secret|WEFT_SECRET"},
		{peerOf(t, weft.Config{}, func(*weft.Endpoint) {}), brief, "does not answer as weft perf does|said nothing"},
		{peerOf(t, weft.Config{}, func(ep *weft.Endpoint) { _ = ep.Close() }), testproc.Patience,
			"does not answer as weft perf does"},
		{peerOf(t, weft.Config{}, func(ep *weft.Endpoint) {
			buf := make([]byte, 1024)
			st, _ := ep.RecvMatch(t.Context(), weft.Match{Ignore: weft.AllBits}, weft.Bytes(buf))
			_ = ep.Send(t.Context(), st.Tag, weft.Bytes(buf[:st.Len]))
		}), testproc.Patience, "does not answer as weft perf does"},
	}
	if runtime.GOOS == "linux" {
		onlyShm := peerOf(t, weft.Config{Transports: []string{"shm"}}, nil)
		peers = append(peers, peer{onlyShm, testproc.Patience, "no path in common|WEFT_TRANSPORTS"})
	}
	var tasks sync.WaitGroup
	for _, p := range peers {
		tasks.Go(func() { expect(t, against(t, p.address, p.timeout), "failure peer|"+p.want) })
	}
	tasks.Wait()
}

// These would take a network to bring about.
func TestErrorsOfANetworkAreNamed(t *testing.T) {
	lookup := &net.DNSError{Err: "no such host", Name: "peer.invalid"}
	for want, errs := range map[string][2]error{
		"not resolved|no such host": {lookup},
		"not resolved|resolv.conf":  {context.DeadlineExceeded, lookup},
		"no route":                  {os.NewSyscallError("connect", syscall.ENETUNREACH)},
		"no TCP connection|port 7":  {context.DeadlineExceeded, os.ErrDeadlineExceeded},
	} {
		f := judgeDial(check{"peer", "peer.invalid:7"}, "peer.invalid:7", errs[0], errs[1])
		expect(t, []Finding{f}, "failure peer|"+want)
	}
}

func TestAPathThatDoesNotConnect(t *testing.T) {
	h := &host{paths: []weft.Transport{{Name: "shm"}, {Name: "verbs"}, {Name: "tcp"}}}
	const unlisted = "on this side, it is not listed in Config.Transports"
	judge := func(path, reasons string, local bool) []Finding {
		const prefix = "no path in common: this side offers [], the peer offers [] ("
		return []Finding{h.judgeNotConnected(path, errors.New(prefix+reasons+"; tcp: "+unlisted+")"), local)}
	}
	const apart = "shm: the two processes are on different hosts or in different network namespaces; verbs: " + unlisted
	expect(t, judge("shm", apart, false), "skipped transfer shm: the two processes|namespaces Cure")
	expect(t, judge("shm", apart, true), "failure transfer shm")
	expect(t, judge("verbs", "shm: "+unlisted+"; verbs: on the peer, port 1 is not active", false),
		"warning transfer verbs: on the peer, port 1 is not active Cure: Run weft doctor on the peer")
	expect(t, judge("verbs", "shm: "+unlisted+"; verbs: no rail answers", false),
		"failure transfer verbs|no rail answers|4791")
}

func TestACallThatHangsIsLeftBehind(t *testing.T) {
	_, err := withTimeout(t.Context(), time.Millisecond, func() (int, error) { <-t.Context().Done(); return 0, nil })
	if !errors.As(err, new(hungError)) {
		t.Error(err)
	}
}
