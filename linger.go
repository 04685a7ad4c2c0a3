package weft

import (
	"context"
	"net"
	"os"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

const (
	// briefLinger is how long Close waits for a peer when nothing is at risk. net/http closes on
	// the goroutine of a request whose time is up, so a peer that has frozen must not hold it for long.
	briefLinger = 50 * time.Millisecond

	// stalledLinger is how long Close waits while no byte leaves, before it leaves the rest to the kernel.
	stalledLinger = time.Second
)

var errTailHere = errs.Wrap("the end of what was written has not left, "+
	"so it arrives only if this process goes on, as it does in Node.Close", os.ErrDeadlineExceeded)

// Close fails the reads and writes that wait, and begins Endpoint.Close. As with a socket,
// what was written is delivered even if the process exits as soon as Close has returned nil.
//
// For that, Close waits for as long as bytes are still leaving. If they stand still, it returns
// after 50 ms, and the rest goes on behind it. That is 1 s over a network if the peer's host
// lacks some of the bytes, or its program has 512 KiB or more still to read. If the path has
// no room for them, or they wait behind a send that the peer does not receive, Close fails
// after Config.CloseTimeout. After a write that was cut short, each time is 50 ms.
// To know that the endpoint's messages and puts have arrived, call Endpoint.Flush first.
func (c *Conn) Close() error {
	defer c.stopDeadlines()
	ep := c.ep
	ep.member.Lock()
	defer ep.unlock()
	ep.conn.Stream.CancelWrites(net.ErrClosed)
	if !ep.conn.Close() {
		if !ep.conn.Ended() && ep.conn.Stream.Tail() != proto.TailSafe {
			c.linger() // Another Close is under way, and this one's caller may be the one that exits.
		}
		return c.failure("close", net.ErrClosed)
	}
	var err error
	if left := c.linger(); ep.conn.Ended() || left <= 0 {
		err = c.finishClose(left)
	} else {
		go c.finishCloseInBackground(left)
		if ep.conn.Stream.Tail() == proto.TailHere {
			err = errTailHere
		}
	}
	if err != nil {
		return c.failure("close", err)
	}
	return nil
}

// linger waits until the process could exit without loss to the stream, or until that is
// hopeless. It returns how much of Config.CloseTimeout is left.
func (c *Conn) linger() time.Duration {
	conn, timeout := c.ep.conn, c.ep.node.config.CloseTimeout
	departed, movedAt := conn.Stream.Departed(), time.Now()
	for {
		c.ep.waitBriefly(conn.End(), min(briefLinger, timeout))
		if conn.Ended() {
			return 0
		}
		if now := conn.Stream.Departed(); now != departed {
			departed, movedAt = now, time.Now()
		}
		tail, still := conn.Stream.Tail(), time.Since(movedAt)
		left := timeout - still
		if left <= 0 || still >= c.stallLimit(tail) {
			if tail != proto.TailSafe {
				conn.Orphan()
			}
			return left
		}
	}
}

// stallLimit returns how long Close waits while no byte leaves.
func (c *Conn) stallLimit(tail proto.Tail) time.Duration {
	switch {
	case c.ep.conn.Stream.Cut():
	case tail == proto.TailOnPath:
		return stalledLinger
	case tail == proto.TailHere:
		return c.ep.node.config.CloseTimeout
	}
	return briefLinger
}

func (c *Conn) finishCloseInBackground(limit time.Duration) {
	c.ep.member.Lock()
	defer c.ep.member.Unlock()
	_ = c.finishClose(limit) // There is nobody left to tell.
}

func (c *Conn) finishClose(limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	if err := c.ep.finishClose(ctx); err != nil {
		return errs.Wrap("the peer may not have everything", err)
	}
	return nil
}
