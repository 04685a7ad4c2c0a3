package auth

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

const (
	// maxPending is how many handshakes a listener may have pending.
	maxPending = 1024

	// Grace is how long a caller may keep a crowded listener waiting before it is evicted. Time that the
	// listener itself takes does not count. So a burst of real peers queues in the kernel, and callers that
	// stall cannot block that queue.
	Grace = time.Second

	// samplePeriod is how often a crowded listener checks which callers it is waiting for.
	samplePeriod = Grace / 10

	// LinkDescriptors is what a link needs at the least, beside the socket of its handshake.
	LinkDescriptors = 2
)

// ErrCrowded is the error of a pending handshake that was evicted.
var ErrCrowded = errors.New("it had stalled, and too many callers had not finished their handshakes")

// pendingHandshakes bounds the callers of a listener that have yet to show that they are peers, in number and
// in time.
type pendingHandshakes struct {
	vacancy  chan struct{} // It is signalled when a place or a descriptor may have come free.
	running  atomic.Int64  // The handshakes that are running, including those that have called Leave.
	unlinked atomic.Int64  // The running handshakes that have yet to open their links.

	mu      sync.Mutex
	callers list.List // Each is a *Stranger, and the oldest is first.
	sampled time.Time
}

// Conn is the socket of a handshake: a TCP connection, or one of package unixsock.
type Conn interface {
	net.Conn
	syscall.Conn
}

// PendingConn is the connection of a caller whose handshake is pending. The handshake must read through it,
// which is how Serve knows when the listener is waiting for the caller.
type PendingConn struct {
	Conn

	// Shortage, if not nil, is why the process cannot afford this caller. Then greet
	// must turn it away at once, without waiting for it.
	Shortage error

	pending *pendingHandshakes
	timeout time.Duration
	cancel  context.CancelFunc // It ends greet's context.
	release func() bool        // It keeps the end of that context from failing the connection.
	reading atomic.Bool
	linking bool // Only greet's goroutine uses it.

	// pending.mu guards the rest.
	element    *list.Element
	acceptedAt time.Time
	stalled    time.Duration // How long the listener has been seen waiting for this caller.
	evicted    bool
}

// Serve accepts connections on socket, and runs greet on a goroutine for each. The context of greet ends, and
// the connection's reads and writes fail, after timeout, when the caller is evicted, or when ctx ends. When
// ctx ends, Serve closes socket and waits for every greet. It is for greet to close its connection.
func Serve(
	ctx context.Context, socket net.Listener, timeout time.Duration, greet func(context.Context, *PendingConn),
) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() {
		<-ctx.Done()
		_ = socket.Close() // Nothing was written to it.
	})
	p := &pendingHandshakes{vacancy: make(chan struct{}, 1)}
	for ctx.Err() == nil {
		conn, err := socket.Accept()
		if err != nil {
			// The likely cause is a lack of descriptors, which pending handshakes may hold.
			p.makeRoom(ctx)
			continue
		}
		s := &PendingConn{Conn: conn.(Conn), pending: p, timeout: timeout}
		s.Shortage = p.awaitRoom(ctx)
		limited := p.enter(ctx, s)
		run := func() {
			defer s.finish()
			greet(limited, s)
		}
		if s.Shortage != nil {
			run() // Callers are turned away one at a time, so they hold only one descriptor.
		} else {
			tasks.Go(run)
		}
	}
}

// awaitRoom waits until there are a place and descriptors for one more caller. It fails if
// descriptors are short and there is no handshake whose end could free any.
func (p *pendingHandshakes) awaitRoom(ctx context.Context) error {
	for ctx.Err() == nil {
		if !p.full() {
			idle := p.running.Load() == 0
			err := headroom.Descriptors(1 + LinkDescriptors + int(p.unlinked.Load()))
			if err == nil || idle {
				return err
			}
		}
		p.makeRoom(ctx)
	}
	return nil
}

func (p *pendingHandshakes) full() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.callers.Len() >= maxPending
}

// makeRoom evicts a caller that has stalled for Grace, if there is one, and waits a while for a vacancy.
func (p *pendingHandshakes) makeRoom(ctx context.Context) {
	select {
	case <-p.vacancy:
		return
	default:
	}
	p.evictStalled()
	select {
	case <-ctx.Done():
	case <-p.vacancy:
	case <-time.After(samplePeriod):
	}
}

func (p *pendingHandshakes) evictStalled() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sample()
	for e := p.callers.Front(); e != nil; e = e.Next() {
		s := e.Value.(*PendingConn)
		if s.stalled >= Grace && s.awaited() {
			p.callers.Remove(e)
			s.evicted = true
			Interrupt(s) // The context does this too, but perhaps only after greet has sent a refusal.
			s.cancel()
			return
		}
	}
}

// sample charges a period to each caller that the listener is waiting for. Timing the reads instead would
// charge the caller for a busy listener's delay in returning from them.
func (p *pendingHandshakes) sample() {
	now := time.Now()
	if now.Sub(p.sampled) < samplePeriod {
		return
	}
	p.sampled = now
	for e := p.callers.Front(); e != nil; e = e.Next() {
		s := e.Value.(*PendingConn)
		if now.Sub(s.acceptedAt) >= samplePeriod && s.awaited() {
			s.stalled += samplePeriod
		}
	}
}

// enter adds s to the pending handshakes, and returns the context of its handshake.
func (p *pendingHandshakes) enter(ctx context.Context, s *PendingConn) context.Context {
	ctx, s.cancel = context.WithTimeout(ctx, s.timeout)
	s.release = context.AfterFunc(ctx, func() { Interrupt(s) })
	p.running.Add(1)
	p.unlinked.Add(1)
	p.mu.Lock()
	defer p.mu.Unlock()
	s.acceptedAt = time.Now()
	s.element = p.callers.PushBack(s)
	return ctx
}

// finish cleans up after greet has returned.
func (s *PendingConn) finish() {
	s.release()
	s.cancel()
	s.BeginLink()
	s.pending.running.Add(-1)
	s.Leave()
}

// BeginLink says that the handshake is about to open its link. Until then Serve leaves a descriptor free for
// that, so that it accepts no more callers than it can finish.
func (s *PendingConn) BeginLink() {
	if !s.linking {
		s.linking = true
		s.pending.unlinked.Add(-1)
	}
}

func (s *PendingConn) Read(p []byte) (int, error) {
	s.reading.Store(true)
	defer s.reading.Store(false)
	return s.Conn.Read(p)
}

// awaited reports whether the listener is waiting for bytes that the caller has not sent.
func (s *PendingConn) awaited() bool {
	raw, err := s.SyscallConn()
	if err != nil || !s.reading.Load() {
		return false
	}
	silent := false
	_ = raw.Control(func(fd uintptr) { silent = !sys.Readable(int(fd)) }) // If it is closed, nobody waits.
	return silent
}

// Leave takes the caller out of the pending handshakes, so that it is never evicted. It returns false if the
// caller has been evicted already. Leave may be called again.
func (s *PendingConn) Leave() bool {
	p := s.pending
	p.mu.Lock()
	defer p.mu.Unlock()
	p.callers.Remove(s.element)
	select {
	case p.vacancy <- struct{}{}:
	default:
	}
	return !s.evicted
}

// Keep is Leave for a connection that is to outlive greet. It reports false if it comes too late.
func (s *PendingConn) Keep() bool { return s.Leave() && s.release() }

// Explain returns the error to report for a handshake that ended with err. If the handshake's context ended,
// the result says which limit it met.
func (s *PendingConn) Explain(err error) error {
	ended := errors.Is(err, os.ErrDeadlineExceeded) ||
		errors.Is(err, context.DeadlineExceeded) ||
		errors.Is(err, context.Canceled)
	switch {
	case !ended:
		return err
	case !s.Leave():
		return ErrCrowded
	}
	return fmt.Errorf("no handshake within %v: %w", s.timeout, os.ErrDeadlineExceeded)
}

// Interrupt fails the reads and writes of a handshake.
func Interrupt(conn net.Conn) { _ = conn.SetDeadline(time.Unix(1, 0)) }
