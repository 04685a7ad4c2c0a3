package stripe

import (
	"time"

	"golang.org/x/sys/unix"
)

// roundTrip returns the kernel's estimate of a socket's round trip, or 0.
func roundTrip(fd int) time.Duration {
	info, err := unix.GetsockoptTCPConnectionInfo(fd, unix.IPPROTO_TCP, unix.TCP_CONNECTION_INFO)
	if err != nil {
		return 0
	}
	return time.Duration(info.Srtt) * time.Millisecond
}
