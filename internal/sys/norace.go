//go:build !race

package sys

// Race reports whether the race detector is on.
const Race = false

// RaceSync does nothing without the race detector.
func RaceSync() {}

// RaceFence does nothing without the race detector.
func RaceFence() {}
