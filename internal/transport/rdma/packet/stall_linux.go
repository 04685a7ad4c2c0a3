package packet

import (
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// A Rail without Fds may lose packets without a word. It may also hold them back only
// because the peer is stopped. So the wait counts in steps, and each step needs a new sign
// from the peer over TCP: a bell or an asleep, each of which draws the other.
const stallSteps = 4

type stall struct {
	peerRuns bool // since the last step

	waiting bool
	at      uint32 // the counts, as the wait began
	steps   int
	since   time.Duration
}

// stalled reports whether the next packet is overdue, or the completion of one that the
// peer has had.
func (l *Link) stalled() bool {
	s, missing, at := &l.stall, l.expects(), l.consumed
	if !missing {
		at += l.sent
	}
	switch now := sys.Now(); {
	case len(l.live) == 0 || l.Timeout == 0 || !missing && (l.acked != l.sent || !l.sending()):
		s.waiting = false
	case !s.waiting || s.at != at:
		*s = stall{peerRuns: missing, waiting: true, at: at, since: now}
	case !s.peerRuns:
		s.since = now
	case s.steps == stallSteps:
		return true
	case now-s.since >= l.Timeout/stallSteps:
		s.peerRuns, s.steps, s.since = false, s.steps+1, now
		if missing {
			l.sayAsleep()
		}
	}
	return false
}
