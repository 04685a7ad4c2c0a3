package tcp

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// safeSegment is the payload that every IP path carries, in bytes. If no more than
	// this goes unacknowledged, the MTU is not the reason.
	safeSegment = 536

	// minRetransmissions tells data that is being dropped from data that waits in a long queue.
	minRetransmissions = 2
)

// A stall is a time in which the peer has room for a large segment and acknowledges nothing. It
// is the sign of a black hole: a path that drops packets above some size and sends no ICMP error.
// Probes and acknowledgements are small, so they pass, and the kernel would retry for 15 minutes.
type stall struct {
	begun bool
	since time.Duration

	// These are the socket's counters when the stall began.
	bytesAcked      uint64
	retransmissions uint32
}

// observe takes one look at a socket that holds queued bytes, sent or not. It returns how long the
// stall has lasted, or zero if there is none or the kernel has not yet tried often enough.
func (s *stall) observe(now time.Duration, info *unix.TCPInfo, queued uint32) time.Duration {
	windowShut := info.Snd_wnd < min(queued, info.Snd_mss)
	if windowShut || queued <= safeSegment {
		*s = stall{}
		return 0
	}
	if !s.begun || info.Bytes_acked != s.bytesAcked {
		*s = stall{begun: true, since: now, bytesAcked: info.Bytes_acked, retransmissions: info.Total_retrans}
	}
	// A segment that this host itself drops never counts as sent, and so is never retransmitted.
	droppedHere := info.Unacked == 0
	if !droppedHere && info.Total_retrans-s.retransmissions < minRetransmissions {
		return 0
	}
	return now - s.since
}
