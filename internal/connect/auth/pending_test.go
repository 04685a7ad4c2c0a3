package auth

import (
	"errors"
	"net"
	"os"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

// A dialler dials again after a hang-up, but not after a refusal. So none may reach one that is evicted.
func TestEvictedCallerIsToldNothingMore(t *testing.T) {
	l := &pendingHandshakes{vacancy: make(chan struct{}, 1)}
	_, conn := connected(t)
	s := &PendingConn{Conn: conn.(*net.TCPConn), pending: l, timeout: testproc.Patience}
	l.enter(t.Context(), s)
	defer s.finish()
	s.release() // The end of the context acts on another goroutine, which may be late.
	s.reading.Store(true)
	s.stalled = Grace
	l.evictStalled()
	_, err := s.Write([]byte("a refusal"))
	if !errors.Is(err, os.ErrDeadlineExceeded) || !errors.Is(s.Explain(err), ErrCrowded) {
		t.Fatalf("a write after the eviction gave %v", err)
	}
}
