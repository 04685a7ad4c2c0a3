package proto

import (
	"context"
	"errors"
	"os"
)

// Counts is what weft.Stats is made from.
type Counts struct {
	Eager      uint64
	Rendezvous uint64 // These messages were too large to be eager.
	Throttled  uint64 // These messages went by rendezvous for lack of byte credit.
	Active     uint64 // This counts active messages and replies.
	Served     uint64 // These one-sided operations went in frames.

	BytesSent, BytesReceived uint64 // These count the program's bytes, except those in Conn.Mapped.
	Received                 uint64 // This counts messages.

	GPU   GPUCounts
	Mover MoverCounts

	failed Failures
}

func (n *Counts) arrived(messages, bytes int) {
	n.Received += uint64(messages)
	n.BytesReceived += uint64(bytes)
}

// Failures has the fields of weft.Failures, which documents them.
type Failures struct{ PeerLost, Deadline, Truncated, Interrupted, Refused uint64 }

// Failures counts the operations on c that have failed, with those of the engine that named or met c.
func (c *Conn) Failures() Failures {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	a, b := c.Counts.failed, c.anyPeerFailed
	return Failures{
		PeerLost: a.PeerLost + b.PeerLost, Deadline: a.Deadline + b.Deadline, Truncated: a.Truncated + b.Truncated,
		Interrupted: a.Interrupted + b.Interrupted, Refused: a.Refused + b.Refused,
	}
}

// count counts op's error, unless the program asked for it by cancelling or closing.
func (f *Failures) count(op *Op, err error) {
	switch {
	case err == nil:
	case op.Kind == Active && op.call != 0: // Its Call fails too, and is counted.
	case errors.Is(err, ErrPeerLost):
		f.PeerLost++
	case errors.Is(err, os.ErrDeadlineExceeded) && op.Kind == StreamRead: // This is how net/http ends a read.
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		f.Deadline++
	case errors.Is(err, ErrTruncated):
		f.Truncated++
	case errors.Is(err, context.Canceled):
	case errors.Is(err, ErrInterrupted):
		f.Interrupted++
	case errors.Is(err, ErrKeyRefused), errors.Is(err, ErrNoHandler), errors.Is(err, ErrShutdown):
		f.Refused++
	}
}
