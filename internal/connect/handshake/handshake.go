// Package handshake turns a TCP or Unix connection into a link on the best transport
// that both sides can use.
//
// Sides that have credentials first authenticate (package auth), and go on inside TLS. The dialler sends a
// Hello, and the listener answers with its own. Then they attempt each transport that both offer, in the
// dialler's order (turns.go): the two Connects exchange tokens, the dialler confirms, and the listener
// confirms last. A Failure in place of any turn ends that attempt on both sides. cause.go carries the kind of
// an error across.
package handshake

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/bulk/stripe"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// MinPeerTimeout is the shortest silence that keep-alive probes can measure.
const MinPeerTimeout = 5 * time.Second

// Choice is a transport that this side knows of.
type Choice struct {
	transport.Provider
	Missing string     // Why it cannot be used here, or empty if it can.
	Cause   wire.Cause // The kind of failure that Missing describes.
}

// Offer is what the peer is told of the choice.
func (c Choice) Offer() wire.Offer {
	return wire.Offer{Name: c.Name, Missing: c.Missing, Cause: c.Cause}
}

// Side is what one side brings to a handshake.
type Side struct {
	Choices     []Choice // The transports, best first.
	Features    wire.Features
	Window      wire.Credits // The credit that this side grants.
	PeerTimeout time.Duration
	Stripes     int               // This is weft.Config.Stripes.
	Credentials *auth.Credentials // It is nil if there are none.
	// Cleartext lets data over TCP be in the clear in spite of Credentials, if the peer sets it too.
	Cleartext bool
}

// Result is a finished handshake.
type Result struct {
	Link      transport.Link
	Transport string
	Passed    []wire.Offer  // The better transports, and why each was passed over.
	Window    wire.Credits  // The credit that the peer grants.
	ClockLag  time.Duration // This side's clock was this far ahead of the peer's, when the peer's hello came.

	Version  int           // The newest version that both sides speak.
	Features wire.Features // The features that both sides have.

	Encrypted   bool              // Whatever the link sends over TCP is encrypted.
	Certificate *x509.Certificate // The peer's certificate, or nil if the sides have none.

	Stripes *stripe.Plan // It is nil unless large messages are to be striped.
}

// Caller is a connection that a listener has accepted, with the listener's checks on it. The handshake passes
// an error of Vet or Admit on to the dialler.
type Caller interface {
	net.Conn

	// Socket returns the connection itself, for a transport to take over.
	Socket() auth.Conn

	// Vet is called after the caller's hello, before anything is opened for it or told to it.
	Vet() error

	// Admit is called at most once: for a caller with credentials after Vet, and for any
	// other only when the caller has no turn left in which to stall.
	Admit() error
}

// Dial runs the handshake of the side that dialled host. It leaves conn open. The caller must make conn's
// reads and writes fail when ctx ends.
func (s Side) Dial(ctx context.Context, conn auth.Conn, host string) (_ Result, err error) {
	x := exchange{Side: s, ctx: ctx, conn: conn, records: conn, dialled: true}
	x.makeHello()
	if s.Credentials != nil {
		x.session, err = s.Credentials.Dial(ctx, conn, host)
		if refusal, ok := errors.AsType[auth.TurnedAwayError](err); ok {
			return Result{}, peerFailure(refusal.Record)
		}
		if err != nil {
			return Result{}, auth.HungUp(err)
		}
		x.records = x.session
	}
	if err := x.writeHello(); err != nil {
		return Result{}, err
	}
	if err := x.readHello(); err != nil {
		return Result{}, err
	}
	return x.choose(x.mine.Offers)
}

// TurnAway tells a caller why it gets no handshake. It does not wait for the caller.
func TurnAway(conn net.Conn, why error) {
	_ = wire.WriteRecord(conn, failureRecord(why, true)) // The caller may have gone.
}

// Answer runs the listener's side, on the same terms as Dial.
func (s Side) Answer(ctx context.Context, caller Caller) (_ Result, err error) {
	x := exchange{Side: s, ctx: ctx, conn: caller.Socket(), records: caller, admit: caller.Admit}
	x.makeHello()
	if s.Credentials != nil {
		x.session, err = s.Credentials.Answer(ctx, caller)
		if err != nil {
			return Result{}, auth.HungUp(err)
		}
		x.records = x.session
	}
	if err := x.readHello(); err != nil {
		if x.theirs != nil {
			x.refuse(err)
		}
		return Result{}, err
	}
	err = caller.Vet()
	if err != nil {
		x.refuse(err)
		return Result{}, err
	}
	if x.session != nil && !x.admitted() {
		return Result{}, x.broken
	}
	if err := x.writeHello(); err != nil {
		return Result{}, err
	}
	return x.choose(x.theirs.Offers)
}

func (x *exchange) makeHello() {
	x.mine = &wire.Hello{
		OldestVersion: wire.OldestVersion, NewestVersion: wire.NewestVersion, Features: x.Features,
		Window: x.Window, PeerTimeoutMS: x.PeerTimeout.Milliseconds(), Cleartext: x.Cleartext,
	}
	if _, overTCP := x.conn.(*net.TCPConn); overTCP {
		x.mine.Striping = stripe.Offer(x.Stripes, x.conn, x.dialled)
	} else {
		x.Choices = withoutIP(x.Choices)
	}
	for _, c := range x.Choices {
		x.mine.Offers = append(x.mine.Offers, c.Offer())
	}
}

func (x *exchange) writeHello() error {
	x.mine.UnixMS = time.Now().UnixMilli()
	return x.write(wire.Record{Hello: x.mine})
}

// withoutIP returns the choices as they are for a handshake on a Unix socket.
func withoutIP(choices []Choice) []Choice {
	choices = slices.Clone(choices)
	for i, c := range choices {
		if c.Missing == "" && !c.OverUnix {
			choices[i].Missing = "it needs an IP address, and the handshake is on a Unix socket"
		}
	}
	return choices
}

// exchange is the state of one side of a handshake.
type exchange struct {
	Side
	ctx     context.Context
	conn    auth.Conn
	session *auth.Session // It is nil if there are no credentials.
	ciphers *auth.Ciphers // It is nil if data is in the clear.
	records io.ReadWriter // Records travel on session, or on conn if that is nil.
	admit   func() error  // It is nil once it has been called, and for a dialler.
	dialled bool
	mine    *wire.Hello
	theirs  *wire.Hello
	broken  error // The handshake has failed or been refused, so no further attempt can run.

	diallerSpokeLast bool
	clockLag         time.Duration
}

// maxOffers bounds the attempts that a peer can ask for.
const maxOffers = 16

func (x *exchange) readHello() error {
	r, err := x.read()
	switch {
	case err != nil:
		return err
	case r.Opening != nil && x.session == nil && x.dialled:
		return auth.CredentialsRequired(*r.Opening)
	case r.Opening != nil && x.session == nil:
		return auth.Decline(x.conn, *r.Opening)
	case r.Hello == nil:
		return errors.New("the peer's first record is no hello")
	}
	h := r.Hello
	x.theirs, x.clockLag = h, time.Since(time.UnixMilli(h.UnixMS))
	switch {
	case h.OldestVersion > wire.NewestVersion || h.NewestVersion < wire.OldestVersion:
		return fmt.Errorf("no protocol version in common: one side speaks %d to %d and the other %d to %d; %w",
			wire.OldestVersion, wire.NewestVersion, h.OldestVersion, h.NewestVersion, auth.ErrVersion)
	case len(h.Offers) > maxOffers:
		return fmt.Errorf("a hello offers %d transports, and the most is %d", len(h.Offers), maxOffers)
	case h.Window.Messages < 1 || h.Window.Bytes < 0 || max(h.Window.Messages, h.Window.Bytes) > wire.MaxCredit:
		return fmt.Errorf("a hello grants credit for %d messages and %d bytes", h.Window.Messages, h.Window.Bytes)
	}
	return nil
}

// choose attempts the transports in order, until one gives a link.
func (x *exchange) choose(order []wire.Offer) (Result, error) {
	err := x.makeCiphers()
	if err != nil {
		return Result{}, err
	}
	var passed []wire.Offer
	for _, o := range order {
		if x.ctx.Err() != nil {
			return Result{}, x.ctx.Err()
		}
		link, err := x.attempt(o.Name)
		if x.broken != nil {
			return Result{}, x.broken
		}
		if err == nil {
			return x.result(link, o.Name, passed), nil
		}
		passed = append(passed, wire.Offer{Name: o.Name, Missing: err.Error(), Cause: CauseOf(err)})
	}
	err = x.endWithNoPath()
	if err != nil {
		return Result{}, err
	}
	reasons := make([]string, len(passed))
	for i, p := range passed {
		reasons[i] = p.Name + ": " + p.Missing
	}
	text := fmt.Sprintf("no path in common: this side offers %s, the peer offers %s (%s)",
		usable(x.mine.Offers), usable(x.theirs.Offers), strings.Join(reasons, "; "))
	return Result{}, NoPath(text, passed)
}

// endWithNoPath makes the listener send the last record. Without it, a dialler whose last attempt failed
// because the listener had dropped it would report that they have no path, and not dial again.
func (x *exchange) endWithNoPath() error {
	switch {
	case !x.diallerSpokeLast:
		return nil
	case x.dialled:
		_, err := x.read()
		return err
	}
	_ = x.write(wire.Record{}) // The lack of a path is the error to report.
	return nil
}

func (x *exchange) result(link transport.Link, name string, passed []wire.Offer) Result {
	r := Result{
		Link: link, Transport: name, Passed: passed, Window: x.theirs.Window, ClockLag: x.clockLag,
		Version:   min(wire.NewestVersion, x.theirs.NewestVersion),
		Features:  x.Features & x.theirs.Features,
		Encrypted: x.ciphers != nil,
	}
	if x.session != nil {
		r.Certificate = x.session.Certificate
	}
	striped := slices.ContainsFunc(x.Choices, func(c Choice) bool { return c.Name == name && c.Striped })
	if conn, overTCP := x.conn.(*net.TCPConn); overTCP && striped {
		r.Stripes = stripe.Agree(x.mine.Striping, x.theirs.Striping, conn, x.dialled)
	}
	if p := r.Stripes; p != nil {
		p.Encrypt, p.PeerTimeout, p.RemotePeerTimeout = r.Encrypted, x.PeerTimeout, x.remotePeerTimeout()
	}
	return r
}

// remotePeerTimeout is the peer's PeerTimeout, as far as it matters to this side.
func (x *exchange) remotePeerTimeout() time.Duration {
	return max(time.Duration(min(x.theirs.PeerTimeoutMS, x.PeerTimeout.Milliseconds()))*time.Millisecond, MinPeerTimeout)
}

// attempt returns a link on the named transport, or why there is none.
func (x *exchange) attempt(name string) (transport.Link, error) {
	mine := slices.IndexFunc(x.Choices, func(c Choice) bool { return c.Name == name })
	theirs := slices.IndexFunc(x.theirs.Offers, func(o wire.Offer) bool { return o.Name == name })
	switch {
	case mine < 0:
		return nil, errors.New("this side does not know it")
	case theirs < 0:
		return nil, errors.New("the peer does not know it")
	}
	err := missing(x.Choices[mine].Offer(), x.theirs.Offers[theirs])
	if err != nil {
		return nil, err
	}
	t := &turns{x: x, myTurn: !x.dialled}
	link, err := connect(x.Choices[mine].Provider, transport.Setup{
		Context: x.ctx, Tokens: t, Dialled: x.dialled, Conn: x.conn, Encrypt: x.ciphers,
		PeerTimeout: x.PeerTimeout, RemotePeerTimeout: x.remotePeerTimeout(),
		MayUseTCP: offers(x.mine, "tcp") && offers(x.theirs, "tcp"),
	})
	if err = t.conclude(err); err != nil {
		if link != nil {
			link.Close()
		}
		return nil, err
	}
	return link, nil
}

// connect is p.Connect if the process can spare a link's descriptors.
func connect(p transport.Provider, s transport.Setup) (transport.Link, error) {
	err := headroom.Descriptors(auth.LinkDescriptors)
	if err != nil {
		return nil, err
	}
	link, err := p.Connect(s)
	if err != nil {
		return nil, err
	}
	if err := headroom.ConfirmDescriptors(headroom.Required); err != nil {
		link.Close()
		return nil, err
	}
	return link, nil
}

// missing says why one side or the other does not offer a transport, or returns nil if both do.
func missing(mine, theirs wire.Offer) error {
	switch {
	case mine.Missing != "":
		return NoPath("on this side, "+mine.Missing, []wire.Offer{mine})
	case theirs.Missing != "":
		return NoPath("on the peer, "+theirs.Missing, []wire.Offer{theirs})
	}
	return nil
}

// makeCiphers derives the ciphers for data, unless there are no credentials or both sides have opted out.
func (x *exchange) makeCiphers() (err error) {
	if x.session == nil || x.Cleartext && x.theirs.Cleartext {
		return nil
	}
	x.ciphers, err = x.session.Ciphers(x.dialled, auth.RecordsPerKey)
	return err
}

// admitted calls Caller.Admit if that is still due, and reports whether the handshake may go on. It must be
// this side's turn to send.
func (x *exchange) admitted() bool {
	if admit := x.admit; admit != nil {
		x.admit = nil
		if err := admit(); err != nil {
			x.refuse(err)
		}
	}
	return x.broken == nil
}

func (x *exchange) refuse(why error) {
	x.broken = why
	_ = x.write(failureRecord(why, true)) // The reason is the error to report, even if this fails.
}

func (x *exchange) write(r wire.Record) error {
	x.diallerSpokeLast = x.dialled
	return wire.WriteRecord(x.records, r)
}

func (x *exchange) read() (wire.Record, error) {
	x.diallerSpokeLast = !x.dialled
	r, err := wire.ReadRecord(x.records)
	if r.Final {
		err = peerFailure(r)
	}
	return r, auth.HungUp(err)
}

func offers(h *wire.Hello, name string) bool {
	return slices.Contains(h.Offers, wire.Offer{Name: name})
}

func usable(offers []wire.Offer) string {
	var names []string
	for _, o := range offers {
		if o.Missing == "" {
			names = append(names, o.Name)
		}
	}
	return "[" + strings.Join(names, " ") + "]"
}
