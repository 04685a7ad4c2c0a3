package tcp

import (
	"time"

	"golang.org/x/sys/unix"
)

// liveness leaves it to the kernel to give up on data that nobody acknowledges.
type liveness struct{}

func newLiveness(fd int, p timeouts) liveness {
	// If this fails, the kernel's own longer timeout remains.
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, int(p.silence/time.Second))
	return liveness{}
}

func (*liveness) check(int, time.Duration, uint32, bool) (again bool, err error) { return false, nil }
