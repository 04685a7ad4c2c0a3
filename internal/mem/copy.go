package mem

import "unsafe"

const (
	// vectorFrom is the size from which the assembly loops beat copy.
	vectorFrom = 8 << 10

	// In a Chain, the assembly loops beat copy from shortFrom. A piece below chainBelow is too short for the
	// hardware prefetcher to learn its addresses, so it is prefetched during the piece before it.
	shortFrom  = 512
	chainBelow = 16 << 10

	// nonTemporalFrom is the size from which writing a destination through the cache would only evict everything
	// else.
	nonTemporalFrom = 16 << 20
)

// Copy copies src to dst, which is at least as long and does not overlap it.
func Copy(dst, src []byte) {
	if len(src) < vectorFrom {
		copy(dst, src)
		return
	}
	copyLong(dst[:len(src)], src, nil, nil, false)
}

// IsWords reports whether n is a size for CopyWords.
func IsWords(n int) bool { return uint(n-8) <= 8 }

// CopyWords copies n bytes, from 8 to 16, inline. A call of memmove would cost several times as much as such a
// copy. It checks nothing: both sides must hold n bytes.
func CopyWords(dst, src *byte, n int) {
	d, s := unsafe.Pointer(dst), unsafe.Pointer(src)
	*(*[8]byte)(d) = *(*[8]byte)(s)
	*(*[8]byte)(unsafe.Add(d, n-8)) = *(*[8]byte)(unsafe.Add(s, n-8))
}

// UseNonTemporal reports whether a transfer of this size is better made by a Chain with NonTemporal set.
func UseNonTemporal(size int) bool { return size >= nonTemporalFrom }

// Chain is a pipeline for a series of copies, each of which it makes two calls of Add later. While it makes one
// copy it prefetches the next, and loads the TLB entries for the one after that. For scattered pages that
// doubles the speed.
type Chain struct {
	// NonTemporal selects stores that bypass the cache, where the processor has them. Finish orders them before
	// any later store.
	NonTemporal bool

	dst, src         []byte
	nextDst, nextSrc []byte
}

// Add queues a copy of src to dst, which is complete when Finish returns. They must be equally long.
func (c *Chain) Add(dst, src []byte) {
	if len(c.src) < shortFrom {
		copy(c.dst, c.src)
	} else {
		if len(src) > 0 {
			prefetchPair(&dst[0], &src[0])
		}
		copyLong(c.dst, c.src, c.nextDst, c.nextSrc, c.NonTemporal)
	}
	c.dst, c.src, c.nextDst, c.nextSrc = c.nextDst, c.nextSrc, dst, src
}

// Finish makes the last copies.
func (c *Chain) Finish() {
	c.Add(nil, nil)
	c.Add(nil, nil)
	if c.NonTemporal {
		storeFence()
	}
}
