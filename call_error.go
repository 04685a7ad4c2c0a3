package weft

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/wire"
)

// CallError is the failure of a call's handler, as its caller gets it. Only the text of a handler's
// error crosses to the caller, and the code of a CallError that it wraps. So errors that a caller
// must tell apart are variables with codes of their own, which both sides declare:
//
//	var ErrNotFound = &weft.CallError{Code: 1, Message: "no such key"}
type CallError struct {
	// Code is the program's to use. It is 0 for an error that had none.
	Code uint32

	// Message is the whole text of the handler's error, up to 4 KiB.
	Message string
}

// Error returns Message on one line.
func (e *CallError) Error() string {
	if e.Message == "" {
		return fmt.Sprintf("error %d", e.Code)
	}
	return wire.OneLine(e.Message)
}

// Is reports whether target is a CallError with the same code, other than 0.
func (e *CallError) Is(target error) bool {
	other, ok := target.(*CallError)
	return ok && other != nil && e.Code != 0 && e.Code == other.Code
}

func handlerError(code uint32, text string) error {
	return fmt.Errorf("its handler failed: %w", &CallError{Code: code, Message: text})
}

// flatten returns what crosses to the caller of a handler's error.
func flatten(err error) (code uint32, text string) {
	coded, ok := errors.AsType[*CallError](err)
	switch {
	case !ok:
		return 0, err.Error()
	case error(coded) == err: //nolint:errorlint // Only an error that is not wrapped has Message as its whole text.
		return coded.Code, coded.Message
	}
	return coded.Code, err.Error()
}
