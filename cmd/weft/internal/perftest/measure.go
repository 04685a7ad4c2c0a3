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
	if x.measures() || plan.sendsLastRow {
		x.report.heading()
	}
	var last row
	for _, size := range x.sizes() {
		if !x.measures() {
			break
		}
		var err error
		last, err = x.measureSize(plan, size)
		if err != nil {
			return x.ignoreEndOfInfiniteRun(err)
		}
	}
	if x.measures() {
		x.noteCounters() // Once the peer has left, requests that are still under way would add to them.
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
	case x.Bidirectional || !x.measures():
		return forever
	case x.sends() || x.Iterations > 20000:
		return 0
	}
	// After its run, perftest's sender searches all pairs of messages for the peak, which takes quadratic time.
	n := time.Duration(x.Iterations) * time.Duration(x.Pairs)
	return 10 * n * n
}

func (x *session) measureSize(plan syncPlan, size int) (r row, err error) {
	if x.WarmUp && x.sends() {
		if err := x.warmUp(size); err != nil {
			return r, err
		}
	}
	// Everything slow is done before the barrier, because the peer starts its clock right after it.
	for _, g := range x.groups {
		g.prepare(size, x.agreed, x.inline)
	}
	var gaps *timings
	if x.Latency {
		gaps = newTimings(x.Settings)
	}
	runtime.GC()
	var turns clientTurns
	if plan.before {
		turns.toStart = x.clientsTurn()
		start := step{what: "word to start"}
		if size != x.sizes()[0] {
			start.busy = x.peerBusy()
		} else if !x.usesReceives() {
			start.busy = x.otherDirectionBusy()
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
		err = x.addPeer(&r, turns)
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

// warmUp fills each send queue once, and waits for the completions.
func (x *session) warmUp(size int) error {
	brief := *x.Settings
	brief.Iterations, brief.Duration, brief.Margin = int64(x.TxDepth/x.PostList*x.PostList), 0, 0
	brief.Infinite, brief.RateLimit = false, 0
	for _, g := range x.groups {
		g.Settings = &brief
		g.prepare(size, x.agreed, x.inline)
	}
	_, err := runBandwidth(&monitor{Settings: &brief, control: x.control, maxStall: x.stallTimeout(size)}, x.groups)
	for _, g := range x.groups {
		g.Settings = x.Settings
	}
	return err
}

// firstPortShare returns the share of the run's messages that the first port has carried.
func (x *session) firstPortShare() float64 {
	var first, all int64
	for i, q := range x.qps {
		all += q.done + q.received
		if x.portOf(i) == &x.port {
			first += q.done + q.received
		}
	}
	return float64(first) / float64(max(all, 1))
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
	r.size, r.firstPort = x.groups[0].size, x.firstPortShare()
	if r.size != size {
		x.report.note(otherSize(size, r.size).Error() + ", and the row has the peer's.")
	}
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
	r.missed = x.floors.judge(r)
	x.report.add(r)
}
