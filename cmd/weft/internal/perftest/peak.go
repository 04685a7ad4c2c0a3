package perftest

import "time"

// maxStarts bounds a peak's memory. A start that finds no room is left out.
const maxStarts = 256

// peak finds the best rate over any span from a post to a later completion, in amortized constant time for
// each post and completion.
//
// The best span can start only on the lower convex hull of the count of posts over time, so only that hull is
// kept. Once a later start beats an earlier one at the best rate so far, it does so at every higher rate, and
// the earlier one is dropped.
type peak struct {
	rate   float64 // The best rate so far, in messages per second.
	starts []moment
}

// moment is a count of messages at a point in time.
type moment struct {
	at    time.Duration
	count int64
}

func (from moment) rateTo(to moment) float64 {
	return float64(to.count-from.count) / (to.at - from.at).Seconds()
}

// start records that at most m.count messages had been posted at m.at.
func (p *peak) start(m moment) {
	n := len(p.starts)
	if n > 0 && m.at <= p.starts[n-1].at {
		return
	}
	for n > 1 && p.starts[n-2].rateTo(p.starts[n-1]) >= p.starts[n-1].rateTo(m) {
		n--
	}
	p.starts = p.starts[:n]
	if n < maxStarts {
		p.starts = append(p.starts, m)
	}
}

// end records that at least m.count messages had completed at m.at.
func (p *peak) end(m moment) {
	for len(p.starts) > 0 && p.starts[0].at < m.at {
		p.rate = max(p.rate, p.starts[0].rateTo(m))
		if len(p.starts) == 1 || p.starts[0].rateTo(p.starts[1]) > p.rate {
			return
		}
		p.starts = p.starts[:copy(p.starts, p.starts[1:])]
	}
}
