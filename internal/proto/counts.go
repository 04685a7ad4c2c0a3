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

	Failed Failures
	GPU    GPUCounts
	RDMA   RDMACounts
}

func (n *Counts) arrived(messages, bytes int) {
	n.Received += uint64(messages)
	n.BytesReceived += uint64(bytes)
}

// Failures has the fields of weft.Failures, which documents them.
type Failures struct{ PeerLost, Deadline, Truncated, Interrupted, Refused uint64 }

// countFailure counts op's error, unless the program asked for it by cancelling or closing.
func (e *Engine) countFailure(op *Op, err error) {
	f := &e.Failed
	if op.Conn != nil {
		f = &op.Conn.Counts.Failed
	}
	switch {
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
	case errors.Is(err, ErrKeyRefused), errors.Is(err, ErrNoHandler):
		f.Refused++
	}
}
