// Package cycles reads the processor's cycle counter: the TSC on amd64, and the generic timer on arm64.
package cycles

import "time"

// Frequency times the counter for 50 ms, and returns its cycles per second. It is 0 on other processors.
func Frequency() float64 {
	from, began := sample()
	time.Sleep(50 * time.Millisecond)
	to, ended := sample()
	return float64(to-from) / ended.Sub(began).Seconds()
}

// sample reads the counter and the clock together. It keeps the closest of several tries, since the thread may be
// preempted between the two.
func sample() (count uint64, at time.Time) {
	closest := ^uint64(0)
	for range 8 {
		before := read()
		now := time.Now()
		if gap := read() - before; gap < closest {
			closest, count, at = gap, before, now
		}
	}
	return count, at
}
