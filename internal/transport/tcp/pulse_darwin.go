package tcp

import (
	"time"

	"golang.org/x/sys/unix"
)

// pulse leaves it to the kernel to give up on data that nobody acknowledges.
type pulse struct{}

func newPulse(fd int, p patience) pulse {
	// If this fails, the kernel's own longer timeout remains.
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, int(p.limit/time.Second))
	return pulse{}
}

func (*pulse) check(int, time.Duration, uint32, bool) (again bool, err error) { return false, nil }
