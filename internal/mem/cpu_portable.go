//go:build !amd64 || portable || race

package mem

import "sync/atomic"

// The race detector cannot see into assembly, so it gets these too.

func copyLong(dst, src, _, _ []byte, _ bool) { copy(dst, src) }

func touch(_, _ *byte) {}

func storeFence() {}

// Pause tells the processor that the caller is spinning.
func Pause() {}

// PrefetchWrite starts to take a line away from other cores' caches.
func PrefetchWrite(*Slot) {}

func prefetchAddress(uintptr) {}

// PrefetchWrite4 is PrefetchWrite for a line and the three after it.
func PrefetchWrite4(*Slot) {}

// Set stores the flag.
func (f *Flag) Set(v uint32) { atomic.StoreUint32(&f.v, v) }

// Clear stores 0, as Flag.Set would.
func (l *Latch) Clear() { atomic.StoreUint32(&l.Word, 0) }
