package auth

import (
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

const sharedSecret = "the secret that both sides share"

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func connected(t *testing.T) (dialler, listener net.Conn) {
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	defer l.Close()
	dialler, listener = must(new(net.Dialer).DialContext(t.Context(), "tcp", l.Addr().String())), must(l.Accept())
	for _, c := range []net.Conn{dialler, listener} {
		_ = c.SetDeadline(time.Now().Add(testproc.Patience))
		t.Cleanup(func() { c.Close() })
	}
	return dialler, listener
}

// start runs one side of the exchange, and returns a function that waits for it.
func start(side func() (*Session, error)) func() (*Session, error) {
	var s *Session
	done := make(chan error, 1)
	go func() {
		var err error
		s, err = side()
		done <- err
	}()
	return func() (*Session, error) { err := <-done; return s, err }
}

// withoutProof plays one side as far as anyone can who lacks the secret.
func withoutProof(conn net.Conn, dialling bool) *tls.Conn {
	c := must(New("any secret that is not the one", nil))
	_ = wire.WriteRecord(conn, wire.Record{Opening: &c.opening})
	must(wire.ReadRecord(conn))
	if dialling {
		return tls.Client(conn, c.client)
	}
	return tls.Server(conn, c.server)
}

func TestProofServesOnlyItsConnectionAndItsRole(t *testing.T) {
	c := must(New(sharedSecret, nil))
	near, first := connected(t)
	second, far := connected(t)
	dialled := start(func() (*Session, error) { return c.Dial(t.Context(), near, "") })
	answered := start(func() (*Session, error) { return c.Answer(t.Context(), far) })
	toDialler, toListener := withoutProof(first, false), withoutProof(second, true)

	proof := must(wire.ReadRecord(toDialler))
	err := cmp.Or(wire.WriteRecord(toListener, proof), wire.WriteRecord(toDialler, proof))
	if err != nil || len(proof.Token) != 32 {
		t.Fatalf("the proof is %x: %v", proof.Token, err)
	}
	if answer := must(wire.ReadRecord(toListener)); answer.Token != nil || answer.Failure == "" {
		t.Errorf("a caller that failed was told %+v", answer)
	}
	if _, err := answered(); !errors.Is(err, ErrRefused) {
		t.Errorf("a proof from another connection: %v", err)
	}
	if _, err := dialled(); !errors.Is(err, ErrRefused) {
		t.Errorf("the dialler's own proof: %v", err)
	}
}

func TestEmptyProofIsRefused(t *testing.T) {
	near, far := connected(t)
	answered := start(func() (*Session, error) { return must(New(sharedSecret, nil)).Answer(t.Context(), far) })
	_ = wire.WriteRecord(withoutProof(near, true), wire.Record{})
	if _, err := answered(); !errors.Is(err, ErrRefused) {
		t.Fatal(err)
	}
}

func TestSessionLeavesWhatFollowsItsRecords(t *testing.T) {
	c := must(New(sharedSecret, nil))
	near, far := connected(t)
	answered := start(func() (*Session, error) { return c.Answer(t.Context(), far) })
	a, b := must(c.Dial(t.Context(), near, "")), must(answered())
	must(io.WriteString(a, "sealed"))
	must(io.WriteString(near, "clear"))
	near.Close()
	got := make([]byte, 100)
	got = got[:must(b.Read(got))]
	if rest := must(io.ReadAll(far)); string(got) != "sealed" || string(rest) != "clear" {
		t.Fatalf("the session read %q, and left %q", got, rest)
	}
}

func TestUnauthenticatedPeerIsReadOnlySoFar(t *testing.T) {
	near, far := connected(t)
	answered := start(func() (*Session, error) { return must(New(sharedSecret, nil)).Answer(t.Context(), far) })
	withoutProof(near, true)
	// A ClientHello of 60,000 bytes, one to a record, which crypto/tls would read to its end.
	var slow []byte
	for _, b := range append([]byte{1, 0, 0xea, 0x60}, make([]byte, 60_000)...) {
		slow = append(slow, 22, 3, 1, 0, 1, b)
	}
	go func() { _, _ = near.Write(slow) }() // the cleanup ends it
	if _, err := answered(); !errors.Is(err, errTooManyBytes) {
		t.Fatal(err)
	}
}

func TestOtherVersionIsNamed(t *testing.T) {
	near, far := connected(t)
	_ = wire.WriteRecord(near, wire.Record{Opening: &wire.Opening{Version: 7, Secret: true}})
	_, err := must(New(sharedSecret, nil)).Answer(t.Context(), far)
	if err == nil || !strings.Contains(err.Error(), "by version 7") {
		t.Fatal(err)
	}
}
