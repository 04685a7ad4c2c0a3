package mem

import "unsafe"

const (
	// vectorFrom is the size from which the assembly loops beat copy.
	vectorFrom = 8 << 10

	// In a Chain they do from shortFrom. Below chainBelow, a piece is too short
	// for the processor to learn where it goes, and is fetched during the one before.
	shortFrom  = 512
	chainBelow = 16 << 10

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
	copyLong(dst[:len(src)], src, nil, nil, false)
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

// UseNonTemporal reports whether a transfer of this size is better made by a Chain that is Uncached.
func UseNonTemporal(size int) bool { return size >= streamFrom }

// Chain makes a series of copies, each two steps late. While it makes one it
// fetches the next, and has the processor look up the pages of the one after.
// For scattered pages that doubles the speed.
type Chain struct {
	// NonTemporal stores bypass the cache, where the processor has them. Finish orders them before any later store.
	NonTemporal bool

	dst, src         []byte
	nextDst, nextSrc []byte
}

// Add has src copied to dst, by the time of Finish. They are equally long.
func (c *Chain) Add(dst, src []byte) {
	if len(c.src) < shortFrom {
		copy(c.dst, c.src)
	} else {
		if len(src) > 0 {
			touch(&dst[0], &src[0])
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
