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
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

const (
	// maxStrangers is how many callers a lobby holds.
	maxStrangers = 1024

	// Grace is how long a stranger may keep a crowded listener waiting before it loses its
	// place. Time that the listener itself takes does not count. So a burst of real peers
	// queues in the kernel, and strangers that stall cannot stop that queue.
	Grace = time.Second

	// samplePeriod is how often a crowded lobby looks at whom it is waiting for.
	samplePeriod = Grace / 10

	// LinkDescriptors is what a link needs at the least, beside the socket of its handshake.
	LinkDescriptors = 2
)

// ErrCrowded is why a stranger was dropped.
var ErrCrowded = errors.New("it had stalled, and too many callers had not finished their handshakes")

// lobby bounds the callers of a listener that have yet to show that they are
// peers, in number and in time.
type lobby struct {
	vacancy  chan struct{} // It is signalled when a place or a descriptor may have come free.
	running  atomic.Int64  // It counts the handshakes, also of those who have left.
	unlinked atomic.Int64  // It counts those of them that have yet to open their links.

	mu        sync.Mutex
	strangers list.List // of *Stranger, oldest first
	sampled   time.Time
}

// Stranger is a caller with a place in a lobby. Its handshake must read through it,
// which is how the lobby knows who is waiting for whom.
type Stranger struct {
	*net.TCPConn

	// Shortage, if not nil, is why the process cannot afford this caller. Then greet
	// must turn it away at once, without waiting for it.
	Shortage error

	lobby   *lobby
	timeout time.Duration
	cancel  context.CancelFunc // It ends greet's context.
	release func() bool        // It keeps the end of that context from failing the connection.
	reading atomic.Bool
	linking bool // Only greet's goroutine uses it.

	// The lobby's lock guards the rest.
	place   *list.Element
	came    time.Time
	stalled time.Duration
	evicted bool
}

// Serve runs greet on a goroutine for each caller. The context of greet ends, and the
// caller's reads and writes fail, after timeout, when the caller is evicted, or when ctx
// ends. At that last, Serve closes socket and waits for every greet. To close a connection
// is up to greet.
func Serve(
	ctx context.Context, socket *net.TCPListener, timeout time.Duration, greet func(context.Context, *Stranger),
) {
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
			// The likely cause is a lack of descriptors, which strangers may hold.
			l.makeRoom(ctx)
			continue
		}
		s := &Stranger{TCPConn: conn, lobby: l, timeout: timeout}
		s.Shortage = l.awaitRoom(ctx)
		limited := l.enter(ctx, s)
		run := func() {
			defer s.finish()
			greet(limited, s)
		}
		if s.Shortage != nil {
			run() // Those who are turned away hold one descriptor between them.
		} else {
			tasks.Go(run)
		}
	}
}

// awaitRoom waits until there are a place and descriptors for one more caller. It fails if
// descriptors are short and there is no handshake whose end could free any.
func (l *lobby) awaitRoom(ctx context.Context) error {
	for ctx.Err() == nil {
		if !l.full() {
			idle := l.running.Load() == 0
			err := headroom.Descriptors(1 + LinkDescriptors + int(l.unlinked.Load()))
			if err == nil || idle {
				return err
			}
		}
		l.makeRoom(ctx)
	}
	return nil
}

func (l *lobby) full() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.strangers.Len() >= maxStrangers
}

// makeRoom evicts a stranger if one has had its grace, and waits a while for one to leave.
func (l *lobby) makeRoom(ctx context.Context) {
	select {
	case <-l.vacancy:
		return
	default:
	}
	l.evictStalled()
	select {
	case <-ctx.Done():
	case <-l.vacancy:
	case <-time.After(samplePeriod):
	}
}

func (l *lobby) evictStalled() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sample()
	for e := l.strangers.Front(); e != nil; e = e.Next() {
		s := e.Value.(*Stranger)
		if s.stalled >= Grace && s.awaited() {
			l.strangers.Remove(e)
			s.evicted = true
			Interrupt(s) // The context does this too, but perhaps only after greet has sent a refusal.
			s.cancel()
			return
		}
	}
}

// sample charges a period to each stranger that the listener is waiting for. To time the
// reads instead would charge it for a busy listener's delay in returning from them.
func (l *lobby) sample() {
	now := time.Now()
	if now.Sub(l.sampled) < samplePeriod {
		return
	}
	l.sampled = now
	for e := l.strangers.Front(); e != nil; e = e.Next() {
		s := e.Value.(*Stranger)
		if now.Sub(s.came) >= samplePeriod && s.awaited() {
			s.stalled += samplePeriod
		}
	}
}

// enter gives s a place, and returns the context of its handshake.
func (l *lobby) enter(ctx context.Context, s *Stranger) context.Context {
	ctx, s.cancel = context.WithTimeout(ctx, s.timeout)
	s.release = context.AfterFunc(ctx, func() { Interrupt(s) })
	l.running.Add(1)
	l.unlinked.Add(1)
	l.mu.Lock()
	defer l.mu.Unlock()
	s.came = time.Now()
	s.place = l.strangers.PushBack(s)
	return ctx
}

// finish follows greet.
func (s *Stranger) finish() {
	s.release()
	s.cancel()
	s.BeginLink()
	s.lobby.running.Add(-1)
	s.Leave()
}

// BeginLink says that the handshake is about to open its link. Until then the lobby leaves
// a descriptor for that, so that it takes no more callers than it can see through.
func (s *Stranger) BeginLink() {
	if !s.linking {
		s.linking = true
		s.lobby.unlinked.Add(-1)
	}
}

func (s *Stranger) Read(p []byte) (int, error) {
	s.reading.Store(true)
	defer s.reading.Store(false)
	return s.TCPConn.Read(p)
}

// awaited reports whether the listener wants bytes that the stranger has not sent.
func (s *Stranger) awaited() bool {
	raw, err := s.SyscallConn()
	if err != nil || !s.reading.Load() {
		return false
	}
	silent := false
	_ = raw.Control(func(fd uintptr) { silent = !sys.Readable(int(fd)) }) // If it is closed, nobody waits.
	return silent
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

// Keep is Leave for a connection that is to outlive greet. It reports false if it comes too late.
func (s *Stranger) Keep() bool { return s.Leave() && s.release() }

// Explain takes the error that ended a stranger's handshake. If that is the end of its
// context, Explain says which limit it met.
func (s *Stranger) Explain(err error) error {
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
