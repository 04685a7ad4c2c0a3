package sys

import (
	"os"

	"golang.org/x/sys/unix"
)

// MapPrivate returns zeroed memory outside the Go heap.
func MapPrivate(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return memory, os.NewSyscallError("mmap", err)
}

// Unmap frees a whole mapping. munmap fails only for memory that is not one, so its error is ignored.
func Unmap(memory []byte) { _ = unix.Munmap(memory) }
