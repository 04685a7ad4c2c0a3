package pmi

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
)

// writeTime bounds a write. One short request is under way at a time, so none should wait.
const writeTime = 2 * time.Second

// conn pairs requests with replies. A goroutine does the reading, so that a wait that is
// given up loses no part of a line.
type conn struct {
	socket   net.Conn
	messages chan message // Closed once readErr is set.
	readErr  error
	closed   chan struct{}

	owed      string // The command of the reply that an abandoned request has yet to get.
	inBarrier bool   // While it is set, barrier_out may arrive ahead of any reply.
}

func newConn(socket net.Conn) *conn {
	c := &conn{socket: socket, messages: make(chan message), closed: make(chan struct{})}
	go func() {
		c.readErr = c.read()
		close(c.messages)
	}()
	return c
}

func (c *conn) read() error {
	for lines := bufio.NewReaderSize(c.socket, maxLine); ; {
		line, err := lines.ReadSlice('\n')
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
			return fmt.Errorf("the launcher sent a line of more than %d bytes", maxLine)
		case errors.Is(err, io.EOF):
			return errors.New("the launcher closed the connection")
		case err != nil:
			return err
		}
		m, err := parse(string(line[:len(line)-1]))
		if err != nil {
			return err
		}
		select {
		case c.messages <- m:
		case <-c.closed:
			return net.ErrClosed
		}
	}
}

// send writes a request. It first waits for any reply that is owed, since Slurm reads one request at a time.
func (c *conn) send(ctx context.Context, request string) error {
	if c.owed != "" {
		if _, err := c.await(ctx, c.owed); err != nil {
			return err
		}
		c.owed = ""
	}
	if err := errs.Context(ctx); err != nil {
		return err
	}
	_ = c.socket.SetWriteDeadline(time.Now().Add(writeTime)) // The write reports a closed socket.
	_, err := io.WriteString(c.socket, "cmd="+request+"\n")
	return err
}

// await returns the next message, which must have the given command. It skips a reply that is owed, and the
// end of a barrier.
func (c *conn) await(ctx context.Context, command string) (message, error) {
	for {
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("the launcher has not answered: %w", errs.Context(ctx))
		case m, ok := <-c.messages:
			if !ok {
				return nil, c.readErr
			}
			released := c.inBarrier && m["cmd"] == "barrier_out"
			if released {
				c.inBarrier = false
				if err := m.refusal(); err != nil {
					// The error does not wrap ErrRefused, because it is not this request that was refused.
					return nil, fmt.Errorf("the barrier failed: %s", err.Error())
				}
			}
			if m["cmd"] == command {
				return m, nil
			}
			if m["cmd"] == c.owed {
				c.owed = ""
			} else if !released {
				return nil, fmt.Errorf("the launcher sent %.32q in place of %s", m["cmd"], command)
			}
		}
	}
}

// call makes a request, and returns its reply if that reports success.
func (c *conn) call(ctx context.Context, command, fields, reply string) (m message, err error) {
	request := command
	if fields != "" {
		request += " " + fields
	}
	err = c.send(ctx, request)
	if err == nil {
		c.owed = reply
		m, err = c.await(ctx, reply)
		if err == nil {
			c.owed, err = "", m.refusal()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", command, err)
	}
	return m, nil
}

func (c *conn) close() {
	close(c.closed)
	c.socket.Close()
	for range c.messages { //nolint:revive // The loop waits for the reader to end.
	}
}
