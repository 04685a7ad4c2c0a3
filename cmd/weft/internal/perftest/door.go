package perftest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/wire"
)

// needsCredentials is what a server that has them sends in place of its version.
const needsCredentials = "credentials\x00\x00\x00\x00\x00"

// credentials returns those of the environment, or nil. It refuses what could not be honoured.
func (s *Settings) credentials() (*auth.Credentials, error) {
	if text := strings.TrimSpace(os.Getenv("WEFT_ENCRYPT")); text != "" {
		if on, err := strconv.ParseBool(text); on || err != nil {
			return nil, errors.New("WEFT_ENCRYPT is set, and RDMA cannot be encrypted; unset it to measure in the clear")
		}
	}
	secret, err := auth.SecretFromEnv()
	if err != nil {
		return nil, err
	}
	cfg, err := auth.TLSFromEnv()
	if err != nil {
		return nil, err
	}
	if s.CM && (secret != "" || cfg != nil) {
		return nil, errors.New("-R does not go with a secret or TLS, since librdmacm exchanges queue numbers before anyone can be authenticated; leave -R out, or unset WEFT_SECRET and its like")
	}
	return auth.New(secret, cfg)
}

// call is the client's side of meeting over TCP.
func (x *session) call(ctx context.Context) (socket, error) {
	s, err := dial(ctx, x.Settings)
	if err != nil {
		return socket{}, err
	}
	if x.credentials != nil {
		s.stream, err = x.prove(ctx, s)
		if err != nil {
			s.close()
			return socket{}, err
		}
	}
	x.control = newControl(ctx, s, x.Settings)
	x.terms, err = x.greet(x.control, x.Settings)
	return s, err
}

func (x *session) prove(ctx context.Context, s socket) (*auth.Session, error) {
	_ = s.SetDeadline(time.Now().Add(x.Timeout)) // it fails only if a read will
	stop := context.AfterFunc(ctx, func() { auth.Interrupt(s) })
	proven, err := x.credentials.Dial(ctx, s, x.host())
	switch {
	case !stop():
		return nil, ErrInterrupted
	case errors.Is(err, auth.ErrRefused):
		return nil, err
	case err != nil:
		return nil, fmt.Errorf("authenticating: %w; with a secret or TLS, both ends must be Weft", auth.HungUp(err))
	}
	return proven, s.SetDeadline(time.Time{})
}

// admit is the server's side. It greets all callers at once, so that a silent one
// keeps nobody waiting, and takes the first whose greeting succeeds.
func (x *session) admit(ctx context.Context) (socket, error) {
	l, err := listen(ctx, x.Settings)
	if err != nil {
		return socket{}, err
	}
	x.report.waiting()
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	chosen := make(chan client, 1)
	auth.Serve(waiting, l, x.Timeout, func(limited context.Context, caller *auth.Stranger) {
		c, err := x.screen(ctx, limited, caller)
		if err == nil && caller.Keep() {
			select {
			case chosen <- c:
				stopWaiting()
				return
			default:
			}
		}
		if err != nil && waiting.Err() == nil {
			x.turnedAway.TurnedAway(caller.RemoteAddr(), caller.Explain(err))
		}
		c.socket.close()
		if c.control != nil {
			c.control.close()
		}
	})
	select {
	case c := <-chosen:
		x.control, x.terms, x.Size = c.control, c.terms, c.size
		return c.socket, nil
	default:
		return socket{}, ErrInterrupted
	}
}

// client is a caller, as far as it has come.
type client struct {
	socket  socket
	control *control
	terms   terms
	size    int // as the greeting has left it
}

// screen authenticates and greets one caller. It changes nothing of the session's.
// The run has ctx, and the authentication has limited.
func (x *session) screen(ctx, limited context.Context, caller *auth.Stranger) (c client, err error) {
	c.socket = newSocket(caller.TCPConn, caller)
	if caller.Shortage != nil {
		return c, caller.Shortage
	}
	first, err := c.socket.buffer.Peek(1)
	if err != nil {
		return c, auth.HungUp(err)
	}
	switch opens := wire.OpensRecord(first[0]); {
	case x.credentials != nil && opens:
		c.socket.stream, err = x.credentials.Answer(limited, c.socket)
		if err != nil {
			return c, auth.HungUp(err)
		}
	case x.credentials != nil:
		_ = c.socket.send([]byte(needsCredentials), x.Timeout) // the refusal is the news
		return c, errors.New("it offered no credentials; a client must be Weft, with the same as this server's")
	case opens:
		if r, _ := wire.ReadRecord(c.socket); r.Opening != nil {
			return c, auth.Decline(caller, *r.Opening)
		}
		return c, errors.New("the peer is not perftest")
	}
	own := *x.Settings
	c.control = newControl(ctx, c.socket, &own)
	c.terms, err = x.greet(c.control, &own)
	c.size = own.Size
	return c, err
}

func (x *session) greet(c *control, s *Settings) (terms, error) {
	return greet(c, s, x.port.mtu(s), x.port.Reads)
}
