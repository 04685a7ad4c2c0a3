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

	"github.com/weftcomm/weft/internal/retry"
)

// dialRetryLimit is how long a client keeps trying, in case its server has only just been started.
const dialRetryLimit = 2 * time.Second

// socket carries the control messages over TCP, which is the default.
type socket struct {
	*net.TCPConn
	buffer *bufio.Reader // It lets a server peek at a caller's first byte.
	stream io.ReadWriter // It carries the messages: the socket itself, or a TLS session over it.
}

// newSocket returns a socket that writes to c, and reads from input, which is c or a wrapper of it.
func newSocket(c *net.TCPConn, input io.Reader) socket {
	s := socket{TCPConn: c, buffer: bufio.NewReaderSize(input, maxMessage)}
	s.stream = s
	return s
}

func (s socket) Read(p []byte) (int, error) { return s.buffer.Read(p) }

func (s socket) send(message []byte, timeout time.Duration) error {
	_ = s.SetWriteDeadline(time.Now().Add(timeout)) // If this fails, so does the write.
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

func (s socket) finish() { _ = s.CloseWrite() } // The peer may have closed first.
func (s socket) close()  { s.Close() }

func (s socket) local() netip.Addr {
	a, _ := netip.ParseAddrPort(s.LocalAddr().String())
	return a.Addr().Unmap().WithZone("")
}

// keepAlive returns TCP settings that detect a dead peer host within about the timeout.
func keepAlive(timeout time.Duration) net.KeepAliveConfig {
	period := min(max(timeout/6, time.Second), time.Hour)
	return net.KeepAliveConfig{Enable: true, Idle: period, Interval: period, Count: 5}
}

func (s *Settings) host() string { return strings.Trim(s.Server, "[]") }

func dial(ctx context.Context, s *Settings) (socket, error) {
	d := net.Dialer{Timeout: s.Timeout, KeepAliveConfig: keepAlive(s.Timeout)}
	if s.Source.IsValid() {
		d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(s.Source, 0))
	}
	network := "tcp"
	if s.IPv6Address {
		network = "tcp6"
	}
	address := net.JoinHostPort(s.host(), strconv.Itoa(s.Port))
	const pause = dialRetryLimit / 100
	began := time.Now()
	for range retry.Attempts(ctx, pause, pause) {
		c, err := d.DialContext(ctx, network, address)
		refused := errors.Is(err, syscall.ECONNREFUSED)
		switch {
		case err == nil:
			return newSocket(c.(*net.TCPConn), c), nil
		case ctx.Err() != nil:
			return socket{}, ErrInterrupted
		case !refused:
			return socket{}, err
		case time.Since(began) > dialRetryLimit:
			return socket{}, fmt.Errorf("no server listens on %s; start it first, with the same -p, and without -R or -z",
				address)
		}
	}
	return socket{}, ErrInterrupted
}

func listen(ctx context.Context, s *Settings) (*net.TCPListener, error) {
	address := ":" + strconv.Itoa(s.Port)
	if s.Source.IsValid() {
		address = netip.AddrPortFrom(s.Source, uint16(s.Port)).String()
	}
	l, err := (&net.ListenConfig{KeepAliveConfig: keepAlive(s.Timeout)}).Listen(ctx, "tcp", address)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		return nil, fmt.Errorf("%w; --bind_source_ip must be an address of this host", err)
	} else if err != nil {
		return nil, fmt.Errorf("%w; -p picks another port", err)
	}
	return l.(*net.TCPListener), nil
}
