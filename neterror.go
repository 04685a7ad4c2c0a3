package weft

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"

	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/diag/errs"
)

// This file gives the errors of dialling and listening the form that package net's have.

// opError returns err as the failure of an operation on an address. If package net has made such an error
// already, it has the address as that was resolved.
func opError(op, network, address string, err error) *net.OpError {
	e := &net.OpError{Op: op, Net: network, Addr: addrOf(network, address), Err: unwrapOpError(err)}
	if own, ok := err.(*net.OpError); ok && own.Op == op && own.Addr != nil { //nolint:errorlint // only the outermost
		e.Addr = own.Addr
	}
	// An OpError asks only its own Err whether it is a timeout.
	if !e.Timeout() && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)) {
		e.Err = timeoutError{e.Err}
	}
	return e
}

// unwrapOpError drops the operation and address from an error of package net, since the
// caller names them.
func unwrapOpError(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost
		return op.Err
	}
	return err
}

// inOwnWords returns an error that wraps e, and names the operation as this package's other errors do.
func inOwnWords(operation string, e *net.OpError) error {
	return errs.Wrap("weft: "+operation, causeOnlyError{e})
}

// causeOnlyError is an OpError whose text leaves out the operation and the address.
type causeOnlyError struct{ op *net.OpError }

func (e causeOnlyError) Error() string { return e.op.Err.Error() }
func (e causeOnlyError) Unwrap() error { return e.op }

type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Temporary() bool { return true }

// networkOf returns the network of an address for Dial or Listen.
func networkOf(address string) string {
	if unixsock.IsAddress(address) {
		return unixsock.Network
	}
	return "tcp"
}

// addrOf returns an address as a net.Addr, without looking up any name.
func addrOf(network, address string) net.Addr {
	if at, err := netip.ParseAddrPort(address); err == nil {
		return net.TCPAddrFromAddrPort(at)
	}
	return textAddr{network, address}
}

type textAddr struct{ network, text string }

func (a textAddr) Network() string { return a.network }
func (a textAddr) String() string  { return a.text }
