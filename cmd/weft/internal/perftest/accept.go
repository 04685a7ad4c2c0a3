package perftest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/wire"
)

// needsCredentials is what a server with credentials sends, in place of its version, to a client with none.
const needsCredentials = "credentials\x00\x00\x00\x00\x00"

// credentials returns the credentials that the environment sets, or nil. It fails if the environment asks for
// protection that this run cannot give.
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
	if s.CMControl && (secret != "" || cfg != nil) {
		return nil, errors.New("-R does not go with a secret or TLS, nor does -z, since librdmacm exchanges queue " +
			"numbers before anyone can be authenticated; leave it out, or unset WEFT_SECRET and its like")
	}
	return auth.New(secret, cfg)
}

// dialServer connects to the server over TCP, authenticates, and does the handshake.
func (x *session) dialServer(ctx context.Context) (socket, error) {
	s, err := dial(ctx, x.Settings)
	if err != nil {
		return socket{}, err
	}
	if x.credentials != nil {
		s.stream, err = x.authenticate(ctx, s)
		if err != nil {
			s.close()
			return socket{}, err
		}
	}
	x.control = newControl(ctx, s, x.Settings)
	x.agreed, err = x.handshake(x.control, x.Settings)
	return s, err
}

func (x *session) authenticate(ctx context.Context, s socket) (*auth.Session, error) {
	_ = s.SetDeadline(time.Now().Add(x.Timeout)) // If this fails, so does the next read.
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

// acceptClient listens, and returns the connection of the first caller whose handshake succeeds. It handles
// callers concurrently, so that a silent one does not hold up the others.
func (x *session) acceptClient(ctx context.Context) (socket, error) {
	l, err := listen(ctx, x.Settings)
	if err != nil {
		return socket{}, err
	}
	x.report.waiting()
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	chosen := make(chan client, 1)
	auth.Serve(waiting, l, x.Timeout, func(limited context.Context, caller *auth.PendingConn) {
		c, err := x.vetCaller(ctx, limited, caller)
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
		x.control, x.agreed, *x.Settings = c.control, c.agreed, c.settings
		return c.socket, nil
	default:
		return socket{}, ErrInterrupted
	}
}

// client is the state of one caller. After a failure, only some of the fields are set.
type client struct {
	socket   socket
	control  *control
	agreed   agreement
	settings Settings // The server's settings, as the handshake has changed them for this caller.
}

// vetCaller authenticates one caller and does the handshake with it. It does not change the session, since
// several calls run at once. ctx lasts for the whole run, and limited bounds the authentication.
func (x *session) vetCaller(ctx, limited context.Context, caller *auth.PendingConn) (c client, err error) {
	c.socket = newSocket(caller.Conn.(*net.TCPConn), caller)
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
		_ = c.socket.send([]byte(needsCredentials), x.Timeout) // The error to report is the refusal.
		return c, errors.New("it offered no credentials; a client must be Weft, with the same as this server's")
	case opens:
		if r, _ := wire.ReadRecord(c.socket); r.Opening != nil {
			return c, auth.Decline(caller, *r.Opening)
		}
		return c, errors.New("the peer is not perftest")
	}
	own := *x.Settings
	c.control = newControl(ctx, c.socket, &own)
	c.agreed, err = x.handshake(c.control, &own)
	c.settings = own
	return c, err
}

func (x *session) handshake(c *control, s *Settings) (agreement, error) {
	return handshake(c, s, x.port.mtu(s), x.port.Reads)
}
