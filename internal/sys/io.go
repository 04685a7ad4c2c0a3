package sys

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrAgain means that a call would have blocked, or lacked memory for now. It is never wrapped.
var ErrAgain = errors.New("the call would block")

// Dup returns a descriptor for c's socket that Go's netpoller does not watch.
// While the netpoller watches a socket, each packet wakes a thread.
func Dup(c syscall.Conn) (int, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return -1, err
	}
	fd := -1
	var dupErr error
	err = raw.Control(func(old uintptr) { fd, dupErr = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil {
		return -1, err
	}
	return fd, os.NewSyscallError("dup", dupErr)
}

// Close closes a descriptor, and ignores any error.
func Close(fd int) { _ = unix.Close(fd) }

// MaxPieces is the longest list for SendList and RecvList.
const MaxPieces = 256

// Readable reports whether a read of fd would not block.
func Readable(fd int) bool {
	fds := [...]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	n, _ := unix.Poll(fds[:], 0)
	return n > 0
}
