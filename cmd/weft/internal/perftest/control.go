package perftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"
)

// ErrInterrupted ends a run whose context has ended.
var ErrInterrupted = errors.New("interrupted")

// errGone is the end of the control connection.
var errGone = errors.New("the peer has gone")

const (
	// A message comes in one write, so its rest is not waited for long.
	restPatience = 3 * time.Second

	// linger is how long an end that has finished keeps its queues for the other.
	linger = time.Second

	// forEver is longer than any run, and fits a Duration twice.
	forEver time.Duration = 1 << 61

	// maxMessage is above the longest that a peer sends.
	maxMessage = 512
)

// carrier moves the control messages.
type carrier interface {
	send(message []byte, timeout time.Duration) error

	// receive waits for more of them. It fails once there can be none, or after close.
	receive(into []byte) (int, error)

	// finish tells the peer that nothing follows.
	finish()
	close()
}

// control is the conversation between the two ends. Each step is an exchange, in
// which the client speaks first.
type control struct {
	carrier
	ctx     context.Context
	client  bool
	timeout time.Duration

	heard   chan []byte // closed after ended is set
	ended   error
	pending []byte

	// A measuring loop looks at these.
	unread atomic.Int32
	gone   atomic.Bool
}

func newControl(ctx context.Context, c carrier, s *Settings) *control {
	x := &control{carrier: c, ctx: ctx, client: s.client(), timeout: s.Timeout, heard: make(chan []byte, 4)}
	go x.listen()
	return x
}

func (c *control) listen() {
	defer close(c.heard)
	for {
		p := make([]byte, maxMessage)
		n, err := c.receive(p)
		if err != nil {
			c.ended = err
			c.gone.Store(true)
			return
		}
		c.unread.Add(1)
		c.heard <- p[:n]
	}
}

// step describes an exchange.
type step struct {
	what  string        // is exchanged
	busy  time.Duration // for which the peer may be, beside the timeout
	last  bool          // perftest may send a word after it
	slack int           // the peer's message may be longer by this much
}

// exchange sends mine, and returns the peer's message, which is as long.
func (c *control) exchange(s step, mine []byte) ([]byte, error) {
	return c.answer(s, len(mine), func([]byte) []byte { return mine })
}

// answer is exchange for a message that the server words after it has heard the client's.
func (c *control) answer(s step, size int, mine func(theirs []byte) []byte) (theirs []byte, err error) {
	if c.client {
		err = c.send(mine(nil), c.timeout)
	}
	if err == nil {
		theirs, err = c.hear(s, size)
	}
	if err == nil && !c.client {
		err = c.send(mine(theirs), c.timeout)
	}
	if err != nil && !errors.Is(err, ErrInterrupted) {
		err = fmt.Errorf("exchanging %s: %w", s.what, err)
	}
	return theirs, err
}

// outOfStepError is a message of another length than is due.
type outOfStepError struct{ got, want int }

const sameFlags = "both ends need the same program, and the same -a, -b, -c, -D, -n, -q, -R and -s"

func (e outOfStepError) Error() string {
	return fmt.Sprintf("the peer sent %d bytes where %d were due; %s", e.got, e.want, sameFlags)
}

func (c *control) hear(s step, size int) ([]byte, error) {
	for len(c.pending) < size {
		patience := min(c.timeout, forEver) + s.busy
		if len(c.pending) > 0 {
			patience = min(c.timeout, restPatience)
		}
		switch err := c.await(patience); {
		case err == nil:
		case len(c.pending) > 0 && !errors.Is(err, ErrInterrupted):
			return nil, outOfStepError{len(c.pending), size}
		default:
			return nil, err
		}
	}
	if len(c.pending) < size+s.slack {
		_ = c.await(50 * time.Millisecond) // whatever went wrong will at the next step too
	}
	message := c.pending
	c.pending = nil
	if !s.last && !slices.Contains([]int{size, size + s.slack}, len(message)) {
		return nil, outOfStepError{len(message), size}
	}
	return message, nil
}

// await adds to pending.
func (c *control) await(patience time.Duration) error {
	select {
	case p, ok := <-c.heard:
		if !ok {
			return c.whyGone()
		}
		c.unread.Add(-1)
		c.pending = append(c.pending, p...)
		return nil
	case <-time.After(patience):
		return fmt.Errorf("the peer said nothing for %v (--timeout); %s", patience.Round(10*time.Millisecond), sameFlags)
	case <-c.ctx.Done():
		return ErrInterrupted
	}
}

// whyGone may be called once gone is set.
func (c *control) whyGone() error {
	if errors.Is(c.ended, io.EOF) {
		return fmt.Errorf("%w; it was ended, or its output says what failed there", errGone)
	}
	return fmt.Errorf("%w: %w", errGone, c.ended)
}

// leave waits a moment for the peer to finish too.
func (c *control) leave() {
	c.finish()
	for deadline := time.Now().Add(linger); time.Now().Before(deadline) && c.await(time.Until(deadline)) == nil; {
		c.pending = nil
	}
}

func (c *control) close() {
	c.carrier.close()
	for range c.heard {
		c.unread.Add(-1)
	}
}
