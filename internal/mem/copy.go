package mem

import "unsafe"

const (
	// vectorFrom is the size from which the assembly loops beat copy.
	vectorFrom = 8 << 10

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

// IsWords reports whether n is a size for CopyWords.
func IsWords(n int) bool { return uint(n-8) <= 8 }

// CopyWords copies n bytes, from 8 to 16, without the call that would cost such
// a copy several times over. It checks nothing: both sides must hold n bytes.
func CopyWords(dst, src *byte, n int) {
	d, s := unsafe.Pointer(dst), unsafe.Pointer(src)
	*(*[8]byte)(d) = *(*[8]byte)(s)
	*(*[8]byte)(unsafe.Add(d, n-8)) = *(*[8]byte)(unsafe.Add(s, n-8))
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

// Streams reports whether a transfer of this size is better made with CopyUncached.
func Streams(size int) bool { return size >= streamFrom }
