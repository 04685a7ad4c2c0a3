package peer

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// A Way is one way to connect to a process that has several possible addresses. If it keeps trying after a
// failure, it calls yield, which starts the next Way at once.
type Way func(ctx context.Context, yield func()) (Conn, error)

// Race returns the first connection that one of the ways makes, and that way's index. Each way starts when the
// one before it has failed, has yielded or has run for headStart. Race returns when all have ended, and aborts
// the other connections. If there is no connection, the error wraps that of each way that started.
func Race(ctx context.Context, headStart time.Duration, ways []Way) (_ Conn, winner int, err error) {
	if len(ways) == 1 {
		c, err := ways[0](ctx, func() {})
		return c, 0, err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	conns, errs := make([]Conn, len(ways)), make([]error, len(ways))
	var running sync.WaitGroup
	for i, way := range ways {
		turn, yield := context.WithTimeout(ctx, headStart)
		running.Go(func() {
			defer yield()
			conns[i], errs[i] = way(ctx, yield)
			if errs[i] == nil {
				stop()
			}
		})
		<-turn.Done()
		if ctx.Err() != nil {
			break
		}
	}
	running.Wait()

	var first Conn
	for i, c := range conns {
		switch {
		case c != nil && first == nil:
			first, winner = c, i
		case c != nil:
			c.Abort()
		case errs[i] != nil && err == nil:
			err = errs[i]
		case errs[i] != nil:
			err = fmt.Errorf("%w; %w", err, errs[i])
		}
	}
	if first == nil {
		return nil, 0, err
	}
	return first, winner, nil
}
