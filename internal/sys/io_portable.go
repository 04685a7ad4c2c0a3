//go:build !linux || portable

package sys

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Recv reads from a non-blocking socket. p is not empty.
func Recv(fd int, p []byte) (int, error) { return result(unix.Read(fd, p)) }

// Send writes a and then b to a non-blocking socket. They are not both empty.
// Go's runtime ignores the SIGPIPE that it may raise.
func Send(fd int, a, b []byte) (int, error) { return result(unix.Writev(fd, [][]byte{a, b})) }

// shortList is the most pieces that package unix takes without allocating.
const shortList = 8

// SendList is Send for head and then pieces, none of which is empty.
func SendList(fd int, head []byte, pieces [][]byte) (int, error) {
	list := [shortList][]byte{head}
	return result(unix.Writev(fd, list[:1+copy(list[1:], pieces)]))
}

// RecvList is Recv into pieces, none of which is empty.
func RecvList(fd int, pieces [][]byte) (int, error) {
	return result(unix.Readv(fd, pieces[:min(len(pieces), shortList)]))
}

// Yield does nothing here, for lack of sched_yield. So a waiter that shares a processor with its peer spins
// until it sleeps.
func Yield() {}

func result(n int, err error) (int, error) {
	switch {
	case err == nil:
		return n, nil
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR),
		errors.Is(err, unix.ENOBUFS), errors.Is(err, unix.ENOMEM):
		return 0, ErrAgain
	}
	return 0, err
}
