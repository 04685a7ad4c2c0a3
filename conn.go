package weft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// Conn is an endpoint's byte stream, and is a net.Conn. Bytes arrive in the order
// written, and are not ordered with the endpoint's messages. A writer can be
// 4 MiB ahead of its reader. Errors are *net.OpError, but for io.EOF from Read.
type Conn struct {
	_ [0]func() // This makes it not comparable, so that it may gain fields of any type.

	ep          *Endpoint
	read, write deadline
}

var _ net.Conn = (*Conn)(nil)

// Conn returns the endpoint's one byte stream.
func (ep *Endpoint) Conn() *Conn { return &ep.stream }

// Endpoint returns the endpoint that carries the stream.
func (c *Conn) Endpoint() *Endpoint { return c.ep }

// Read waits for at least one byte. It returns io.EOF once the peer has closed,
// or closed for writing, and all that it wrote has been read.
func (c *Conn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	m := &c.ep.member
	m.Lock()
	if !c.read.passed.Load() && faultIsFatal() && m.MayUseFastPath() {
		if n := c.ep.conn.TryRead(p); n > 0 {
			m.Unlock()
			return n, nil
		}
	}
	n, err := c.transferAndUnlock(&c.read, (*proto.Stream).Read, p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = c.failure("read", err)
	}
	return n, err
}

// Write returns when p may be reused. If it fails for a deadline, the first n
// bytes still arrive and the stream can go on. Once the peer's close has
// arrived, the error is syscall.EPIPE.
func (c *Conn) Write(p []byte) (n int, err error) {
	m := &c.ep.member
	safe := mem.Bytes(p).Touch() || faultIsFatal()
	m.Lock()
	if !c.write.passed.Load() && safe && c.ep.conn.TryWrite(p) {
		m.Unlock()
		return len(p), nil
	}
	n, err = c.transferAndUnlock(&c.write, (*proto.Stream).Write, p)
	if err != nil {
		err = c.failure("write", err)
	}
	return n, err
}

// transferAndUnlock is the slow path of a read or write.
// It releases the endpoint's lock, which the caller has taken.
func (c *Conn) transferAndUnlock(
	limit *deadline, begin func(*proto.Stream, *proto.Op, []byte) error, p []byte,
) (size int, err error) {
	defer c.ep.unlock()
	if limit.passed.Load() && !c.ep.conn.Closed() {
		return 0, os.ErrDeadlineExceeded
	}
	op := c.ep.getOp()
	err = begin(&c.ep.conn.Stream, op, p)
	if err == nil {
		err = c.ep.await(context.Background(), op)
		size = op.Len
	}
	c.ep.putOp(op)
	return size, err
}

// CloseWrite ends this side's half of the stream, after the writes that have
// begun. Reads and the endpoint's other operations go on.
func (c *Conn) CloseWrite() error {
	c.ep.member.Lock()
	defer c.ep.unlock()
	if err := c.ep.conn.Stream.CloseWrite(); err != nil {
		return c.failure("close", err)
	}
	return nil
}

// LocalAddr is Endpoint.LocalAddr.
func (c *Conn) LocalAddr() net.Addr { return c.ep.local }

// RemoteAddr is Endpoint.RemoteAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.ep.remote }

// SetDeadline sets both deadlines.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline has reads fail with os.ErrDeadlineExceeded from t on, those
// that wait included. The zero t means never.
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.setDeadline(&c.read, t, (*proto.Stream).CancelReads)
}

// SetWriteDeadline is SetReadDeadline for writes.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.setDeadline(&c.write, t, (*proto.Stream).CancelWrites)
}

func (c *Conn) setDeadline(d *deadline, t time.Time, cancel func(*proto.Stream, error)) error {
	if !d.set(t, c.ep, cancel) {
		return c.failure("set", net.ErrClosed)
	}
	return nil
}

func (c *Conn) stopDeadlines() {
	c.read.stop()
	c.write.stop()
}

func (c *Conn) failure(op string, err error) error {
	reportLoss(c.ep, err)
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the peer has closed the endpoint: %w", syscall.EPIPE)
	}
	return c.opError(op, err)
}

func (c *Conn) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: "weft/" + c.ep.path.Transport, Source: c.ep.local, Addr: c.ep.remote, Err: err}
}
