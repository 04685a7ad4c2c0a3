package perftest

import "time"

// maxStarts bounds a peak's memory. A start that finds no room is left out.
const maxStarts = 256

// peak finds the best rate over any span from a post to a later completion, in constant
// time for each.
//
// A start can win only from the lower convex hull of the posts over time, and once a
// later one beats it at the best rate so far, it does at every better rate.
type peak struct {
	rate   float64 // messages in a second
	starts []moment
}

// moment is a count at a time.
type moment struct {
	at    time.Duration
	count int64
}

func (from moment) rateTo(to moment) float64 {
	return float64(to.count-from.count) / (to.at - from.at).Seconds()
}

// start notes that at most m.count messages had been posted.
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

// end notes that at least m.count had completed.
func (p *peak) end(m moment) {
	for len(p.starts) > 0 && p.starts[0].at < m.at {
		p.rate = max(p.rate, p.starts[0].rateTo(m))
		if len(p.starts) == 1 || p.starts[0].rateTo(p.starts[1]) > p.rate {
			return
		}
		p.starts = p.starts[:copy(p.starts, p.starts[1:])]
	}
}
