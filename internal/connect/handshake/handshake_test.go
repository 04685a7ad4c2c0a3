package handshake

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func connected(t *testing.T) (dialler, listener *net.TCPConn) {
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	defer l.Close()
	dialler = must(new(net.Dialer).DialContext(t.Context(), "tcp", l.Addr().String())).(*net.TCPConn)
	listener = must(l.Accept()).(*net.TCPConn)
	for _, c := range []net.Conn{dialler, listener} {
		_ = c.SetDeadline(time.Now().Add(testproc.Patience))
		t.Cleanup(func() { c.Close() })
	}
	return dialler, listener
}

func sideWith(choices ...Choice) Side {
	return Side{Choices: choices, Window: wire.Credits{Messages: 1}, PeerTimeout: MinPeerTimeout}
}

func overTCP() Choice { return Choice{Provider: tcp.Provider()} }

// failing is a transport named "tcp" whose Connect fails.
func failing(err error) Choice {
	c := overTCP()
	c.Connect = func(transport.Setup) (transport.Link, error) { return nil, err }
	return c
}

// anyone is a Caller that is always let in.
type anyone struct{ *net.TCPConn }

func (a anyone) Socket() auth.Conn { return a.TCPConn }
func (anyone) Vet() error          { return nil }
func (anyone) Admit() error        { return nil }

type outcome struct {
	Result
	err error
}

// meet returns the dialler's outcome and the listener's.
func meet(t *testing.T, dialler, listener Side) [2]outcome {
	near, far := connected(t)
	answered := make(chan outcome, 1)
	go func() {
		r, err := listener.Answer(t.Context(), anyone{far})
		answered <- outcome{r, err}
	}()
	r, err := dialler.Dial(t.Context(), near, "")
	both := [2]outcome{{r, err}, <-answered}
	for _, o := range both {
		if o.err == nil {
			t.Cleanup(o.Link.Close)
		}
	}
	return both
}

func TestSidesKeepTheFeaturesThatBothHave(t *testing.T) {
	dialler, listener := sideWith(overTCP()), sideWith(overTCP())
	dialler.Features, listener.Features = 1<<63|0b011, 1<<63|0b110
	for _, o := range meet(t, dialler, listener) {
		if o.err != nil || o.Version != 2 || o.Features != 1<<63|0b010 {
			t.Errorf("version %d, features %#x: %v", o.Version, o.Features, o.err)
		}
	}
}

// Handshakes that run at once can all find the same descriptors free.
func TestLinkThatCutsIntoTheReserveIsRefused(t *testing.T) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) }()
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	checked := make(chan struct{}) // The dialler shares the process, and must pass its own check first.
	raced := overTCP()
	raced.Connect = func(s transport.Setup) (transport.Link, error) {
		<-checked
		for range 128 - 32 {
			file := must(os.Open(os.DevNull))
			t.Cleanup(func() { _ = file.Close() })
		}
		return overTCP().Connect(s)
	}
	patient := overTCP()
	patient.Connect = func(s transport.Setup) (transport.Link, error) {
		close(checked)
		_, err := s.Tokens.ReceiveToken()
		return nil, cmp.Or(err, errors.New("the listener kept its link"))
	}
	for _, o := range meet(t, sideWith(patient), sideWith(raced)) {
		if !errors.Is(o.err, proto.ErrLimit) {
			t.Errorf("got %v, want a limit", o.err)
		}
	}
}

func TestShortageOnEitherSideIsALimitOnBoth(t *testing.T) {
	short := overTCP()
	short.Missing, short.Cause = "its probe ran out of descriptors", wire.CauseLimit
	choices := map[string]Choice{"probe": short}
	for _, errno := range []syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS} {
		choices[errno.Error()] = failing(os.NewSyscallError("call", errno))
	}
	for name, c := range choices {
		for _, sides := range [][2]Choice{{c, overTCP()}, {overTCP(), c}} {
			for _, o := range meet(t, sideWith(sides[0]), sideWith(sides[1])) {
				if !errors.Is(o.err, proto.ErrLimit) || errors.Is(o.err, errors.ErrUnsupported) {
					t.Errorf("%s: %v", name, o.err)
				}
			}
		}
	}
	for _, o := range meet(t, sideWith(overTCP()), sideWith(failing(syscall.EPERM))) {
		if errors.Is(o.err, proto.ErrLimit) || !errors.Is(o.err, errors.ErrUnsupported) {
			t.Errorf("a failure that is no shortage: %v", o.err)
		}
	}
}

// A listener that drops a caller also closes what a transport has opened for it, and the dialler may meet that first.
func TestListenerThatHangsUpDuringTheLastAttemptIsNotALackOfPaths(t *testing.T) {
	near, far := connected(t)
	dropped := make(chan struct{})
	listener, dialler := overTCP(), overTCP()
	listener.Connect = func(s transport.Setup) (transport.Link, error) {
		err := s.Tokens.SendToken(nil)
		auth.Interrupt(far)
		return nil, errors.Join(err, context.Canceled)
	}
	dialler.Connect = func(s transport.Setup) (transport.Link, error) {
		_, err := s.Tokens.ReceiveToken()
		<-dropped
		return nil, errors.Join(err, syscall.ECONNREFUSED)
	}
	go func() {
		defer close(dropped)
		defer far.Close()
		_, _ = sideWith(listener).Answer(t.Context(), anyone{far})
	}()
	_, err := sideWith(dialler).Dial(t.Context(), near, "")
	if !errors.Is(err, auth.ErrHungUp) && !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the dial gave %v", err)
	}
}

// The peer's records are those of the last release that spoke version 1.
func TestOlderPeerIsToldToUpgrade(t *testing.T) {
	oldHello := wire.Record{Hello: &wire.Hello{OldestVersion: 1, NewestVersion: 1, Window: wire.Credits{Messages: 1}}}
	oldRefusal := wire.Record{Failure: "no protocol version in common", Final: true}
	for _, secret := range []string{"", "a secret that is long enough"} {
		side := sideWith(overTCP())
		side.Credentials = must(auth.New(secret, nil))

		// play sends one record as the old side, and returns the one that it gets.
		play := func(conn net.Conn, dialling bool, r wire.Record) <-chan wire.Record {
			heard := make(chan wire.Record, 1)
			go func() {
				x := exchange{records: conn}
				if secret != "" && dialling {
					x.records = must(side.Credentials.Dial(context.Background(), conn, ""))
				} else if secret != "" {
					x.records = must(side.Credentials.Answer(context.Background(), conn))
				}
				_ = x.write(r)
				heard <- must(wire.ReadRecord(x.records))
			}()
			return heard
		}

		near, far := connected(t)
		heard := play(near, true, oldHello)
		_, answered := side.Answer(t.Context(), anyone{far})
		told := errors.New((<-heard).Failure)

		near, far = connected(t)
		heard = play(far, false, oldRefusal)
		_, dialled := side.Dial(t.Context(), near, "")
		<-heard

		for _, err := range []error{answered, told, dialled} {
			if err == nil || !strings.Contains(err.Error(), "upgrade both ends") {
				t.Errorf("with the secret %q: %v", secret, err)
			}
		}
	}
}
