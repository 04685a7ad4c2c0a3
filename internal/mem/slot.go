package mem

import (
	"sync/atomic"
	"unsafe"
)

// LineSize is the size of a cache line.
const LineSize = 64

// Slot is a cache line of memory that another process also uses. Head
// publishes the other fields: store it last, load it first.
type Slot struct {
	Head atomic.Uint64
	A, B uint64
	Rest [LineSize - 24]byte
}

// Slots views a mapping as Slots. p must start on a cache line.
func Slots(p []byte) []Slot {
	return unsafe.Slice((*Slot)(unsafe.Pointer(unsafe.SliceData(p))), len(p)/LineSize)
}

// Flag publishes earlier writes to goroutines that hold no lock. Set is a release store: calls of it must not
// overlap, and later loads may be reordered before it.
type Flag struct{ v uint32 }

// Load returns the value last set.
func (f *Flag) Load() uint32 { return atomic.LoadUint32(&f.v) }

// Hint remembers an address that is worth fetching for a write. It may outlive
// the memory, and is safe for concurrent use.
type Hint struct{ at atomic.Uintptr }

// Note remembers the start of p.
func (h *Hint) Note(p []byte) {
	if at := AddressOf(p); h.at.Load() != at {
		h.at.Store(at)
	}
}

// Prefetch is PrefetchWrite for the address last noted.
func (h *Hint) Prefetch() {
	if at := h.at.Load(); at != 0 {
		prefetchAddress(at)
	}
}

// AddressOf returns where p starts.
func AddressOf(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

// LineOffset returns how far into a cache line p starts.
func LineOffset(p []byte) int { return int(AddressOf(p) % LineSize) }
