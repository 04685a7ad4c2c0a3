package mem

const (
	// vectorFrom is the size from which the assembly loops beat copy.
	vectorFrom = 2048

	// streamFrom is the size of a destination that would only flush the cache
	// if it were written through it.
	streamFrom = 16 << 20
)

// Copy copies src to dst, which is at least as long and does not overlap it.
func Copy(dst, src []byte) {
	if len(src) < vectorFrom {
		copy(dst, src)
		return
	}
	copyLong(dst[:len(src)], src, false)
}

// CopyUncached is Copy with stores that bypass the cache where the processor
// has them. They are ordered before any later store.
func CopyUncached(dst, src []byte) {
	if len(src) < vectorFrom {
		copy(dst, src)
		return
	}
	copyLong(dst[:len(src)], src, true)
}
