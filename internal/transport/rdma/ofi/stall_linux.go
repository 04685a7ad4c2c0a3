package ofi

import (
	"errors"
	"time"
)

// A provider may lose a request without reporting it. It may also hold one back only because the peer is stopped. So
// the timeout is counted in stallSteps steps, and each step needs the peer's answer to a new ping.
const (
	stallSteps   = 4
	minStallTime = time.Second
)

// stallWatch times the wait for a mover's next completion.
type stallWatch struct {
	ping        uint32
	completions uint64 // This was the mover's count when the wait began.
	steps       int
	since       time.Duration
}

var errStalled = errors.New("a large transfer has made no progress though the peer runs: the path may be down")

func (m *mover) registering() bool {
	return m.turns[recvQueue].Taken() || m.turns[sendQueue].Taken() || m.turns[accessQueue].Taken()
}

// watchForStall ends a session whose requests are overdue, and keeps the next ones off their devices.
func (m *mover) watchForStall(now time.Duration) {
	switch w := &m.watch; {
	case !m.hasOps() || m.completions != w.completions || m.registering():
		*w = stallWatch{ping: w.ping, completions: m.completions, since: now}
	case m.theirs.Pong != w.ping || w.since == 0:
		w.since = now
	case now-w.since < m.timeout/stallSteps:
	case m.theirs.Registering:
		w.steps, w.since, w.ping, m.controlDue = 0, now, w.ping+1, true
	case w.steps < stallSteps:
		w.steps, w.since, w.ping, m.controlDue = w.steps+1, now, w.ping+1, true
	default:
		for _, r := range m.session.rails {
			if r.pending > 0 || r == m.blockedOn {
				m.devices[r.index].shunned = now + renewTime
			}
		}
		w.steps = 0
		m.setFault(errStalled)
	}
}
