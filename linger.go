package weft

import (
	"context"
	"net"
	"time"

	"github.com/weftcomm/weft/internal/proto"
)

const (
	// briefLinger is how long Close waits for a peer when nothing is at risk. net/http closes on
	// the goroutine of a request whose time is up, so a peer that has frozen must not hold it for long.
	briefLinger = 50 * time.Millisecond

	// stalledLinger is how long Close bears a standstill before it leaves the rest to the kernel.
	stalledLinger = time.Second
)

// Close fails the reads and writes that wait, and begins Endpoint.Close. As with a socket,
// what was written is delivered even if the process exits as soon as Close has returned.
//
// For that, Close waits for as long as bytes are still leaving. If they stand still, it returns
// nil after 50 ms, or after 1 s if the peer is far behind, and the rest goes on behind it.
// Node.Close waits for that. Only if the path has no room for what was written does it
// wait for Config.CloseTimeout, and then fail. It does not do so after a write that was cut short.
func (c *Conn) Close() error {
	defer c.stopDeadlines()
	ep, n := c.ep, c.ep.node
	n.driver.Enter()
	defer n.unlock(ep.conn)
	ep.conn.CancelWrites(net.ErrClosed)
	if !ep.conn.Close() {
		if !ep.conn.Ended() && ep.conn.Tail() != proto.TailSafe {
			c.linger() // Another Close is under way, and this one's caller may be the one that exits.
		}
		return c.failure("close", net.ErrClosed)
	}
	left := c.linger()
	if ep.conn.Ended() || left <= 0 {
		if err := c.finishClose(left); err != nil {
			return c.failure("close", err)
		}
		return nil
	}
	go func() {
		n.driver.Enter()
		defer n.driver.Leave()
		_ = c.finishClose(left) // There is nobody left to tell.
	}()
	return nil
}

// linger waits until the process could exit without loss to the stream, or until that is
// hopeless. It returns how much of Config.CloseTimeout is left.
func (c *Conn) linger() time.Duration {
	conn, n := c.ep.conn, c.ep.node
	departed, movedAt := conn.Departed(), time.Now()
	for {
		n.waitBriefly(conn.End(), min(briefLinger, n.config.CloseTimeout))
		if conn.Ended() {
			return 0
		}
		if now := conn.Departed(); now != departed {
			departed, movedAt = now, time.Now()
		}
		still := time.Since(movedAt)
		left := n.config.CloseTimeout - still
		switch tail := conn.Tail(); {
		case left <= 0, tail == proto.TailSafe && still >= briefLinger:
			return left
		case tail == proto.TailOnPath && still >= stalledLinger:
			conn.Orphan()
			return left
		}
	}
}

func (c *Conn) finishClose(limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return c.ep.finishClose(ctx)
}
