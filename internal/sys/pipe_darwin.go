package sys

import "errors"

// Pipe needs Linux's splice. None can be made here, so its methods are never called.
type Pipe struct{}

// NewPipe fails.
func NewPipe(int) (*Pipe, error) { return nil, errors.ErrUnsupported }

// Len returns 0.
func (*Pipe) Len() int { return 0 }

// Close does nothing.
func (*Pipe) Close() {}

// FromFile fails.
func (*Pipe) FromFile(int, int) (int, error) { return 0, errors.ErrUnsupported }

// ToFile fails.
func (*Pipe) ToFile(int) (int, error) { return 0, errors.ErrUnsupported }

// FromSocket fails.
func (*Pipe) FromSocket(int, int) (int, error) { return 0, errors.ErrUnsupported }

// ToSocket fails.
func (*Pipe) ToSocket(int, []byte, int) (int, error) { return 0, errors.ErrUnsupported }

// Take fails.
func (*Pipe) Take([]byte) error { return errors.ErrUnsupported }
