package rig

import "testing"

// Allocations returns how many allocations each call of f makes in the steady state. The runtime counts those of
// all goroutines, and a connection sets some things up in the background, once. So this is the least of a few counts.
func Allocations(runs int, f func()) float64 {
	least := testing.AllocsPerRun(runs, f)
	for again := 0; again < 3 && least > 0; again++ {
		least = min(least, testing.AllocsPerRun(runs, f))
	}
	return least
}
