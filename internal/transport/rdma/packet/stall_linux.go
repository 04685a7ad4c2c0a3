package packet

import (
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// A Rail that is Polled may lose packets without reporting it. It may also hold them back only because the peer
// is stopped. So the timeout is counted in stallSteps steps, and each step needs a new sign of life from the
// peer on the side channel: a wakeUp or an asleep, each of which provokes the other.
const stallSteps = 4

// stallTimer times the wait for one packet, or for one send's completion.
type stallTimer struct {
	peerAlive bool // The peer has given a sign of life since the last step.

	waiting bool
	at      uint32 // The packet counts when the wait began. A change means progress.
	steps   int
	since   time.Duration
}

// stalled reports whether the next packet is overdue, or the completion of a send that the peer has acknowledged.
func (l *Link) stalled() bool {
	s, missing, at := &l.stall, l.expects(), l.consumed
	if !missing {
		at += l.sent
	}
	switch now := sys.Now(); {
	case len(l.live) == 0 || l.Timeout == 0 || !missing && (l.acked != l.sent || !l.sending()):
		s.waiting = false
	case !s.waiting || s.at != at:
		*s = stallTimer{peerAlive: missing, waiting: true, at: at, since: now}
	case !s.peerAlive:
		s.since = now
	case s.steps == stallSteps:
		return true
	case now-s.since >= l.Timeout/stallSteps:
		s.peerAlive, s.steps, s.since = false, s.steps+1, now
		if missing {
			l.announceSleep()
		}
	}
	return false
}
