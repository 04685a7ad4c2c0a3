//go:build race

package sys

import "sync/atomic"

// Race reports whether the race detector is on.
const Race = true

var traffic atomic.Uint32

// RaceSync tells the race detector that data leaves or arrives. The detector cannot see through a mapping or a
// raw system call, and would report false races in programs that order their goroutines by messages.
func RaceSync() { traffic.Add(1) }

// RaceFence follows an atomic store to mapped memory that a later load must not pass. The race detector
// replaces sync/atomic, and outside Go's own memory its stores have no barrier.
func RaceFence() {
	var word atomic.Uint32
	word.Add(1)
}
