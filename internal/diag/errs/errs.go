// Package errs builds the errors that Weft's calls return, so that they behave as those of package net do.
package errs

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/proto"
)

// Wrap names the operation that failed with err. The result is a net.Error, and os.IsTimeout sees through it.
func Wrap(operation string, err error) error { return &operationError{operation, err} }

type operationError struct {
	operation string
	err       error
}

func (e *operationError) Error() string   { return e.operation + ": " + e.err.Error() }
func (e *operationError) Unwrap() error   { return e.err }
func (e *operationError) Temporary() bool { return e.Timeout() }

func (e *operationError) Timeout() bool {
	var inner interface{ Timeout() bool }
	return errors.Is(e.err, context.DeadlineExceeded) || errors.As(e.err, &inner) && inner.Timeout()
}

// Context returns the context's error, which also matches its context.Cause. It is nil until the context ends.
func Context(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		return nil
	}
	if cause := context.Cause(ctx); cause != err { //nolint:errorlint // A context with no cause gives its very error.
		return &causedError{err, cause}
	}
	return err
}

// outcomes are the errors that say what has become of an operation or of its peer.
var outcomes = []error{
	io.EOF, net.ErrClosed, proto.ErrTruncated, proto.ErrPeerLost, proto.ErrInterrupted, proto.ErrMayHaveTakenEffect,
	proto.ErrLimit, proto.ErrAccess, proto.ErrKeyRefused, proto.ErrNoHandler, proto.ErrShutdown, auth.ErrRefused,
}

// causedError is a context's error with its cause. The cause is often another operation's error, as with an errgroup,
// and must not lend its outcome to the operations that it cuts short. So such a cause matches only as a whole.
type causedError struct{ err, cause error }

func (e *causedError) Error() string      { return e.err.Error() + " (" + e.cause.Error() + ")" }
func (e *causedError) Unwrap() error      { return e.err }
func (e *causedError) As(target any) bool { return !e.byOperation() && errors.As(e.cause, target) }

func (e *causedError) Is(target error) bool {
	if e.byOperation() {
		return errors.Is(target, e.cause)
	}
	return !slices.Contains(outcomes, target) && errors.Is(e.cause, target)
}

func (e *causedError) byOperation() bool {
	return errors.As(e.cause, new(*operationError)) || errors.As(e.cause, new(*net.OpError))
}
