package perftest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// dialPatience is how long a server that was started just before its client has to listen.
const dialPatience = 2 * time.Second

// socket is the usual carrier.
type socket struct {
	*net.TCPConn
	buffer *bufio.Reader // so that a server can look at a caller's first byte
	stream io.ReadWriter // the messages' way: in the clear, or inside TLS
}

// newSocket reads c through input.
func newSocket(c *net.TCPConn, input io.Reader) socket {
	s := socket{TCPConn: c, buffer: bufio.NewReaderSize(input, maxMessage)}
	s.stream = s
	return s
}

func (s socket) Read(p []byte) (int, error) { return s.buffer.Read(p) }

func (s socket) send(message []byte, timeout time.Duration) error {
	_ = s.SetWriteDeadline(time.Now().Add(timeout)) // it fails only if the write will
	_, err := s.stream.Write(message)
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
		return errGone
	}
	return err
}

func (s socket) receive(into []byte) (int, error) {
	n, err := s.stream.Read(into)
	if errors.Is(err, syscall.ECONNRESET) {
		err = io.EOF
	}
	return n, err
}

func (s socket) finish() { _ = s.CloseWrite() } // the peer may have left first
func (s socket) close()  { s.Close() }

func (s socket) local() netip.Addr {
	a, _ := netip.ParseAddrPort(s.LocalAddr().String())
	return a.Addr().Unmap().WithZone("")
}

// keepAlive notices within about the timeout that a peer's host has gone silent.
func keepAlive(timeout time.Duration) net.KeepAliveConfig {
	period := min(max(timeout/6, time.Second), time.Hour)
	return net.KeepAliveConfig{Enable: true, Idle: period, Interval: period, Count: 5}
}

func (s *Settings) host() string { return strings.Trim(s.Server, "[]") }

func dial(ctx context.Context, s *Settings) (socket, error) {
	d := net.Dialer{Timeout: s.Timeout, KeepAliveConfig: keepAlive(s.Timeout)}
	address := net.JoinHostPort(s.host(), strconv.Itoa(s.Port))
	for began := time.Now(); ; time.Sleep(dialPatience / 100) {
		c, err := d.DialContext(ctx, "tcp", address)
		refused := errors.Is(err, syscall.ECONNREFUSED)
		switch {
		case err == nil:
			return newSocket(c.(*net.TCPConn), c), nil
		case ctx.Err() != nil:
			return socket{}, ErrInterrupted
		case !refused:
			return socket{}, err
		case time.Since(began) > dialPatience:
			return socket{}, fmt.Errorf("no server listens on %s; start it first, with the same -p, and without -R", address)
		}
	}
}

func listen(ctx context.Context, s *Settings) (*net.TCPListener, error) {
	l, err := (&net.ListenConfig{KeepAliveConfig: keepAlive(s.Timeout)}).Listen(ctx, "tcp", ":"+strconv.Itoa(s.Port))
	if err != nil {
		return nil, fmt.Errorf("%w; -p picks another port", err)
	}
	return l.(*net.TCPListener), nil
}
