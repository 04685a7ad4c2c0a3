package packet

import (
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// A rail that has failed is set up again over the side channel. Each attempt has the next epoch. The dialler sends
// a railOffer, and the listener a railAnswer. The dialler tests the rail and sends railReady, and then the listener
// does both. A railFailed from either ends the attempt.

// The pause before an attempt doubles between these bounds. It is short again once a rail has lasted for steadyTime.
const (
	minRevivalPause = time.Second
	maxRevivalPause = 16 * time.Second
	steadyTime      = time.Minute
)

// revival is an attempt to replace a failed rail.
type revival struct {
	candidate Candidate
	next      *railState // This is the candidate as the link will have it.
	step      revivalStep
}

type revivalStep uint8

const (
	awaitingAnswer revivalStep = iota // Only the dialler has this step.
	awaitingReady
	inTest
)

// sweepRails begins the attempts that are due, and reports whether there is a failed rail to take up.
func (l *Link) sweepRails(now time.Duration) (again bool) {
	for _, m := range l.rails {
		if _, can := m.Rail.(Reopener); !can || m.failed == nil || !l.dialled || l.fault != nil {
			continue
		}
		again = true
		switch {
		case m.revival != nil:
		case m.retryAt == 0:
			m.pause = min(max(2*m.pause, minRevivalPause), maxRevivalPause)
			m.retryAt = now + m.pause + rand.N(m.pause/4) // The links that failed together are spread out.
		case now >= m.retryAt:
			m.retryAt = 0
			m.epoch++
			if l.beginRevival(m) == nil {
				l.queueSide(m.header(railOffer), m.revival.candidate.Token())
			}
		}
	}
	return again
}

func (m *railState) header(kind wire.Kind) wire.Header {
	return wire.Header{Kind: kind, A: uint64(m.index), B: m.epoch}
}

var errNoReopen = errors.New("this rail cannot be set up again")

func (l *Link) beginRevival(m *railState) error {
	reopener, can := m.Rail.(Reopener)
	if !can {
		return errNoReopen
	}
	c, err := reopener.Reopen()
	if err != nil {
		return err
	}
	if err := l.register(c); err != nil {
		c.Close()
		return err
	}
	m.revival = &revival{candidate: c, next: newRailState(c, m.index)}
	l.revivals++
	return nil
}

// dropRevival ends m's attempt, if it has one.
func (l *Link) dropRevival(m *railState) {
	if r := m.revival; r != nil {
		m.revival = nil
		l.revivals--
		l.copyOut(r.next)
		r.candidate.Close()
	}
}

// failRevival ends m's attempt, and tells the peer.
func (l *Link) failRevival(m *railState, why error) {
	l.dropRevival(m)
	l.reportFailure(m, why)
}

// onRailFrame handles a frame of the side channel that is about m.
func (l *Link) onRailFrame(m *railState, h wire.Header, payload []byte) {
	r := m.revival
	switch {
	case h.B < m.epoch: // It is about an attempt that is over.
	case h.Kind == railFailed:
		l.pollRails() // Keep the packets that the rail has already received.
		m = l.rails[m.index]
		l.dropRevival(m)
		l.fail(m, wire.OnPeer(string(payload[:min(len(payload), maxReason)])))
	case h.Kind == railOffer && !l.dialled && h.B > m.epoch && m.failed != nil:
		l.dropRevival(m)
		m.epoch = h.B
		l.answerOffer(m, payload)
	case r == nil && h.B == m.epoch && m.failed != nil: // It has crossed this side's railFailed.
	case h.Kind == railAnswer && r != nil && r.step == awaitingAnswer:
		if err := r.candidate.Connect(payload); err != nil {
			l.failRevival(m, err)
		} else {
			l.test(r)
		}
	case h.Kind == railReady && r != nil && r.step == awaitingReady && l.dialled:
		l.adopt(m)
	case h.Kind == railReady && r != nil && r.step == awaitingReady:
		l.test(r)
	default:
		l.failMalformed()
	}
	if h.Kind == railFailed {
		l.peerHasClosed(m, h.B)
	}
}

func (l *Link) answerOffer(m *railState, token []byte) {
	now := sys.Now()
	if m.offeredAt != 0 && now-m.offeredAt < minRevivalPause/2 {
		l.reportFailure(m, errors.New("the last attempt was only a moment ago"))
		return
	}
	m.offeredAt = now
	err := l.beginRevival(m)
	if err == nil {
		err = m.revival.candidate.Connect(token)
	}
	if err != nil {
		l.failRevival(m, err)
		return
	}
	m.revival.step = awaitingReady
	l.queueSide(m.header(railAnswer), m.revival.candidate.Token())
}

// test sends a full packet, so that a path that drops large ones is not taken up.
func (l *Link) test(r *revival) {
	r.step = inTest
	r.candidate.Test(l.own.Bytes[:PacketSize], l.own.Key(r.next.slot))
}

// pollRevivals polls the candidates. The dialler's may bring packets before the listener's railReady has come.
func (l *Link) pollRevivals() (found bool) {
	for _, m := range l.rails {
		r := m.revival
		if r == nil {
			continue
		}
		got, err := l.pollRail(r.next)
		r.candidate.Rest()
		found = found || got
		switch {
		case err != nil:
			l.failRevival(m, err)
		case r.step == inTest && r.candidate.Tested():
			r.step = awaitingReady
			l.queueSide(m.header(railReady), nil)
			if !l.dialled {
				l.adopt(m)
			}
		}
	}
	return found
}

// adopt puts m's candidate in its place.
func (l *Link) adopt(m *railState) {
	r := m.revival
	m.revival = nil
	l.revivals--
	r.next.epoch, r.next.pause, r.next.offeredAt = m.epoch, m.pause, m.offeredAt
	l.rails[m.index] = r.next
	l.live = slices.DeleteFunc(slices.Clone(l.rails), func(m *railState) bool { return m.failed != nil })
	r.candidate.Adopt()
	l.announce(transport.Rail{Name: r.next.name})
}
