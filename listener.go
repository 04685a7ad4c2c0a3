package weft

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/connect/owner"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// maxBacklog is how many endpoints may wait for Accept.
const maxBacklog = 4096

// listenerDescriptors is the most that a listener holds: its socket, and two to learn who calls.
const listenerDescriptors = 3

var errBacklog = fmt.Errorf("%w: %d endpoints are waiting for Accept", ErrLimit, maxBacklog)

// Listener takes connections on one TCP port. Each has its own handshake in
// the background, and only those that finish it reach Accept.
type Listener struct {
	node   *Node
	socket *net.TCPListener
	owners *owner.Finder // It is nil unless only the process's own user is admitted.
	movers *stripeMovers
	ready  chan *Endpoint
	life   context.Context
	end    context.CancelFunc
	tasks  sync.WaitGroup
	once   sync.Once

	// places has an element for each caller that is admitted and not yet accepted.
	places chan struct{}

	memoryAddr net.Addr // It is set in place of socket if the node is in memory.
}

// Listen listens at "host:port". Port 0 picks a free one, and an empty host
// means every address of this machine. A node with neither Config.Secret nor
// Config.TLS may listen only on a loopback address, and admits only processes of its
// own user, unless Config.Insecure is set. On a system that does not say who calls,
// its Listen fails with ErrCredentials.
func (n *Node) Listen(address string) (*Listener, error) {
	l, err := n.listen(address)
	if err != nil {
		return nil, fmt.Errorf("weft: listen on %s: %w", address, handshake.MarkShortage(err))
	}
	return l, nil
}

func (n *Node) listen(address string) (*Listener, error) {
	if n.host != nil {
		return n.listenInMemory(address)
	}
	err := headroom.Descriptors(listenerDescriptors)
	if err != nil {
		return nil, err
	}
	config := net.ListenConfig{Control: func(_, resolved string, socket syscall.RawConn) error {
		return cmp.Or(n.checkExposure(resolved), tcp.Prepare(socket, resolved))
	}}
	socket, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, unwrapOpError(err)
	}
	l := &Listener{
		node: n, socket: socket.(*net.TCPListener), movers: new(stripeMovers),
		ready: make(chan *Endpoint, maxBacklog), places: make(chan struct{}, maxBacklog),
	}
	l.owners, err = n.newOwnerFinder(socket.Addr())
	if err != nil {
		l.release()
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		l.release()
		return nil, net.ErrClosed
	}
	l.life, l.end = context.WithCancel(context.Background())
	n.listeners[l] = struct{}{}
	l.tasks.Go(func() {
		defer l.release()
		auth.Serve(l.life, l.socket, n.config.HandshakeTimeout, l.runHandshake)
	})
	return l, nil
}

// release closes the listener's descriptors, when no handshake is under way.
func (l *Listener) release() {
	_ = l.socket.Close() // It may be closed already.
	if l.owners != nil {
		l.owners.Close()
	}
}

// Addr returns the address to dial.
func (l *Listener) Addr() net.Addr {
	if l.memoryAddr != nil {
		return l.memoryAddr
	}
	return l.socket.Addr()
}

// Accept returns the next endpoint. Up to 4096 may wait for it, and they
// receive messages meanwhile; further dials are refused. So a server that
// meets its peers through Node.Recv must still accept them.
func (l *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	var refused <-chan refusedCaller
	trace := handshake.TraceOf(ctx)
	if trace != nil {
		refused = l.node.refusals.events
	}
	for ctx.Err() == nil && l.life.Err() == nil {
		select {
		case ep := <-l.ready:
			<-l.places
			return ep, nil
		case r := <-refused:
			trace(r.from, r.err)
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
		l.stop()
		for waiting := true; waiting; {
			select {
			case ep := <-l.ready:
				ep.abortUnlessNamed()
			default:
				waiting = false
			}
		}
		l.node.mu.Lock()
		delete(l.node.listeners, l)
		l.node.mu.Unlock()
	})
	return err
}

// stop ends the listening and the handshakes, and leaves the endpoints that wait for Accept as they are.
func (l *Listener) stop() {
	l.end()
	l.tasks.Wait()
}

// runHandshake serves one caller, which asks for an endpoint or is a stripe of one.
func (l *Listener) runHandshake(ctx context.Context, pending *auth.PendingConn) {
	c := &caller{PendingConn: pending, listener: l}
	err := c.serve(ctx)
	if !c.kept {
		defer pending.Close()
	}
	if err == nil {
		return
	}
	if c.admitted {
		<-l.places
	}
	if l.life.Err() == nil && !errors.Is(err, net.ErrClosed) {
		l.node.refusals.add(refusedCaller{time.Now(), refusalFor(err), pending.RemoteAddr(), err})
	}
}

// caller is a connection in its handshake with a Listener. It implements handshake.Caller.
type caller struct {
	*auth.PendingConn
	listener *Listener
	admitted bool // It has one of the listener's places.
	kept     bool // Its connection has become a stripe.

	// The first record has been read to see what the caller is. The handshake reads these again.
	first    bytes.Buffer
	firstErr error
}

func (c *caller) serve(ctx context.Context) error {
	if c.Shortage != nil {
		handshake.TurnAway(c, c.Shortage)
		return c.Shortage
	}
	l := c.listener
	first, err := wire.ReadRecord(io.TeeReader(c.PendingConn, &c.first))
	if first.Stripe != nil {
		return c.becomeStripe(*first.Stripe)
	}
	c.firstErr = err
	result, err := l.node.side.Answer(ctx, c)
	if err != nil {
		return handshake.MarkShortage(unwrapOpError(c.Explain(err)))
	}
	ep, err := l.node.attach(result, l, c.LocalAddr(), c.RemoteAddr())
	if err != nil {
		return handshake.MarkShortage(err)
	}
	l.ready <- ep
	return nil
}

func (c *caller) becomeStripe(g wire.Stripe) error {
	err := c.listener.movers.accept(g, c.PendingConn)
	c.kept = err == nil
	if err != nil {
		handshake.TurnAway(c, err)
	}
	return err
}

func (c *caller) Read(p []byte) (int, error) {
	switch {
	case c.first.Len() > 0:
		return c.first.Read(p)
	case c.firstErr != nil:
		return 0, c.firstErr
	}
	return c.PendingConn.Read(p)
}

func (c *caller) Socket() *net.TCPConn { return c.TCPConn }

func (c *caller) Vet() error {
	defer c.BeginLink()
	if c.listener.owners == nil {
		return nil
	}
	return checkOwner(c.listener.owners, c)
}

func (c *caller) Admit() error {
	if !c.Leave() {
		return auth.ErrCrowded
	}
	select {
	case c.listener.places <- struct{}{}:
		c.admitted = true
		return nil
	default:
		return errBacklog
	}
}
