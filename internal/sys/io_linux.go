//go:build !portable

package sys

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls never block, so they are raw system calls that skip the Go scheduler. Otherwise a call of over 20
// µs would lose its P and pay for a thread switch.

// Recv reads from a non-blocking socket. p is not empty.
func Recv(fd int, p []byte) (int, error) {
	return result(unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd),
		uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), unix.MSG_DONTWAIT, 0, 0))
}

// Send writes a and then b to a non-blocking socket, without raising SIGPIPE.
// They are not both empty.
func Send(fd int, a, b []byte) (int, error) {
	const flags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
	if len(a) == 0 {
		a, b = b, nil
	}
	if len(b) == 0 {
		return result(unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd),
			uintptr(unsafe.Pointer(&a[0])), uintptr(len(a)), flags, 0, 0))
	}
	iov := [2]unix.Iovec{{Base: &a[0]}, {Base: &b[0]}}
	iov[0].SetLen(len(a))
	iov[1].SetLen(len(b))
	msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
	return result(unix.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&msg)), flags))
}

// SendList is Send for head and then pieces, none of which is empty.
func SendList(fd int, head []byte, pieces [][]byte) (int, error) {
	if len(pieces) == 1 {
		return Send(fd, head, pieces[0])
	}
	return transfer(unix.SYS_SENDMSG, fd, head, pieces)
}

// RecvList is Recv into pieces, none of which is empty.
func RecvList(fd int, pieces [][]byte) (int, error) {
	if len(pieces) == 1 {
		return Recv(fd, pieces[0])
	}
	return transfer(unix.SYS_RECVMSG, fd, nil, pieces)
}

func transfer(call uintptr, fd int, head []byte, pieces [][]byte) (int, error) {
	var iov [1 + MaxPieces]unix.Iovec
	iov[0].Base = unsafe.SliceData(head)
	iov[0].SetLen(len(head))
	for i, p := range pieces {
		iov[1+i].Base = &p[0]
		iov[1+i].SetLen(len(p))
	}
	msg := unix.Msghdr{Iov: &iov[0]}
	msg.SetIovlen(1 + len(pieces))
	const flags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
	return result(unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&msg)), flags))
}

// Yield lets another thread that waits for this processor have it.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func result(n, _ uintptr, errno unix.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN, unix.EINTR, unix.ENOBUFS, unix.ENOMEM:
		return 0, ErrAgain
	}
	return 0, errno
}
