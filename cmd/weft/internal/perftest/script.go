package perftest

import (
	"errors"
	"fmt"
	"runtime"
	"time"
)

// script says which exchanges a program makes around its runs. They are perftest's, to the letter.
type script struct {
	// For each size, in this order around its run.
	before, after, figures, afterFigures bool

	// Once, after all sizes: the client tells a passive server its last row, and both close.
	tells, closes bool
}

func (s *Settings) script() script {
	switch {
	case s.Latency:
		return script{before: s.consumes(), closes: s.Verb != Write}
	case s.consumes():
		return script{
			before: true, after: s.All && s.Immediate, figures: s.Bidirectional && !s.timed(), afterFigures: s.All && !s.Immediate,
			closes: true,
		}
	case s.Bidirectional:
		return script{before: !s.Infinite, after: s.All, figures: true, closes: true}
	}
	return script{tells: true, closes: true}
}

// measure takes the run from its connected QPs to its end.
func (x *session) measure() error {
	script := x.script()
	if x.sends() || x.receives() || script.tells {
		x.report.heading()
	}
	var last row
	for _, size := range x.sizes() {
		if !x.sends() && !x.receives() {
			break
		}
		var err error
		last, err = x.measureSize(script, size)
		if err != nil {
			return x.endless(err)
		}
	}
	if script.tells {
		if err := x.tell(last); err != nil {
			return x.endless(err)
		}
	}
	if script.closes {
		if err := x.barrier(step{what: "word of the end", busy: x.peerBusy(), last: true}); err != nil {
			return err
		}
		if x.CM {
			x.manager.disconnect() // perftest's client waits for it
		}
	}
	x.control.leave()
	return nil
}

// endless drops the error with which the peer ends a run that has no end of its own.
func (x *session) endless(err error) error {
	if x.Infinite && errors.Is(err, errGone) {
		x.report.note("The peer has ended the run.")
		return nil
	}
	return err
}

// peerBusy is how long the peer can be busy with a size that this end has finished.
func (x *session) peerBusy() time.Duration {
	switch {
	case x.Bidirectional || !x.sends() && !x.receives():
		return forEver
	case x.sends() || x.Iterations > 20000:
		return 0
	}
	// perftest's sender then looks for its peak, among all pairs of messages.
	n := time.Duration(x.Iterations) * time.Duration(x.Pairs)
	return 10 * n * n
}

func (x *session) measureSize(script script, size int) (r row, err error) {
	// Once the peer has the word, it is being timed.
	for _, l := range x.lanes {
		l.prepare(size, x.terms, x.inline)
	}
	var gaps *timings
	if x.Latency {
		gaps = newTimings(x.Settings)
	}
	runtime.GC()
	if script.before {
		if err := x.barrier(step{what: "word to start", busy: x.peerBusy() * time.Duration(flag(size != x.sizes()[0]))}); err != nil {
			return r, err
		}
	}
	done := step{what: "word that a size is done", busy: x.peerBusy()}
	r, err = x.run(size, gaps)
	if err == nil && script.after {
		err = x.barrier(done)
	}
	if err == nil && script.figures {
		err = x.addPeer(&r)
	}
	// Half of a total would mislead, and so would the row of a run that failed.
	r.interrupted = errors.Is(err, ErrInterrupted)
	if err == nil || r.interrupted && r.iterations > 0 && !script.figures {
		x.show(r)
	}
	if err == nil && script.afterFigures {
		err = x.barrier(done)
	}
	return r, err
}

func (x *session) run(size int, gaps *timings) (r row, err error) {
	m := &monitor{Settings: x.Settings, control: x.control, patience: x.patience(size)}
	if x.Infinite {
		defer x.showMeanwhile(m, size)()
	}
	if x.Latency {
		r, err = runTurns(m, x.lanes[0], &x.memory, gaps)
	} else {
		r, err = runStream(m, x.lanes)
	}
	x.looping = err != nil
	if err == nil && r.iterations == 0 {
		err = fmt.Errorf("no message of %d bytes completed in the time that counts", size)
	}
	r.size = size
	return r, err
}

// showMeanwhile shows a run's rows without holding up its thread.
func (x *session) showMeanwhile(m *monitor, size int) (stop func()) {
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
	if x.missed == nil && x.sends() && !r.interrupted {
		x.missed = x.missedFloor(r)
	}
}

func (x *session) addPeer(r *row) error {
	theirs, err := exchangeFigures(x.control, forEver, x.figures(*r))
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

// tell gives a passive server the client's last row.
func (x *session) tell(last row) error {
	if err := x.barrier(step{what: "word that the run is done", busy: x.peerBusy()}); err != nil {
		return err
	}
	theirs, err := exchangeFigures(x.control, 0, x.figures(last))
	if err == nil && x.client() && theirs.size == uint64(last.size) && theirs.mpps > 0 && (x.timed() || theirs.iterations == uint64(last.iterations)) {
		// What perftest's passive server sends is arbitrary, but not this.
		err = mismatch([]string{differs("-b", "off", "on")})
	}
	if err != nil || x.client() {
		return err
	}
	// The client's size is the one that was measured, and any fits that has not failed there.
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
