package tcp

import "golang.org/x/sys/unix"

// disablePacing picks a congestion control that sends without timers. A default such
// as BBR paces its packets, which within a host protects nothing and costs up to
// a fifth of the bandwidth. Every kernel has Reno; if it is forbidden, the
// default stays.
func disablePacing(fd int) {
	_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
}
