package auth

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/weftcomm/weft/internal/wire"
)

// version is the version of the authentication exchange. The hello that follows has its own.
const version = 1

// UpgradeBoth is the cure for two sides that have no version in common.
const UpgradeBoth = "upgrade both ends to the same release of Weft"

// ErrVersion ends the error of two such sides.
var ErrVersion = errors.New(UpgradeBoth)

// The roles that go into a proof, so that neither side's serves as the other's.
const (
	diallerRole  = "weft dialler"
	listenerRole = "weft listener"
)

// bindingLabel exports the value that names a TLS connection (RFC 9266). Whoever stands
// between two sides has two connections, so a proof from one is of no use on the other.
const bindingLabel = "EXPORTER-Channel-Binding"

var errWrongSecret = fmt.Errorf(
	"%w: the two sides have different secrets; give both the same WEFT_SECRET or Config.Secret", ErrRefused)

// ErrHungUp means that the connection ended in the middle of a handshake.
var ErrHungUp = errors.New("the other end hung up during the handshake")

// TurnedAwayError is a listener's refusal in place of its opening. Nothing proves who sent it.
type TurnedAwayError struct{ Record wire.Record }

func (e TurnedAwayError) Error() string { return "the peer refused: " + e.Record.Failure }

// Dial authenticates the side that dialled host. The caller bounds it with conn's deadline,
// and ctx is for the functions of a tls.Config.
func (c *Credentials) Dial(ctx context.Context, conn net.Conn, host string) (*Session, error) {
	s := newSession(conn)
	if err := wire.WriteRecord(conn, wire.Record{Opening: &c.opening}); err != nil {
		return nil, err
	}
	r, err := wire.ReadRecord(conn)
	if err != nil {
		return nil, err
	}
	if r.Final {
		return nil, TurnedAwayError{r}
	}
	err = agree(c.opening, r.Opening)
	if err != nil {
		return nil, err
	}
	cfg := c.client
	if c.opening.TLS && cfg.ServerName == "" {
		cfg = cfg.Clone()
		cfg.ServerName, _, _ = strings.Cut(host, "%")
		if host == "" {
			cfg.ServerName = "localhost"
		}
	}
	s.tls = tls.Client(&s.conn, cfg)
	if err = s.tls.HandshakeContext(ctx); err == nil {
		err = c.prove(s, diallerRole)
	}
	if err == nil {
		// In TLS 1.3, a dialler learns only now whether the listener has accepted its certificate.
		r, err = wire.ReadRecord(s)
	}
	switch {
	case err != nil:
		return nil, c.explain(s, err)
	case r.Failure != "":
		return nil, errWrongSecret
	}
	return c.verify(s, listenerRole, r.Token)
}

// Answer authenticates the side that listens. It is bounded as Dial is.
func (c *Credentials) Answer(ctx context.Context, conn net.Conn) (*Session, error) {
	s := newSession(conn)
	r, err := wire.ReadRecord(conn)
	if err != nil {
		return nil, err
	} else if r.Opening == nil && r.Hello == nil {
		return nil, errors.New("the peer's first record is no opening")
	}
	if err := reply(conn, c.opening, r.Opening); err != nil {
		return nil, err
	}
	s.tls = tls.Server(&s.conn, c.server)
	if err := s.tls.HandshakeContext(ctx); err != nil {
		err = c.explain(s, err)
		if errors.Is(err, ErrRefused) {
			// To close with the rest unread would reset the connection, and could cost the dialler the alert.
			_, _ = io.CopyN(io.Discard, conn, int64(s.conn.allowance))
		}
		return nil, err
	}
	r, err = wire.ReadRecord(s)
	if err != nil {
		return nil, c.explain(s, err)
	}
	if _, err := c.verify(s, diallerRole, r.Token); err != nil {
		_ = wire.WriteRecord(s, wire.Record{Failure: "wrong secret"}) // The error to report is err.
		return nil, err
	}
	if err := c.prove(s, listenerRole); err != nil {
		return nil, err
	}
	return s, nil
}

// HungUp turns an end of file into ErrHungUp, and returns any other error as it is.
func HungUp(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return ErrHungUp
	}
	return err
}

// Decline is how a listener with no credentials answers an opening. It returns the refusal.
func Decline(w io.Writer, theirs wire.Opening) error {
	// The refusal is the error to report, even if this write fails.
	_ = wire.WriteRecord(w, wire.Record{Opening: &wire.Opening{Version: version}})
	return CredentialsRequired(theirs)
}

// CredentialsRequired returns the error of a side with no credentials that has received an opening.
func CredentialsRequired(theirs wire.Opening) error { return mismatch(wire.Opening{}, theirs) }

// reply sends this side's opening, even if the two do not agree, so that both sides can name the cause.
func reply(w io.Writer, mine wire.Opening, theirs *wire.Opening) error {
	err := wire.WriteRecord(w, wire.Record{Opening: &mine})
	if refusal := agree(mine, theirs); refusal != nil {
		return refusal
	}
	return err
}

// agree requires the same opening of both sides. Nothing is negotiated, so whoever
// alters one can only make the connection fail.
func agree(mine wire.Opening, theirs *wire.Opening) error {
	switch {
	case theirs == nil:
		return mismatch(mine, wire.Opening{})
	case theirs.Version != mine.Version:
		return fmt.Errorf("the peer authenticates by version %d of the protocol, and this side by %d; %w",
			theirs.Version, mine.Version, ErrVersion)
	case *theirs != mine:
		return mismatch(mine, *theirs)
	}
	return nil
}

func mismatch(mine, theirs wire.Opening) error {
	var cures []string
	if mine.Secret != theirs.Secret {
		cures = append(cures, "the same WEFT_SECRET or Config.Secret")
	}
	if mine.TLS != theirs.TLS {
		cures = append(cures, "WEFT_TLS_CERT, WEFT_TLS_KEY and WEFT_TLS_CA, or Config.TLS")
	}
	if len(cures) == 0 {
		return errors.New("the peer's opening names no credentials that this side knows")
	}
	return fmt.Errorf("%w: this side has %s, and the peer has %s; give both %s",
		ErrRefused, kinds(mine), kinds(theirs), strings.Join(cures, ", and "))
}

func kinds(o wire.Opening) string {
	switch {
	case o.Secret && o.TLS:
		return "a secret and a TLS certificate"
	case o.Secret:
		return "a secret"
	case o.TLS:
		return "a TLS certificate"
	}
	return "no credentials"
}

// proof returns the MAC with which the side in this role proves the secret on s. It is empty if there is no secret.
func (c *Credentials) proof(s *Session, role string) ([]byte, error) {
	if c.key == nil {
		return nil, nil
	}
	state := s.tls.ConnectionState()
	binding, err := state.ExportKeyingMaterial(bindingLabel, nil, sha256.Size)
	if err != nil {
		return nil, err
	}
	mac := hmac.New(sha256.New, c.key[:])
	mac.Write(append([]byte(role), binding...))
	return mac.Sum(nil), nil
}

func (c *Credentials) prove(s *Session, role string) error {
	proof, err := c.proof(s, role)
	if err != nil {
		return err
	}
	return wire.WriteRecord(s, wire.Record{Token: proof})
}

// verify returns s, now authenticated, if got is the peer's proof.
func (c *Credentials) verify(s *Session, role string, got []byte) (*Session, error) {
	want, err := c.proof(s, role)
	switch {
	case err != nil:
		return nil, err
	case !hmac.Equal(got, want):
		return nil, errWrongSecret
	}
	s.conn.trusted = true
	if c.opening.TLS {
		s.Certificate = s.tls.ConnectionState().PeerCertificates[0]
	}
	return s, nil
}

// explain tells a refused certificate from the other ways in which TLS fails.
func (c *Credentials) explain(s *Session, err error) error {
	const cure = "each side's certificate must be in date, serve both clients and servers, " +
		"and come from an authority that the other trusts (WEFT_TLS_CA or Config.TLS)"
	text := wire.Printable(err.Error()) // It may quote the peer's certificate.
	alert, isAlert := errors.AsType[*net.OpError](err)
	switch {
	case s.conn.fault != nil:
		return s.conn.fault
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return err
	case !c.opening.TLS: // No certificate is checked, so none was refused.
	case isAlert && alert.Op == "remote error":
		return fmt.Errorf("%w: the peer did not accept this side's certificate (%s); %s, "+
			"and a listener's must name the dialled host", ErrRefused, text, cure)
	case errors.As(err, new(x509.HostnameError)):
		return fmt.Errorf("%w: %s; dial a name that it has, or set WEFT_TLS_SERVER_NAME or Config.TLS.ServerName",
			ErrRefused, text)
	case !isAlert && !errors.As(err, new(tls.RecordHeaderError)) && !s.tls.ConnectionState().HandshakeComplete:
		return fmt.Errorf("%w: this side did not accept the peer's certificate (%s); %s", ErrRefused, text, cure)
	}
	return fmt.Errorf("the TLS handshake failed: %s", text)
}
