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
