//go:build !amd64 || portable || race

package mem

import "sync/atomic"

// These are the fallbacks for cpu_amd64.go. Race builds use them too, since the detector cannot see into
// assembly.

func copyLong(dst, src, _, _ []byte, _ bool) { copy(dst, src) }

func prefetchPair(_, _ *byte) {}

func storeFence() {}

// PrefetchWrite would prefetch a slot for writing. Here it does nothing.
func PrefetchWrite(*Slot) {}

func prefetchAddress(uintptr) {}

// PrefetchWrite4 is PrefetchWrite for a line and the three after it.
func PrefetchWrite4(*Slot) {}

// Set stores the flag.
func (f *Flag) Set(v uint32) { atomic.StoreUint32(&f.v, v) }
