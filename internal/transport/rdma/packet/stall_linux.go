package packet

import (
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// A Rail that is Polled may lose packets without reporting it. It may also hold them back only because the peer
// is stopped. So the timeout is counted in stallSteps steps, and each step needs a new sign of life from the
// peer on the side channel: a wakeUp or an asleep, each of which provokes the other.
const stallSteps = 4

// stallTimer times the wait for one packet, or for one send's completion.
type stallTimer struct {
	peerAlive bool   // The peer has given a sign of life since the last step.
	suspect   uint64 // The packet that is next takes the rail with this index, by the peer's last wakeUp.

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
		*s = stallTimer{peerAlive: missing, suspect: s.suspect, waiting: true, at: at, since: now}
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

// railOfOldest returns the index of the rail that has been given the oldest unconsumed packet, or is to be given it.
func (l *Link) railOfOldest() uint64 {
	s := l.slot(l.acked)
	switch {
	case l.acked == l.sealed || len(l.live) == 0:
		return 0
	case s.on != nil && !s.lost:
		return uint64(s.on.index)
	case s.size == PacketSize:
		return uint64(l.live[l.turn/postBatch%len(l.live)].index)
	}
	return uint64(l.live[0].index)
}

// Explainer is a Rail that is Polled, and may know more of why it has stalled.
type Explainer interface {
	// Explain adds that to an error.
	Explain(error) error
}

// failStalled fails the rail that holds the link up.
func (l *Link) failStalled() {
	i := slices.IndexFunc(l.live, func(m *railState) bool {
		if l.expects() {
			return uint64(m.index) == l.stall.suspect
		}
		return m.Sending()
	})
	m := l.live[max(i, 0)]
	why := fmt.Errorf("a packet or its acknowledgement has not come within %v: "+
		"the path is down, or drops large packets because its MTU is too small", l.Timeout)
	if e, ok := m.Rail.(Explainer); ok {
		why = e.Explain(why)
	}
	l.stall.waiting = false // The next rail gets a timeout of its own.
	l.fail(m, why)
}
