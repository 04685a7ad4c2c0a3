//go:build !amd64 || portable || race

package mem

// The race detector cannot see into assembly, so it gets these too.

func copyLong(dst, src []byte, _ bool) { copy(dst, src) }

// Pause tells the processor that the caller is spinning.
func Pause() {}

// PrefetchWrite starts to take a line away from other cores' caches.
func PrefetchWrite(*Line) {}
