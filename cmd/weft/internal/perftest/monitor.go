package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

const (
	// lookPeriod is how often a measuring loop looks up.
	lookPeriod = 5 * time.Millisecond

	// idlePolls is how often a loop that finds nothing reads the clock.
	idlePolls = 256

	// Messages that have not come this long after the peer's last word will not.
	stragglers = 2 * time.Second
)

// errOver ends a run that has no more to do.
var errOver = errors.New("the run is over")

// reading is the state of a run at a time.
type reading struct {
	moment
	cpu time.Duration
}

// monitor decides which part of a run counts, and when it is over or has failed. One thread uses it.
type monitor struct {
	*Settings
	control  *control
	patience time.Duration // for a completion
	emit     func(row)     // takes the rows of a run without end

	next     time.Duration // when look is due
	began    time.Duration // 0 while a receiver awaits the first message
	from, to reading       // the part that counts; at is 0 until it is reached
	last     reading       // at the latest look that saw progress
	goneAt   time.Duration

	peak   peak
	slicer results.Slicer
}

// patience adds to the timeout what a slow link needs for a completion on every QP.
func (s *Settings) patience(size int) time.Duration {
	gigabits := min(1, cmp.Or(s.RateLimit, 1))
	bits := 8 * float64(size) * float64(s.Pairs*max(s.Moderation, s.PostList))
	return time.Duration(min(float64(s.Timeout)+bits/gigabits, 1<<62))
}

func cpuTime() time.Duration {
	var u syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u) // its arguments are valid
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

func (m *monitor) read(now moment) reading {
	if m.CPU {
		return reading{now, cpuTime()}
	}
	return reading{moment: now}
}

func (m *monitor) begin(now moment) {
	m.began, m.next = now.at, now.at
	if m.Margin == 0 {
		m.from = m.read(now)
	}
}

// counting reports whether the part that counts is under way.
func (m *monitor) counting() bool { return m.from.at != 0 && m.to.at == 0 }

// look takes the count of messages so far. awaitsOnly says that this end has nothing left to send.
func (m *monitor) look(now moment, awaitsOnly bool) error {
	m.next = now.at + lookPeriod
	if now.count != m.last.count || m.last.at == 0 {
		m.last = m.read(now)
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
	case m.goneAt != 0 && (m.Infinite || now.at-m.goneAt > linger): // its last message may be on the way
		return m.control.whyGone()
	case awaitsOnly && quiet > stragglers && (m.control.unread.Load() > 0 || m.client() && m.Service != ibverbs.RC):
		return errOver
	case quiet > m.patience:
		return m.stalled(now.count)
	}
	return nil
}

// keepTime moves through the margins, and reports whether the duration has passed.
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
	if m.Service != ibverbs.RC {
		hint = fmt.Sprintf("%v does not send a lost message again, and %s", m.Service, hint)
	}
	return fmt.Errorf("nothing has completed for %v (--timeout), after %d messages; %s", m.patience.Round(time.Second), count, hint)
}

// excuses reports whether a failure came after all that counts, as when the peer's clock ends first.
func (m *monitor) excuses(err error) bool {
	return errors.Is(err, errOver) || m.to.at != 0 && (errors.Is(err, errGone) || errors.Is(err, errFailed))
}

// row describes the part that counts, as far as it has got.
func (m *monitor) row() row {
	to := m.to
	if to.at == 0 {
		to = m.last
	}
	if m.from.at == 0 || to.at <= m.from.at {
		return row{}
	}
	r := row{iterations: to.count - m.from.count, elapsed: to.at - m.from.at, rate: m.from.rateTo(to.moment), slices: m.slicer.Rates()}
	r.cpu = 100 * float64(to.cpu-m.from.cpu) / float64(r.elapsed) / float64(m.Threads)
	if m.peak.rate > 0 {
		r.peak = max(m.peak.rate, r.rate)
	}
	return r
}
