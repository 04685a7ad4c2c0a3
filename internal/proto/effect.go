package proto

import (
	"errors"
	"fmt"
)

// ErrMayHaveTakenEffect is exported and documented by package weft.
var ErrMayHaveTakenEffect = errors.New("it may have taken effect")

// InDoubt adds ErrMayHaveTakenEffect to an error. It leaves nil as it is.
func InDoubt(err error) error {
	if err == nil || errors.Is(err, ErrMayHaveTakenEffect) {
		return err
	}
	return fmt.Errorf("%w; %w", err, ErrMayHaveTakenEffect)
}

// mayHaveTakenEffect reports whether the peer's program can see anything of an outgoing op that
// is about to fail with err. A message that lacks a byte is never delivered, and does not count.
func (op *Op) mayHaveTakenEffect(err error) bool {
	switch op.Kind {
	case Send, SendSync, Reply:
		return op.state == inPlacePending || op.state == awaitingAck || op.state == awaitingCTS && !op.rendezvous ||
			op.confirmedEarly()
	case Active: // The handler gets the header as soon as the payload is announced.
		return op.Pending() && op.state != queued && !errors.Is(err, ErrNoHandler)
	case Put:
		return op.state == sendingData || op.moved > 0 || op.task != nil
	case Atomic:
		return op.task != nil
	case FetchAtomic:
		return op.task != nil || op.state == awaitingReply && !errors.Is(err, ErrKeyRefused)
	default:
		return false
	}
}

// Acts reports whether an operation of this kind changes anything at the peer.
func (k Kind) Acts() bool {
	switch k {
	case Send, SendSync, Active, Reply, Call, Put, Atomic, FetchAtomic:
		return true
	default:
		return false
	}
}
