package proto

import (
	"context"
	"errors"
	"os"
)

// Counts is what weft.Stats is made from.
type Counts struct {
	Eager      uint64
	Rendezvous uint64 // too large to be eager
	Throttled  uint64 // by rendezvous, for want of eager credit
	Active     uint64 // active messages and replies
	Served     uint64 // one-sided operations that went in frames

	BytesSent, BytesReceived uint64 // the program's, but for those of Conn.Mapped
	Received                 uint64 // messages

	Failed Failures
	GPU    GPUCounts
	Card   CardCounts
}

func (n *Counts) arrived(messages, bytes int) {
	n.Received += uint64(messages)
	n.BytesReceived += uint64(bytes)
}

// Failures is weft.Failures.
type Failures struct{ PeerLost, Deadline, Truncated, Interrupted, Refused uint64 }

// countFailure leaves out what a program asks for, by cancelling or closing.
func (e *Engine) countFailure(op *Op, err error) {
	f := &e.Failed
	if op.Conn != nil {
		f = &op.Conn.Counts.Failed
	}
	switch {
	case op.Kind == Active && op.call != 0: // its Call fails too
	case errors.Is(err, ErrPeerLost):
		f.PeerLost++
	case errors.Is(err, os.ErrDeadlineExceeded) && op.Kind == StreamRead: // it is how net/http ends a read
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
