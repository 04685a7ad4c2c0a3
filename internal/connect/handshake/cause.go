package handshake

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/wire"
)

// CauseOf returns the kind of an error, as the peer is told it.
func CauseOf(err error) wire.Cause {
	switch {
	case errors.Is(err, auth.ErrRefused):
		return wire.CauseCredentials
	case errors.Is(err, proto.ErrLimit), headroom.IsShortage(err):
		return wire.CauseLimit
	}
	return wire.CauseOther
}

// MarkShortage makes a shortage match proto.ErrLimit, and returns any other error as it is.
func MarkShortage(err error) error {
	if CauseOf(err) != wire.CauseLimit || errors.Is(err, proto.ErrLimit) {
		return err
	}
	return fmt.Errorf("%w: %w", proto.ErrLimit, err)
}

// NoPath returns an error with this text for transports that were all passed over. It matches
// proto.ErrLimit if one of them met a shortage, and otherwise errors.ErrUnsupported.
func NoPath(text string, passed []wire.Offer) error {
	if slices.ContainsFunc(passed, func(o wire.Offer) bool { return o.Cause == wire.CauseLimit }) {
		return kindError{text, proto.ErrLimit}
	}
	return kindError{text, errors.ErrUnsupported}
}

// failureRecord returns the record that tells the peer of err.
func failureRecord(err error, final bool) wire.Record {
	return wire.Record{Failure: err.Error(), Cause: CauseOf(err), Final: final}
}

// peerFailure is the error for a failure that the peer has told of.
func peerFailure(r wire.Record) error {
	text := "the peer says: " + r.Failure
	if r.Final {
		text = "the peer refused: " + r.Failure
	}
	switch {
	case r.Cause == wire.CauseCredentials:
		return kindError{text, auth.ErrRefused}
	case r.Cause == wire.CauseLimit:
		return kindError{text, proto.ErrLimit}
	case r.Cause == "" && r.Final:
		// Every version that this build speaks gives a cause.
		return fmt.Errorf("%s; the peer runs an older Weft, so %s", text, auth.UpgradeBoth)
	}
	return errors.New(text)
}

// kindError is an error that matches kind, without kind's text in its own.
type kindError struct {
	text string
	kind error
}

func (e kindError) Error() string { return e.text }

func (e kindError) Unwrap() error { return e.kind }
