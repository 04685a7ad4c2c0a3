package perftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// ErrInterrupted ends a run whose context has ended.
var ErrInterrupted = errors.New("interrupted")

// errGone reports that the control connection has ended.
var errGone = errors.New("the peer has gone")

const (
	// restOfMessageTimeout limits the wait for the rest of a message. It is short, because the peer sends each
	// message in one write.
	restOfMessageTimeout = 3 * time.Second

	// linger is how long an end that has finished keeps its QPs, so that the peer can finish too.
	linger = time.Second

	// forever is longer than any run, and small enough that adding two of it does not overflow.
	forever time.Duration = 1 << 61

	// maxMessage is larger than any control message.
	maxMessage = 512
)

// channel carries the control messages, over TCP or over an RC connection.
type channel interface {
	send(message []byte, timeout time.Duration) error

	// receive waits for more bytes from the peer. It fails once none can come, or after close.
	receive(into []byte) (int, error)

	// finish tells the peer that nothing follows.
	finish()
	close()
}

// control is the control connection between the two ends. Its protocol is a series of exchanges, in each of
// which the client sends first and the server answers.
type control struct {
	channel
	ctx     context.Context
	client  bool
	timeout time.Duration

	received chan []byte // What readLoop has read. It is closed after ended is set.
	ended    error       // Why readLoop has stopped.
	pending  []byte      // The bytes so far of the next message.

	// A measuring loop reads these, to learn without blocking that the peer has sent a message or has gone.
	unread atomic.Int32
	gone   atomic.Bool

	sentAt time.Duration // When a server began its latest answer.
	readAt atomic.Int64  // When readLoop last read anything, as a time.Duration.
}

func newControl(ctx context.Context, c channel, s *Settings) *control {
	x := &control{channel: c, ctx: ctx, client: s.client(), timeout: s.Timeout, received: make(chan []byte, 4)}
	go x.readLoop()
	return x
}

func (c *control) readLoop() {
	defer close(c.received)
	for {
		p := make([]byte, maxMessage)
		n, err := c.receive(p)
		if err != nil {
			c.ended = err
			c.gone.Store(true)
			return
		}
		c.readAt.Store(int64(sys.Now()))
		c.unread.Add(1)
		c.received <- p[:n]
	}
}

// step describes an exchange.
type step struct {
	what  string        // What is exchanged, for error messages.
	busy  time.Duration // How long the peer may be busy, which is added to the timeout.
	last  bool          // perftest may send more bytes after this message, so any excess is accepted.
	slack int           // The peer's message may also be longer by exactly this much.
}

// exchange sends mine, and returns the peer's message, which must have the same length.
func (c *control) exchange(s step, mine []byte) ([]byte, error) {
	return c.exchangeFunc(s, len(mine), func([]byte) []byte { return mine })
}

// exchangeFunc is exchange for a message that the server builds from the client's. On the client, mine is
// called with nil.
func (c *control) exchangeFunc(s step, size int, mine func(theirs []byte) []byte) (theirs []byte, err error) {
	if c.client {
		err = c.send(mine(nil), c.timeout)
	}
	if err == nil {
		theirs, err = c.readMessage(s, size)
	}
	if err == nil && !c.client {
		c.sentAt = sys.Now()
		err = c.send(mine(theirs), c.timeout)
	}
	if err != nil && !errors.Is(err, ErrInterrupted) {
		err = fmt.Errorf("exchanging %s: %w", s.what, err)
	}
	return theirs, err
}

// clientsTurn waits without limit for the client's next message, and returns how long after the server's latest answer
// it came. It leaves the message for the next exchange.
func (c *control) clientsTurn() time.Duration {
	if len(c.pending) == 0 {
		_ = c.await(forever) // A failure will show again at that exchange.
	}
	return time.Duration(c.readAt.Load()) - c.sentAt
}

// outOfStepError reports a message whose length is not the expected one.
type outOfStepError struct{ got, want int }

const sameFlags = "both ends need the same program, and the same -a, -b, -c, -D, -n, -q, -R, -s and -z"

func (e outOfStepError) Error() string {
	return fmt.Sprintf("the peer sent %d bytes where %d were due; %s", e.got, e.want, sameFlags)
}

func (c *control) readMessage(s step, size int) ([]byte, error) {
	for len(c.pending) < size {
		timeout := min(c.timeout, forever) + s.busy
		if len(c.pending) > 0 {
			timeout = min(c.timeout, restOfMessageTimeout)
		}
		switch err := c.await(timeout); {
		case err == nil:
		case len(c.pending) > 0 && !errors.Is(err, ErrInterrupted):
			return nil, outOfStepError{len(c.pending), size}
		default:
			return nil, err
		}
	}
	if len(c.pending) < size+s.slack {
		_ = c.await(50 * time.Millisecond) // A real failure will show again at the next exchange.
	}
	message := c.pending
	c.pending = nil
	if !s.last && !slices.Contains([]int{size, size + s.slack}, len(message)) {
		return nil, outOfStepError{len(message), size}
	}
	return message, nil
}

// await waits for more bytes from the peer, and adds them to pending.
func (c *control) await(timeout time.Duration) error {
	select {
	case p, ok := <-c.received:
		if !ok {
			return c.whyGone()
		}
		c.unread.Add(-1)
		c.pending = append(c.pending, p...)
		return nil
	case <-time.After(timeout):
		return fmt.Errorf("the peer said nothing for %v (--timeout); %s", timeout.Round(10*time.Millisecond), sameFlags)
	case <-c.ctx.Done():
		return ErrInterrupted
	}
}

// whyGone returns the error for the end of the connection. It may be called only after gone is set.
func (c *control) whyGone() error {
	if errors.Is(c.ended, io.EOF) {
		return fmt.Errorf("%w; it was ended, or its output says what failed there", errGone)
	}
	return fmt.Errorf("%w: %w", errGone, c.ended)
}

// leave tells the peer that this end has finished, and waits up to linger for it to do the same.
func (c *control) leave() {
	c.finish()
	for deadline := time.Now().Add(linger); time.Now().Before(deadline) && c.await(time.Until(deadline)) == nil; {
		c.pending = nil
	}
}

func (c *control) close() {
	c.channel.close()
	for range c.received {
		c.unread.Add(-1)
	}
}
