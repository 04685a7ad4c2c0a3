package perftest

import (
	"errors"
	"fmt"
	"runtime"
	"time"
)

// syncPlan says which exchanges a program makes on the control connection around its runs. They must be
// exactly those of perftest.
type syncPlan struct {
	// For each size, in this order: a barrier before the run, a barrier after it, an exchange of the results,
	// and a barrier after that.
	before, after, figures, afterFigures bool

	// Once, after all sizes: the client sends its last row to a passive server, and both pass a closing barrier.
	sendsLastRow, closes bool
}

func (s *Settings) syncPlan() syncPlan {
	switch {
	case s.Latency:
		return syncPlan{before: s.usesReceives(), closes: s.Verb != Write}
	case s.usesReceives():
		return syncPlan{
			before: true, after: s.All && s.Immediate, figures: s.Bidirectional && !s.timed(),
			afterFigures: s.All && !s.Immediate, closes: true,
		}
	case s.Bidirectional:
		return syncPlan{before: !s.Infinite, after: s.All, figures: true, closes: true}
	}
	return syncPlan{sendsLastRow: true, closes: true}
}

// measure runs every size on the connected QPs, and makes the closing exchanges.
func (x *session) measure() error {
	plan := x.syncPlan()
	if x.sends() || x.receives() || plan.sendsLastRow {
		x.report.heading()
	}
	var last row
	for _, size := range x.sizes() {
		if !x.sends() && !x.receives() {
			break
		}
		var err error
		last, err = x.measureSize(plan, size)
		if err != nil {
			return x.ignoreEndOfInfiniteRun(err)
		}
	}
	if plan.sendsLastRow {
		if err := x.sendLastRow(last); err != nil {
			return x.ignoreEndOfInfiniteRun(err)
		}
	}
	if plan.closes {
		if err := x.barrier(step{what: "word of the end", busy: x.peerBusy(), last: true}); err != nil {
			return err
		}
		if x.CM {
			x.cm.disconnect() // perftest's client waits for the disconnect event.
		}
	}
	x.control.leave()
	return nil
}

// ignoreEndOfInfiniteRun returns err, unless it says that the peer has gone during --run_infinitely, which is
// how such a run ends.
func (x *session) ignoreEndOfInfiniteRun(err error) error {
	if x.Infinite && errors.Is(err, errGone) {
		x.report.note("The peer has ended the run.")
		return nil
	}
	return err
}

// peerBusy returns how long the peer may still be busy with a size that this end has finished.
func (x *session) peerBusy() time.Duration {
	switch {
	case x.Bidirectional || !x.sends() && !x.receives():
		return forever
	case x.sends() || x.Iterations > 20000:
		return 0
	}
	// After its run, perftest's sender searches all pairs of messages for the peak, which takes quadratic time.
	n := time.Duration(x.Iterations) * time.Duration(x.Pairs)
	return 10 * n * n
}

func (x *session) measureSize(plan syncPlan, size int) (r row, err error) {
	// Everything slow is done before the barrier, because the peer starts its clock right after it.
	for _, g := range x.groups {
		g.prepare(size, x.agreed, x.inline)
	}
	var gaps *timings
	if x.Latency {
		gaps = newTimings(x.Settings)
	}
	runtime.GC()
	if plan.before {
		start := step{what: "word to start"}
		if size != x.sizes()[0] {
			start.busy = x.peerBusy()
		}
		if err := x.barrier(start); err != nil {
			return r, err
		}
	}
	done := step{what: "word that a size is done", busy: x.peerBusy()}
	r, err = x.run(size, gaps)
	if err == nil && plan.after {
		err = x.barrier(done)
	}
	if err == nil && plan.figures {
		err = x.addPeer(&r)
	}
	// The row of a failed run is not shown. Nor is that of an interrupted run that lacks the peer's half.
	r.interrupted = errors.Is(err, ErrInterrupted)
	if err == nil || r.interrupted && r.iterations > 0 && !plan.figures {
		x.show(r)
	}
	if err == nil && plan.afterFigures {
		err = x.barrier(done)
	}
	return r, err
}

func (x *session) run(size int, gaps *timings) (r row, err error) {
	m := &monitor{Settings: x.Settings, control: x.control, maxStall: x.stallTimeout(size)}
	if x.Infinite {
		defer x.showInBackground(m, size)()
	}
	if x.Latency {
		r, err = runLatency(m, x.groups[0], &x.memory, gaps)
	} else {
		r, err = runBandwidth(m, x.groups)
	}
	x.loopFailed = err != nil
	if err == nil && r.iterations == 0 {
		err = fmt.Errorf("no message of %d bytes completed in the time that counts", size)
	}
	r.size = size
	return r, err
}

// showInBackground prints the rows of --run_infinitely from another goroutine, so that printing does not hold
// up the measuring thread.
func (x *session) showInBackground(m *monitor, size int) (stop func()) {
	rows, shown := make(chan row, 64), make(chan struct{})
	m.emit = func(r row) { rows <- r }
	go func() {
		defer close(shown)
		for r := range rows {
			r.size = size
			x.show(r)
		}
	}()
	return func() {
		close(rows)
		<-shown
	}
}

func (x *session) show(r row) {
	x.report.add(r)
	if x.floorErr == nil && x.sends() && !r.interrupted {
		x.floorErr = x.missedFloor(r)
	}
}

func (x *session) addPeer(r *row) error {
	theirs, err := exchangeFigures(x.control, forever, x.figures(*r))
	if err != nil {
		return err
	}
	other, err := theirs.row(r.size)
	if err != nil {
		return fmt.Errorf("%w; or it was not given -b", err)
	}
	r.add(other)
	return nil
}

// sendLastRow gives the client's last row to a passive server, which measures nothing itself, and shows it there.
func (x *session) sendLastRow(last row) error {
	if err := x.barrier(step{what: "word that the run is done", busy: x.peerBusy()}); err != nil {
		return err
	}
	theirs, err := exchangeFigures(x.control, 0, x.figures(last))
	sameLength := x.timed() || theirs.iterations == uint64(last.iterations)
	if err == nil && x.client() && theirs.size == uint64(last.size) && theirs.mpps > 0 && sameLength {
		// A passive perftest server sends arbitrary values. Values that match this run mean that it has measured too.
		err = mismatch([]string{differs("-b", "off", "on")})
	}
	if err != nil || x.client() {
		return err
	}
	// The row has the client's size, which is the one that was measured. A size that differs from the server's
	// gets only a note, since the run has succeeded with it.
	r, err := theirs.row(int(min(theirs.size, MaxSize)))
	if err != nil {
		return err
	}
	x.show(r)
	if r.size != x.Size {
		x.report.note(otherSize(x.Size, r.size).Error())
	}
	return nil
}
