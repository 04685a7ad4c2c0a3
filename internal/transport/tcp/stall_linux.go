package tcp

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// safeSegment is the payload that every IP path carries, in bytes. If no more than
	// this goes unacknowledged, the MTU is not the reason.
	safeSegment = 536

	// minTimeouts is how many retransmission timeouts in a row tell a black hole from a few losses on a
	// path with a long round trip. They take 15 times the first, which is 3 s on a local network.
	minTimeouts = 4
)

// A stall is a time in which the peer has room for a large segment and acknowledges nothing. It
// is the sign of a black hole: a path that drops packets above some size and sends no ICMP error.
// Probes and acknowledgements are small, so they pass, and the kernel would retry for 15 minutes.
type stall struct {
	begun      bool
	since      time.Duration
	bytesAcked uint64

	// These are the socket's counters of what has arrived, at the last sample.
	segments, dataSegments uint32
	bytesReceived          uint64

	lastSegment time.Duration // When a segment last arrived, or the stall began.
	lastQueued  time.Duration // When data last arrived that an acknowledgement may be queued behind.
	windowEnd   uint64        // The value of bytesReceived up to which the peer could send when the stall began.
}

// observe takes one sample of a socket that holds queued bytes, sent or not. It returns how long the stall
// has lasted, or zero if there is none or it may yet have another cause than a black hole. The peer's kernel
// sends a probe once in each period.
func (s *stall) observe(now, period time.Duration, info *unix.TCPInfo, queued uint32) time.Duration {
	zeroWindow := info.Snd_wnd < min(queued, info.Snd_mss)
	if zeroWindow || queued <= safeSegment {
		*s = stall{}
		return 0
	}
	arrived := info.Segs_in != s.segments
	// If probes were lost too, the path was down. The kernel has backed off, and needs time to try again.
	healed := arrived && now-s.lastSegment > 2*period
	if !s.begun || info.Bytes_acked != s.bytesAcked || healed {
		*s = stall{
			begun: true, since: now, bytesAcked: info.Bytes_acked, lastSegment: now,
			windowEnd: info.Bytes_received + uint64(info.Rcv_ssthresh),
		}
	}
	if arrived {
		s.lastSegment = now
	}
	// On a slow path, the acknowledgement waits behind up to a window of the peer's own full segments.
	// Smaller ones are no backlog, and may be passing through the very hole.
	nearlyFull := uint64(info.Snd_mss) * 9 / 10
	large := info.Bytes_received-s.bytesReceived > nearlyFull*uint64(info.Data_segs_in-s.dataSegments)
	if large && info.Bytes_received <= s.windowEnd {
		s.lastQueued = now
	}
	s.segments, s.dataSegments, s.bytesReceived = info.Segs_in, info.Data_segs_in, info.Bytes_received

	// A segment that this host itself drops never counts as sent, and so never times out.
	droppedHere := info.Unacked == 0
	if !droppedHere && info.Retransmits < minTimeouts || now-s.lastQueued < 2*period {
		return 0
	}
	return now - s.since
}
