package mem

import (
	"sync/atomic"
	"unsafe"
)

// LineSize is the size of a cache line.
const LineSize = 64

// Line is a cache line of memory that another process also uses. Head
// publishes the other fields: store it last, load it first.
type Line struct {
	Head atomic.Uint64
	A, B uint64
	Rest [LineSize - 24]byte
}

// Lines views a mapping as cache lines. p must start on a line.
func Lines(p []byte) []Line {
	return unsafe.Slice((*Line)(unsafe.Pointer(unsafe.SliceData(p))), len(p)/LineSize)
}

// Flag publishes earlier writes to goroutines that hold no lock. Calls of Set
// must not overlap, and later loads may pass one.
type Flag struct{ v uint32 }

// Load returns the value last set.
func (f *Flag) Load() uint32 { return atomic.LoadUint32(&f.v) }
