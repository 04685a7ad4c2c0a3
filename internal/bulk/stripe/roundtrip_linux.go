package stripe

import (
	"time"

	"golang.org/x/sys/unix"
)

// roundTrip returns the shortest round trip that the kernel has seen on a socket, or 0.
func roundTrip(fd int) time.Duration {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	return time.Duration(info.Min_rtt) * time.Microsecond
}
