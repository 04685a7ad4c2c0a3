package weft

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/connect/owner"
	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// listenerDescriptors is the most that a listener holds: its socket, and two to learn who calls.
const listenerDescriptors = 3

// Listener takes connections on one TCP port or Unix socket. Each has its own handshake in
// the background, and only those that finish it reach Accept.
type Listener struct {
	node    *Node
	socket  net.Listener
	owners  *owner.Finder // It is nil unless only the process's own user is admitted.
	movers  *stripeMovers
	backlog *backlog
	life    context.Context
	end     context.CancelFunc
	tasks   sync.WaitGroup
	once    sync.Once

	memoryAddr net.Addr // It is set in place of socket if the node is in memory.
}

// Listen listens at "host:port". Port 0 picks a free one, and an empty host
// means every address of this machine. A node with neither Config.Secret nor
// Config.TLS may listen only on a loopback address or a Unix socket, and admits only
// processes of its own user, unless Config.Insecure is set. On a system that does not
// say who calls, its Listen fails with ErrCredentials. The error wraps a *net.OpError.
//
// A Unix socket's address is "unix:PATH" or "unix:///PATH". Processes of one user that
// can both reach the file get shared memory, whatever their namespaces. Listen replaces
// a socket file on which nobody listens, and Close removes it. On Linux, "unix:@NAME" and
// "unix-abstract:NAME" name an abstract socket, which has no file.
func (n *Node) Listen(address string) (*Listener, error) {
	l, err := n.listen(address)
	if err != nil {
		failure := opError("listen", networkOf(address), address, err)
		failure.Err = handshake.MarkShortage(failure.Err)
		return nil, inOwnWords("listen on "+address, failure)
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
	socket, err := n.bind(address)
	if err != nil {
		return nil, err
	}
	l := &Listener{node: n, socket: socket, movers: new(stripeMovers), backlog: newBacklog(n)}
	l.owners, err = n.newOwnerFinder(socket.Addr())
	if err == nil {
		err = l.start()
	}
	if err != nil {
		l.release()
		return nil, err
	}
	return l, nil
}

func (n *Node) bind(address string) (net.Listener, error) {
	if unixsock.IsAddress(address) {
		return unixsock.Listen(address)
	}
	config := net.ListenConfig{Control: func(_, resolved string, socket syscall.RawConn) error {
		return cmp.Or(n.checkExposure(resolved), tcp.Prepare(socket, resolved))
	}}
	return config.Listen(context.Background(), "tcp", address)
}

// start adds the listener to its node, and begins to take callers.
func (l *Listener) start() error {
	n := l.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return net.ErrClosed
	}
	l.life, l.end = context.WithCancel(context.Background())
	n.listeners[l] = struct{}{}
	l.tasks.Go(func() {
		defer l.release()
		auth.Serve(l.life, l.socket, n.config.HandshakeTimeout, l.runHandshake)
	})
	return nil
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
// meets its peers only through Node.Recv must still accept them. The error wraps a
// *net.OpError, and matches the context's error or net.ErrClosed.
//
// A node that has a handler need not call Accept. Until it first does, any number of peers
// may be connected, and the node forgets those that have left. It keeps each that has left
// messages or stream bytes to take, and refuses dials while there are 4096 of those.
// A late Accept still gets them, the peers that are connected, and the last 256 others.
func (l *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	ep, err := l.accept(ctx)
	if err != nil {
		return nil, inOwnWords("accept on "+l.Addr().String(), err)
	}
	return ep, nil
}

func (l *Listener) accept(ctx context.Context) (*Endpoint, *net.OpError) {
	l.backlog.attend()
	var refused <-chan refusedCaller
	trace := handshake.TraceOf(ctx)
	if trace != nil {
		refused = l.node.refusals.events
	}
	for ctx.Err() == nil && l.life.Err() == nil {
		select {
		case <-l.backlog.arrived:
			if ep := l.backlog.take(); ep != nil {
				return ep, nil
			}
		case r := <-refused:
			trace(r.from, r.err)
		case <-ctx.Done():
		case <-l.life.Done():
		}
	}
	return nil, l.failure("accept", cmp.Or(errs.Context(ctx), net.ErrClosed))
}

func (l *Listener) failure(op string, err error) *net.OpError {
	at := l.Addr()
	failure := opError(op, at.Network(), at.String(), err)
	failure.Addr = at
	return failure
}

// Close stops listening, and aborts the endpoints that the program has not
// been given, by Accept, in a Status or through a handler. The others go on.
func (l *Listener) Close() error {
	if !l.close() {
		return inOwnWords("close listener on "+l.Addr().String(), l.failure("close", net.ErrClosed))
	}
	return nil
}

// close reports false if the listener was closed already.
func (l *Listener) close() (first bool) {
	l.once.Do(func() {
		first = true
		l.stop()
		for ep := l.backlog.take(); ep != nil; ep = l.backlog.take() {
			ep.abortUnlessNamed()
		}
		l.node.mu.Lock()
		delete(l.node.listeners, l)
		l.node.mu.Unlock()
	})
	return first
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
		l.backlog.release()
	}
	if l.life.Err() == nil && !errors.Is(err, net.ErrClosed) {
		l.noteRefusal(pending.RemoteAddr(), err)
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
	l.backlog.add(ep)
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

func (c *caller) Socket() auth.Conn { return c.Conn }

func (c *caller) Vet() error {
	defer c.BeginLink()
	if c.listener.owners == nil {
		return nil
	}
	return checkOwner(c.listener.owners, c.Conn)
}

func (c *caller) Admit() error {
	if !c.Leave() {
		return auth.ErrCrowded
	}
	err := c.listener.backlog.reserve()
	c.admitted = err == nil
	return err
}
