package stripe

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// A stripe begins with one record each way. The dialler's names the endpoint and the stripe, and each has a proof
// of the endpoint's secret. No generation is opened twice, and each of its stripes is accepted once, so a proof
// cannot be used again, and no two connections have the same keys.

// ErrUnknown refuses a caller that is no stripe that an endpoint expects.
var ErrUnknown = errors.New("it asked for a stripe that no endpoint of this listener expects")

// derive returns a value that only the holders of the secret know, and that serves one purpose.
func (m *Mover) derive(purpose string) []byte {
	mac := hmac.New(sha256.New, m.plan.Secret)
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}

// deriveFor is derive for one stripe.
func (m *Mover) deriveFor(purpose string, generation uint32, index int) []byte {
	return m.derive(fmt.Sprintf("%s %d %d", purpose, generation, index))
}

// ID names the endpoint in the greetings of its stripes.
func (m *Mover) ID() []byte { return m.derive("id") }

// Accept takes over the connection of a caller that has sent a greeting, unless it returns an error.
func (m *Mover) Accept(g wire.Stripe, caller *auth.PendingConn) error {
	proof := m.deriveFor("dialler proof", g.Generation, g.Index)
	if g.Index < 0 || g.Index >= m.plan.Stripes || !hmac.Equal(g.Proof, proof) {
		return ErrUnknown
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.set == nil || m.set.generation != g.Generation || m.set.stripes[g.Index].claimed {
		return ErrUnknown
	}
	if !caller.Keep() {
		return os.ErrDeadlineExceeded
	}
	s := m.set.stripes[g.Index]
	s.claimed = true
	s.accepted <- caller.Conn.(*net.TCPConn) // Only an endpoint of a TCP listener has stripes.
	return nil
}

// serveCaller greets a caller on the set's own port.
func (s *set) serveCaller(_ context.Context, caller *auth.PendingConn) {
	if caller.Shortage == nil {
		r, err := wire.ReadRecord(caller)
		if err == nil && r.Stripe != nil && s.mover.Accept(*r.Stripe, caller) == nil {
			return
		}
	}
	_ = caller.Close() // Nothing was written to it.
}

// ownPort returns the port of the set's socket, or 0 if it has none.
func (s *set) ownPort() uint16 {
	if s.socket == nil {
		return 0
	}
	return s.socket.Addr().(*net.TCPAddr).AddrPort().Port()
}

// invite lets the dialler connect, to a port of the listener's host. The caller holds the Mover's lock.
func (s *set) invite(port uint16) {
	if s.address.IsValid() {
		return
	}
	s.address = s.mover.plan.Listener
	if port != 0 && s.mover.plan.Direct {
		s.address = netip.AddrPortFrom(s.address.Addr(), port)
	}
	close(s.invited)
}

// connect returns the stripe's connection, and a link that borrows it.
func (s *stripe) connect() (conn *net.TCPConn, link transport.Link, err error) {
	plan := s.set.mover.plan
	obtain, greet := s.awaitCaller, s.answer
	if plan.Dialled {
		obtain, greet = s.dial, s.greet
	}
	conn, err = obtain()
	if err != nil {
		return nil, nil, err
	}
	defer context.AfterFunc(s.set.life, func() { auth.Interrupt(conn) })()
	setup := transport.Setup{Conn: conn, PeerTimeout: plan.PeerTimeout, RemotePeerTimeout: plan.RemotePeerTimeout}
	err = headroom.ConfirmDescriptors(headroom.Optional)
	if err == nil {
		err = greet(conn)
	}
	if err == nil && plan.Encrypt {
		setup.Encrypt, err = s.ciphers(plan.Dialled)
	}
	if err == nil {
		link, err = tcp.Borrow(setup)
	}
	if err != nil {
		_ = conn.Close() // The error to report is err.
	}
	return conn, link, err
}

func (s *stripe) derive(purpose string) []byte {
	return s.set.mover.deriveFor(purpose, s.set.generation, s.index)
}

func (s *stripe) ciphers(dialled bool) (*auth.Ciphers, error) {
	out, in := s.derive("listener data"), s.derive("dialler data")
	if dialled {
		out, in = in, out
	}
	return auth.NewCiphers(out, in, auth.RecordsPerKey)
}

func (s *stripe) dial() (*net.TCPConn, error) {
	select {
	case <-s.set.invited:
	case <-s.set.life.Done():
		return nil, s.set.life.Err()
	}
	// The sets of other endpoints may have taken the spare descriptors since this one was opened.
	if err := headroom.DescriptorsFor(headroom.Optional, 1); err != nil {
		return nil, err
	}
	dialer := net.Dialer{Control: func(_, address string, socket syscall.RawConn) error {
		return tcp.Prepare(socket, address)
	}}
	conn, err := dialer.DialContext(s.set.life, "tcp", s.set.address.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// greet is the dialler's side. The address may have passed to another program, or lead to one of several.
func (s *stripe) greet(conn *net.TCPConn) error {
	g := wire.Stripe{ID: s.set.mover.ID(), Generation: s.set.generation, Index: s.index, Proof: s.derive("dialler proof")}
	if err := wire.WriteRecord(conn, wire.Record{Stripe: &g}); err != nil {
		return err
	}
	answer, err := wire.ReadRecord(conn)
	switch {
	case err != nil:
		return auth.HungUp(err)
	case answer.Failure != "":
		return errors.New("the listener refused: " + answer.Failure)
	case answer.Stripe == nil || !hmac.Equal(answer.Stripe.Proof, s.derive("listener proof")):
		return errors.New("the listener is not the endpoint's peer")
	}
	return nil
}

func (s *stripe) awaitCaller() (*net.TCPConn, error) {
	select {
	case conn := <-s.accepted:
		return conn, nil
	case <-s.set.life.Done():
		return nil, s.set.life.Err()
	}
}

// answer is the listener's side, after Accept.
func (s *stripe) answer(conn *net.TCPConn) error {
	return wire.WriteRecord(conn, wire.Record{Stripe: &wire.Stripe{Proof: s.derive("listener proof")}})
}
