package perftest

import (
	"slices"
	"time"
)

// This file exchanges rows with the peer, and notes where they show that its flags differ.

// otherDirectionBusy returns how long the peer may be busy with a run that this end does not know of. perftest
// does not say whether it has -b, and with one-sided operations it runs though only one end has.
func (x *session) otherDirectionBusy() time.Duration {
	if x.agreed.peerIsWeft {
		return 0
	}
	return forever
}

// clockTiming is a little less than the time that perftest spends timing its processor, after each run.
const clockTiming = 200 * time.Millisecond

// clientTurns holds how long a client took to send its word to start, and then its figures.
type clientTurns struct{ toStart, toFigures time.Duration }

// ranFirst reports whether a perftest client had finished before its word to start. One without -b sends the same
// messages as one with it, but runs before that word. So its first turn is the longer, and its second is too short
// to hold the run that it reports.
func (t clientTurns) ranFirst(f figures) bool {
	const clockError = 0.1
	run := (1 - clockError) * float64(f.iterations) / (f.mpps * 1e6)
	return t.toStart > t.toFigures && (t.toFigures < clockTiming || (t.toFigures-clockTiming).Seconds() < run)
}

// clientsTurn returns how long the client takes over its next message, if it may lack this server's -b, and else 0.
func (x *session) clientsTurn() time.Duration {
	if x.client() || x.agreed.peerIsWeft || !x.Bidirectional || x.usesReceives() || x.All {
		return 0
	}
	return x.control.clientsTurn()
}

// addPeer exchanges the two directions' figures, and makes r their total if both ran at once.
func (x *session) addPeer(r *row, turns clientTurns) error {
	turns.toFigures = x.clientsTurn()
	theirs, err := exchangeFigures(x.control, forever, x.figuresForPeer(*r))
	if err != nil {
		return err
	}
	gigabits, measured := theirs.unit()
	passive := theirs.size != uint64(r.size) && !measured // A passive perftest server sends arbitrary values.
	if passive || turns.ranFirst(theirs) {
		x.report.note("The peer was not given -b, so the row is of this end's direction alone.")
		return nil
	}
	other, err := theirs.row(int(theirs.size))
	if err != nil {
		return err
	}
	if other.size != r.size {
		x.report.note(otherSize(r.size, other.size).Error() + ", and the row adds both.")
	}
	first := r.size == x.sizes()[0]
	if first && !x.timed() && other.iterations != r.iterations {
		x.report.note("The peer has another length (-n, -D), so the row adds directions that ran together only in part.")
	}
	if first && measured && !x.agreed.negotiated && gigabits != x.Gigabits {
		x.report.note("Only one end has --report_gbits. The rows here are right, and the peer's add two units.")
	}
	r.add(other)
	return nil
}

// figuresForPeer returns a row's figures, in the peer's unit if that is known, since perftest does not convert them.
func (x *session) figuresForPeer(r row) figures {
	s := *x.Settings
	if x.agreed.negotiated {
		s.Gigabits = x.agreed.peerGigabits
	}
	return s.figures(r)
}

// sendLastRow gives the requester's last row to a passive end, which measures nothing itself, and shows it there.
func (x *session) sendLastRow(last row) error {
	if err := x.barrier(step{what: "word that the run is done", busy: x.peerBusy()}); err != nil {
		return err
	}
	theirs, err := exchangeFigures(x.control, x.otherDirectionBusy(), x.figuresForPeer(last))
	sameLength := x.timed() || theirs.iterations == uint64(last.iterations)
	if err == nil && x.requester() && theirs.size == uint64(last.size) && theirs.mpps > 0 && sameLength {
		// A passive perftest server sends arbitrary values. Values that match this run mean that it has measured too.
		x.report.note("Only the peer has -b. It has sent after this end, so its row adds two runs that did not overlap.")
	}
	if err != nil || x.requester() {
		return err
	}
	// The row has the requester's size, which is the one that was measured. A size that differs from this end's
	// gets only a note, since the run has succeeded with it.
	r, err := theirs.row(int(min(theirs.size, MaxSize)))
	if err != nil {
		return err
	}
	x.show(r)
	if r.size != slices.Max(x.sizes()) {
		x.report.note(otherSize(x.Size, r.size).Error())
	}
	return nil
}
