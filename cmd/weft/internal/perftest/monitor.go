package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

const (
	// checkPeriod is how often a measuring loop calls check.
	checkPeriod = 5 * time.Millisecond

	// idlePolls is the number of empty polls after which a measuring loop reads the clock.
	idlePolls = 256

	// drainTimeout is how long a receiver waits for more messages once its peer has finished sending.
	drainTimeout = 2 * time.Second
)

// errOver ends a run that has no more to do.
var errOver = errors.New("the run is over")

// reading is the state of a run at a time.
type reading struct {
	moment
	cpu time.Duration
}

// monitor decides which part of a run is measured, and when the run is over or has failed. Only one thread may use it.
type monitor struct {
	*Settings
	control  *control
	maxStall time.Duration // How long the run may go without a completion.
	emit     func(row)     // It takes the rows of --run_infinitely.

	next     time.Duration // When check is next due.
	began    time.Duration // It is 0 while a receiver waits for its first message.
	from, to reading       // The bounds of the measured part. The time of each is 0 until it is reached.
	last     reading       // The state at the latest check that saw progress.
	goneAt   time.Duration // When the control connection was found to have ended, or 0.
	draining bool          // The last check found that no more messages will come.

	peak   peak
	slicer results.Slicer
}

// stallTimeout returns the timeout, plus the time that a link of 1 Gb/s, or of a lower --rate_limit, needs to
// give a completion on every QP, plus both ends' --latency_gap.
func (s *Settings) stallTimeout(size int) time.Duration {
	gigabits := min(1, cmp.Or(s.gigabitLimit(size), 1))
	bits := 8 * float64(size) * float64(s.Pairs*max(s.Moderation, s.PostList, s.Burst))
	return time.Duration(min(float64(s.Timeout)+2*float64(s.Gap)+bits/gigabits, 1<<62))
}

func (m *monitor) read(now moment) reading {
	if m.CPU {
		return reading{now, results.ProcessCPUTime()}
	}
	return reading{moment: now}
}

func (m *monitor) begin(now moment) {
	m.began, m.next = now.at, now.at
	if m.Margin == 0 {
		m.from = m.read(now)
	}
}

// counting reports whether the measured part of the run is under way.
func (m *monitor) counting() bool { return m.from.at != 0 && m.to.at == 0 }

// check records the count of messages so far, and returns an error if the run is over, was interrupted or has
// stalled. onlyReceiving says that this end has nothing left to send.
func (m *monitor) check(now moment, onlyReceiving bool) error {
	m.next = now.at + checkPeriod
	if now.count != m.last.count || m.last.at == 0 {
		m.last, m.draining = m.read(now), false
	}
	if m.counting() {
		m.slicer.Note(now.at-m.from.at, now.count-m.from.count)
	}
	if m.control.ctx.Err() != nil {
		return ErrInterrupted
	}
	if m.timed() && m.began != 0 && m.keepTime(now) {
		return errOver
	}
	if m.goneAt == 0 && m.control.gone.Load() {
		m.goneAt = now.at
	}
	quiet := now.at - m.last.at
	switch {
	case m.goneAt != 0 && (m.Infinite || now.at-m.goneAt > linger): // The last message may still be on its way.
		return m.control.whyGone()
	case onlyReceiving && quiet > drainTimeout && (m.control.unread.Load() > 0 || m.client() && !m.reliable()):
		if m.draining {
			return errOver
		}
		m.draining = true // The peer may have sent all its messages since the last poll, so there must be another.
	case quiet > m.maxStall:
		return m.stalled(now.count)
	}
	return nil
}

// keepTime starts and ends the measured part at the margins (-f), and reports whether the duration has passed.
// With --run_infinitely it emits a row instead, and starts the next.
func (m *monitor) keepTime(now moment) bool {
	elapsed := now.at - m.began
	switch {
	case m.Infinite && elapsed >= m.Duration:
		m.to = m.read(now)
		m.emit(m.row())
		m.from, m.to, m.peak, m.slicer = m.to, reading{}, peak{}, results.Slicer{}
		m.began += elapsed.Truncate(m.Duration)
		return false
	case m.from.at == 0 && elapsed >= m.Margin:
		m.from = m.read(now)
	case m.counting() && elapsed >= m.Duration-m.Margin:
		m.to = m.read(now)
	}
	return m.to.at != 0 && elapsed >= m.Duration
}

func (m *monitor) stalled(count int64) error {
	hint := sameFlags
	if !m.reliable() {
		hint = fmt.Sprintf("%v does not send a lost message again, and %s", m.Service, hint)
	}
	return fmt.Errorf("nothing has completed for %v (--timeout), after %d messages; %s",
		m.maxStall.Round(time.Second), count, hint)
}

// isNormalEnd reports whether err only ends the run. So it is for a failure after the measured part, as when
// the peer's duration ends first and it destroys its QPs.
func (m *monitor) isNormalEnd(err error) bool {
	return errors.Is(err, errOver) || m.to.at != 0 && (errors.Is(err, errGone) || errors.Is(err, errFailed))
}

// row returns the figures of the measured part, or of as much of it as has run.
func (m *monitor) row() row {
	to := m.to
	if to.at == 0 {
		to = m.last
	}
	if m.from.at == 0 || to.at <= m.from.at {
		return row{}
	}
	m.slicer.Note(to.at-m.from.at, to.count-m.from.count) // A short run may complete nothing before its last check.
	r := row{
		iterations: to.count - m.from.count, elapsed: to.at - m.from.at,
		rate: m.from.rateTo(to.moment), slices: m.slicer.Rates(),
	}
	r.cpu = 100 * float64(to.cpu-m.from.cpu) / float64(r.elapsed) / float64(m.Threads)
	if m.peak.rate > 0 {
		r.peak = max(m.peak.rate, r.rate)
	}
	return r
}
