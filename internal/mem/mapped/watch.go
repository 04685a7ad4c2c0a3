package mapped

import (
	"math/bits"

	"github.com/weftcomm/weft/internal/sys"
)

// This file lets an owner sleep on words that its peers write through their mappings.
//
// The owner publishes a watch: a new number, and the range of the words that it waits on. A peer that writes in
// that range marks the words' buckets, and sends one wake-up for each number. The owner then publishes a new
// number, takes the marks, and looks only at the words of those buckets. So a wake-up need not look at every
// sleeper. Each side stores and then loads what the other stores, so one always sees the other.

const (
	// WordSize is the size of the largest word that can be waited on.
	WordSize = 8

	bucketBits = 12
	markWords  = 1 << bucketBits / 64

	// A write to more words than this marks the whole region.
	maxMarked = 16
)

// Bucket returns the bucket of the word at offset. It spreads words evenly, whatever their distance.
func Bucket(offset int) int {
	return int(uint64(offset/WordSize) * 0x9e3779b97f4a7c15 >> (64 - bucketBits))
}

// Watch asks peers to report their next write to the bytes from lo up to hi. The caller reads those bytes
// afterwards, or after a wake-up only those that TakeMarks names.
func (m *Memory) Watch(lo, hi int) {
	m.watches++
	m.header.lo.Store(uint64(lo))
	m.header.hi.Store(uint64(hi))
	m.header.watch.Store(m.watches)
	sys.RaceFence()
}

// Unwatch undoes Watch.
func (m *Memory) Unwatch() { m.header.watch.Store(0) }

// TakeMarks clears the marks of the peers' writes, and calls written for each bucket that had one. It reports
// whether any other word may have been written too.
func (m *Memory) TakeMarks(written func(bucket int)) (everywhere bool) {
	h := &m.header
	for i := range markWords {
		marks := h.marks(i)
		if marks.Load() == 0 {
			continue
		}
		for set := marks.Swap(0); set != 0; set &= set - 1 {
			written(64*i + bits.TrailingZeros64(set))
		}
	}
	return h.everywhere.Load() != 0 && h.everywhere.Swap(0) != 0
}

// Wakes reports whether the owner must be told of a write to the bytes from lo up to hi. It returns true only
// once for each Watch.
func (v *View) Wakes(lo, hi int) bool {
	sys.RaceFence()
	return v.header.watch.Load() != 0 && v.mark(uint64(lo), uint64(hi))
}

// mark is Wakes while the owner watches.
func (v *View) mark(lo, hi uint64) bool {
	h := &v.header
	lo, hi = max(lo, h.lo.Load()), min(hi, h.hi.Load())
	switch {
	case lo >= hi:
		return false
	case hi-lo > maxMarked*WordSize:
		h.everywhere.Store(1)
	default:
		for word := lo &^ (WordSize - 1); word < hi; word += WordSize {
			bucket := Bucket(int(word))
			h.marks(bucket / 64).Or(1 << (bucket % 64))
		}
	}
	sys.RaceFence()
	// The number is loaded again, since the owner may have published another and taken the marks before these.
	watch := h.watch.Load()
	return watch != 0 && v.reported.Swap(watch) != watch
}
