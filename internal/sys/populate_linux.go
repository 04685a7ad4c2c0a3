package sys

import (
	"os"

	"golang.org/x/sys/unix"
)

// Populate faults in the pages of a range, as a device's registration would, and fails if they cannot all be read,
// or with write, written. Before Linux 5.14 it does nothing.
func Populate(address uintptr, size int, write bool) error {
	advice := uintptr(unix.MADV_POPULATE_READ)
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, 0, 0, advice); errno != 0 {
		return nil //nolint:nilerr // The kernel does not know this advice.
	}
	offset := address % uintptr(os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, address-offset, uintptr(size)+offset, advice); errno != 0 {
		return os.NewSyscallError("madvise", errno)
	}
	return nil
}
