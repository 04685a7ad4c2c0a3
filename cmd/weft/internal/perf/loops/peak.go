package loops

import (
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// A span that can be the peak is at least this long, and has at least this many windows of messages. In a shorter
// one, a burst of completions could show a rate that the path cannot carry.
const (
	peakSpan    = 100 * time.Millisecond
	peakWindows = 8
)

// peakMeter cuts a run into spans, and keeps the rate of the fastest. The first span does not count: in it the
// window and the path's buffers fill, so messages are posted faster than they leave.
type peakMeter struct {
	shortest    time.Duration // A span is at least this long.
	outstanding int64         // This many messages fill the windows of all threads.

	began    time.Duration // The current span began at this time, or is the first if it is zero.
	messages int64         // This many had been counted by then.
	best     float64       // This is in messages a second.
}

// newPeakMeter returns the meter for a plan whose threads run on that many cores. A thread counts its messages
// only at its checkpoints, so threads that take turns on a core can count several turns' work at once, and need
// longer spans.
func newPeakMeter(p perf.Plan, cores int) peakMeter {
	turns := (p.Threads + cores - 1) / cores
	return peakMeter{
		shortest: time.Duration(turns) * peakSpan, outstanding: int64(p.Window*p.Threads) * p.Spec.Messages(),
	}
}

// note records the totals since the run began.
func (p *peakMeter) note(elapsed time.Duration, messages int64) {
	span, count := elapsed-p.began, messages-p.messages
	switch first := p.began == 0; {
	case span < p.shortest, first && count <= p.outstanding:
		return
	case first:
	case count < peakWindows*p.outstanding:
		return
	default:
		p.best = max(p.best, float64(count)/span.Seconds())
	}
	p.began, p.messages = elapsed, messages
}

// addTo gives r its peak, which is its mean if no span was faster.
func (p *peakMeter) addTo(r *results.Result) {
	if r.Rate != nil {
		r.PeakRate = new(max(p.best, *r.Rate))
		r.PeakBandwidth = new(*r.Bandwidth * (*r.PeakRate / *r.Rate))
	}
}
