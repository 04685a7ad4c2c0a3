package sys

import (
	"errors"
	"os"
	"syscall"
	"time"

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

// Close closes a descriptor that has nothing left to report.
func Close(fd int) { _ = unix.Close(fd) }

// MapPrivate returns zeroed memory outside the Go heap.
func MapPrivate(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return memory, os.NewSyscallError("mmap", err)
}

// Unmap frees a whole mapping.
func Unmap(memory []byte) { _ = unix.Munmap(memory) } // it fails only for what is not one

// MaxPieces is the longest list for SendList and RecvList.
const MaxPieces = 256

// Nap sleeps on the calling thread, since time.Sleep can round up to a millisecond.
func Nap(d time.Duration) {
	t := unix.NsecToTimeval(int64(d))
	_, _ = unix.Select(0, nil, nil, nil, &t) // a signal only makes it shorter
}

// Readable reports whether a read of fd would not block.
func Readable(fd int) bool {
	fds := [...]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	n, _ := unix.Poll(fds[:], 0)
	return n > 0
}
