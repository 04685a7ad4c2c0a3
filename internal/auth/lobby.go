package auth

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// maxStrangers is how many callers a lobby holds.
	maxStrangers = 1024

	// grace is how long a stranger keeps its place however many wait behind it. So a
	// burst of real peers queues in the kernel and loses nobody, and that queue moves
	// on by at least maxStrangers in this time whatever the strangers do.
	grace = time.Second

	// acceptRetry is the pause after the system refuses a new connection.
	acceptRetry = 5 * time.Millisecond
)

// ErrCrowded is why a stranger was dropped.
var ErrCrowded = errors.New("it was the oldest of too many callers that had not finished their handshakes")

// lobby bounds the callers of a listener that have yet to show that they are
// peers, in number and in time.
type lobby struct {
	mu        sync.Mutex
	strangers list.List // of *Stranger, oldest first
	vacancy   chan struct{}
}

// Stranger is a caller with a place in a lobby.
type Stranger struct {
	Conn *net.TCPConn

	lobby   *lobby
	place   *list.Element
	came    time.Time
	timeout time.Duration
	release func() bool // from the end of Serve's context
	evicted bool
}

// Serve runs greet on a goroutine for each caller, whose connection has a deadline
// timeout away. When ctx ends it closes socket, fails the reads and writes of every
// greet, and waits for them. To close a connection is up to greet.
func Serve(ctx context.Context, socket *net.TCPListener, timeout time.Duration, greet func(*Stranger)) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() {
		<-ctx.Done()
		_ = socket.Close() // nothing was written to it
	})
	l := &lobby{vacancy: make(chan struct{}, 1)}
	for ctx.Err() == nil {
		conn, err := socket.AcceptTCP()
		if err != nil {
			// The likely cause is a lack of descriptors, which strangers hold.
			l.evict(0)
			l.pause(ctx, acceptRetry)
			continue
		}
		for wait := l.evict(maxStrangers - 1); wait > 0 && ctx.Err() == nil; wait = l.evict(maxStrangers - 1) {
			l.pause(ctx, wait)
		}
		s := &Stranger{Conn: conn, lobby: l, came: time.Now(), timeout: timeout}
		_ = conn.SetDeadline(s.came.Add(timeout)) // before an eviction can, so as not to undo one
		l.mu.Lock()
		s.place = l.strangers.PushBack(s)
		l.mu.Unlock()
		tasks.Go(func() {
			defer s.Leave()
			s.release = context.AfterFunc(ctx, func() { Interrupt(conn) })
			defer s.release()
			greet(s)
		})
	}
}

func (l *lobby) pause(ctx context.Context, most time.Duration) {
	select {
	case <-ctx.Done():
	case <-l.vacancy:
	case <-time.After(most):
	}
}

// evict ends the oldest stranger if there are more than keep, or says how much grace it has left.
func (l *lobby) evict(keep int) (wait time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.strangers.Len() <= keep {
		return 0
	}
	s := l.strangers.Front().Value.(*Stranger)
	if wait = grace - time.Since(s.came); wait <= 0 {
		l.strangers.Remove(s.place)
		s.evicted = true
		Interrupt(s.Conn)
	}
	return wait
}

// Leave gives up the place, and reports whether the stranger still had it. If so it is
// never evicted. Leave may be called again.
func (s *Stranger) Leave() bool {
	l := s.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	l.strangers.Remove(s.place)
	select {
	case l.vacancy <- struct{}{}:
	default:
	}
	return !s.evicted
}

// Keep is Leave for a connection that is to outlive Serve. It lifts the deadline, and
// reports false if it comes too late.
func (s *Stranger) Keep() bool {
	return s.Leave() && s.release() && s.Conn.SetDeadline(time.Time{}) == nil
}

// Explain takes the error that ended a stranger's handshake. If that is its deadline,
// Explain says which limit it met.
func (s *Stranger) Explain(err error) error {
	switch {
	case !errors.Is(err, os.ErrDeadlineExceeded):
		return err
	case !s.Leave():
		return ErrCrowded
	}
	return fmt.Errorf("no handshake within %v: %w", s.timeout, os.ErrDeadlineExceeded)
}

// Interrupt fails the reads and writes of a handshake.
func Interrupt(conn net.Conn) { _ = conn.SetDeadline(time.Unix(1, 0)) }
