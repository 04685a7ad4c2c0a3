package sys

import (
	"errors"

	"golang.org/x/sys/unix"
)

// SetAffinity fails, since macOS has no such call.
func SetAffinity([]int) error { return errors.New("macOS cannot pin a process to CPUs") }

// Memory returns the size of the machine's memory, or 0 if that is unknown.
func Memory() uint64 {
	n, _ := unix.SysctlUint64("hw.memsize")
	return n
}
