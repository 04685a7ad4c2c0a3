package weft

import (
	"container/list"
	"context"
	"fmt"
	"net"
	"sync"
	"time"
)

const (
	// maxBacklog is how many endpoints may wait for Accept.
	maxBacklog = 4096

	// maxStrangers is how many connections may have yet to say hello. One more
	// ends the oldest, so silent ones cannot keep a real one out.
	maxStrangers = 1024

	// acceptRetry is the pause after the system refuses a new connection.
	acceptRetry = 5 * time.Millisecond
)

// Listener takes connections on one TCP port. Each has its own handshake in
// the background, and only those that finish it reach Accept.
type Listener struct {
	node   *Node
	socket *net.TCPListener
	ready  chan *Endpoint
	life   context.Context
	end    context.CancelFunc
	tasks  sync.WaitGroup
	once   sync.Once

	mu        sync.Mutex
	strangers list.List // of net.Conn, oldest first
	admitted  int       // past their hello, and not yet accepted
}

// Listen listens at "host:port". Port 0 picks a free one, and an empty host
// means every address of this machine. Anyone who can reach the port can
// become a peer.
func (n *Node) Listen(address string) (*Listener, error) {
	socket, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("weft: listen on %s: %w", address, bare(err))
	}
	l := &Listener{node: n, socket: socket.(*net.TCPListener), ready: make(chan *Endpoint, maxBacklog)}
	n.driver.Enter()
	defer n.driver.Leave()
	if n.closed {
		_ = socket.Close()
		return nil, fmt.Errorf("weft: listen on %s: %w", address, net.ErrClosed)
	}
	l.life, l.end = context.WithCancel(context.Background())
	n.listeners[l] = struct{}{}
	l.tasks.Go(l.serve)
	return l, nil
}

// Addr returns the address to dial.
func (l *Listener) Addr() net.Addr { return l.socket.Addr() }

// Accept returns the next endpoint. Up to 4096 may wait for it, and they
// receive messages meanwhile; further dials are refused. So a server that
// meets its peers through Node.Recv must still accept them.
func (l *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	if ctx.Err() == nil && l.life.Err() == nil {
		select {
		case ep := <-l.ready:
			l.release()
			return ep, nil
		case <-ctx.Done():
		case <-l.life.Done():
		}
	}
	err := ctx.Err()
	if err == nil {
		err = net.ErrClosed
	}
	return nil, fmt.Errorf("weft: accept on %s: %w", l.Addr(), err)
}

// Close stops listening, and aborts the endpoints that the program has not
// been given, by Accept, in a Status or through a handler. The others go on.
func (l *Listener) Close() error {
	err := fmt.Errorf("weft: close listener on %s: %w", l.Addr(), net.ErrClosed)
	l.once.Do(func() {
		err = nil
		l.end()
		_ = l.socket.Close() // nothing was written to it
		l.tasks.Wait()
		for waiting := true; waiting; {
			select {
			case ep := <-l.ready:
				ep.abortUnlessNamed()
			default:
				waiting = false
			}
		}
		l.node.driver.Enter()
		delete(l.node.listeners, l)
		l.node.driver.Leave()
	})
	return err
}

func (l *Listener) serve() {
	for l.life.Err() == nil {
		conn, err := l.socket.AcceptTCP()
		if err != nil {
			// The likely cause is a lack of descriptors, which strangers hold.
			l.evict(0)
			select {
			case <-l.life.Done():
			case <-time.After(acceptRetry):
			}
			continue
		}
		// Set before an eviction can, so that it does not undo one.
		_ = conn.SetDeadline(time.Now().Add(l.node.config.HandshakeTimeout))
		l.evict(maxStrangers - 1)
		l.mu.Lock()
		entry := l.strangers.PushBack(conn)
		l.mu.Unlock()
		l.tasks.Go(func() { l.greet(conn, entry) })
	}
}

// evict ends the oldest stranger if there are more than keep.
func (l *Listener) evict(keep int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.strangers.Len() > keep {
		interrupt(l.strangers.Remove(l.strangers.Front()).(net.Conn))
	}
}

// greet runs one handshake. A failure is the dialler's to report.
func (l *Listener) greet(conn *net.TCPConn, entry *list.Element) {
	defer conn.Close()
	defer context.AfterFunc(l.life, func() { interrupt(conn) })()
	admitted := false
	result, err := l.node.side.Answer(conn, func() error {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.strangers.Remove(entry)
		if l.admitted == maxBacklog {
			return fmt.Errorf("%d endpoints are waiting for Accept, which is the limit", maxBacklog)
		}
		l.admitted++
		admitted = true
		return nil
	})
	if err == nil {
		var ep *Endpoint
		if ep, err = l.node.attach(result, conn.LocalAddr(), conn.RemoteAddr()); err == nil {
			l.ready <- ep
			return
		}
	}
	if admitted {
		l.release()
	}
	l.mu.Lock()
	l.strangers.Remove(entry)
	l.mu.Unlock()
}

func (l *Listener) release() {
	l.mu.Lock()
	l.admitted--
	l.mu.Unlock()
}
