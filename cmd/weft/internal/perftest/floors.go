package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// floors checks the rows against -w and -y.
type floors struct {
	*Settings
	sweep  []row    // With -a, the rows so far.
	missed []string // The misses of the first row that had any, or of the sweep.

	// This end's own flags had it measure, so its floors hold even if it has followed its client out of -b.
	meantToMeasure bool
}

// floor is one of the two limits.
type floor struct {
	least  float64
	figure func(row) float64
	format string // It takes the figure and the limit.
}

func (f *floors) both() [2]floor {
	unit := f.unit()
	return [...]floor{
		{f.MinBandwidth, func(r row) float64 { return f.figures(r).average },
			"the bandwidth is %.6g " + unit + ", below the limit (-w) of %g " + unit},
		{f.MinRate, func(r row) float64 { return f.figures(r).mpps },
			"the message rate is %.6g Mpps, below the limit (-y) of %g Mpps"},
	}
}

// misses returns a phrase if the row is below the floor.
func (f floor) misses(r row) []string {
	if got := f.figure(r); got < f.least {
		return []string{fmt.Sprintf(f.format, got, f.least)}
	}
	return nil
}

// judge returns the floors that a row has missed. The rows of a sweep are left for judgeSweep. An end
// that only shows its peer's last row has not seen the sweep, so it cannot judge it.
func (f *floors) judge(r row) (missed []string) {
	switch {
	case r.interrupted, f.All && !f.measures():
	case f.All:
		f.sweep = append(f.sweep, r)
	default:
		for _, limit := range f.both() {
			missed = append(missed, limit.misses(r)...)
		}
		if f.missed == nil && missed != nil {
			f.record(r.size, strings.Join(missed, ", and "))
		}
	}
	return missed
}

func (f *floors) record(size int, miss string) {
	f.missed = append(f.missed, fmt.Sprintf("at %d bytes %s", size, miss))
}

// judgeSweep checks a sweep, unless failure has cut it short. As in perftest, a floor is met if any size meets it.
// So a miss is recorded with the best row.
func (x *session) judgeSweep(failure error) {
	f := &x.floors
	if failure != nil || len(f.sweep) == 0 {
		return
	}
	for _, limit := range f.both() {
		best := slices.MaxFunc(f.sweep, func(a, b row) int { return cmp.Compare(limit.figure(a), limit.figure(b)) })
		for _, miss := range limit.misses(best) {
			miss += ", and no size is faster"
			f.record(best.size, miss)
			x.report.storeMiss(best.size, miss)
		}
	}
}

// err returns the misses as an error. As in perftest, they do not fail an end that only shows its peer's row.
func (f *floors) err() error {
	if f.missed == nil || !f.measures() && !f.meantToMeasure {
		return nil
	}
	return errors.New(strings.Join(f.missed, "; "))
}
