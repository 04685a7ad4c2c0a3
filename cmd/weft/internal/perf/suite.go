package perf

import (
	"time"

	"github.com/weftcomm/weft"
)

// CaseTime is how long each case of a sweep or the suite runs by default.
const CaseTime = 400 * time.Millisecond

// SuiteSizes returns the default suite's sizes.
func SuiteSizes() []int { return []int{8, 256, 4 << 10, 64 << 10, 1 << 20, 16 << 20} }

// Suite returns a ping-pong and a stream at each size, on each transport that
// can be used here. Their other settings are base's.
func Suite(base Case, sizes []int) ([]Case, error) {
	transports, err := weft.Transports(weft.Config{})
	if err != nil {
		return nil, err
	}
	var cases []Case
	for _, t := range transports {
		if t.Reason != "" {
			continue
		}
		for _, size := range sizes {
			for _, test := range []string{"tag_lat", "tag_bw"} {
				base.Transport, base.Size, base.Test = t.Name, size, test
				cases = append(cases, base)
			}
		}
	}
	return cases, nil
}

// Sweep returns the sizes that double from from while they are below to, and then to itself.
func Sweep(from, to int) []int {
	var sizes []int
	for n := from; n < to && n >= 0; n = max(2*n, 1) {
		sizes = append(sizes, n)
		if n > to/2 {
			break
		}
	}
	return append(sizes, to)
}
