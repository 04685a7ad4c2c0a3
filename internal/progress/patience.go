package progress

import (
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// This file saves CPU time in a long copy, such as that of a file. Its two ends never run at the same speed,
// so the faster would spin away the difference, and megabytes of buffers hide the delay of a wake-up.

// patientSpin is the longest idle spin for a Patient operation. It bridges the gaps between the frames of a peer
// that keeps up, and costs less than a wake-up.
const patientSpin = 10 * time.Microsecond

// beginPatience counts a goroutine whose operation is Patient, until endPatience.
func (w *Waiter) beginPatience() {
	w.patient = true
	w.driver.patient.Add(1)
}

func (w *Waiter) endPatience() {
	w.patient = false
	w.driver.patient.Add(-1)
}

// nobodyHurries reports whether the node has no transfer under way, and no sleeper that is not patient.
func (d *Driver) nobodyHurries() bool {
	return d.parked.Load() <= d.patient.Load() && d.transfers.Load() == 0
}

// spinsForPatient reports whether only patient goroutines gain from p's spin.
func (p *poller) spinsForPatient() bool {
	if p.self != nil {
		return p.patient
	}
	return p.driver.patient.Load() > 0 && p.driver.nobodyHurries()
}

// ExpectReader says that the stream's reader will be back when it has disposed of some bytes. The Driver's own
// goroutines then leave the link to it for up to a tick. What they took in meanwhile would be copied twice more.
func (m *Member) ExpectReader() {
	if !m.retired && !m.conn.Holding() {
		m.heat()
		m.readerDue.Store(int64(sys.Now() + tick))
	}
}

// leavesToReader reports whether ExpectReader keeps p from polling and arming m.
func (p *poller) leavesToReader(m *Member) bool {
	if p.self != nil {
		return false
	}
	due := time.Duration(m.readerDue.Load())
	return due != 0 && sys.Now() < due && p.driver.nobodyHurries()
}

// forgetReader undoes ExpectReader.
func (m *Member) forgetReader() {
	if m.readerDue.Load() != 0 {
		m.readerDue.Store(0)
	}
}
