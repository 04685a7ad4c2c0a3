package mem

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// AtomicOp is what an Atomic does to its word. The values are on the wire.
type AtomicOp uint8

// The operations.
const (
	Add AtomicOp = iota + 1
	Swap
	CompareSwap
	And
	Or
	Xor
)

// Atomic is one operation on a word of 4 or 8 bytes.
type Atomic struct {
	Op             AtomicOp
	Size           uint8
	Value, Compare uint64
}

// Apply performs a on the aligned word at the start of p, and returns the word's old value. Every atomic
// operation that a CPU performs goes through Apply, which makes them atomic with one another.
func (a Atomic) Apply(p []byte) uint64 {
	if a.Size == 4 {
		w := (*atomic.Uint32)(unsafe.Pointer((*[4]byte)(p)))
		return uint64(apply(w, a.Op, uint32(a.Value), uint32(a.Compare)))
	}
	// The generic form calls through a dictionary, which costs as much as the operation.
	switch w := Word(p); {
	case a.Op == Add:
		return w.Add(a.Value) - a.Value
	case a.Op == Swap:
		return w.Swap(a.Value)
	case a.Op == CompareSwap && w.CompareAndSwap(a.Compare, a.Value):
		return a.Compare
	}
	return apply(Word(p), a.Op, a.Value, a.Compare)
}

type word[T uint32 | uint64] interface {
	Load() T
	Add(T) T
	Swap(T) T
	CompareAndSwap(from, to T) bool
	And(T) T
	Or(T) T
}

func apply[T uint32 | uint64, W word[T]](w W, op AtomicOp, value, compare T) T {
	switch op {
	case Add:
		return w.Add(value) - value
	case Swap:
		return w.Swap(value)
	case And:
		return w.And(value)
	case Or:
		return w.Or(value)
	case CompareSwap:
		for {
			if old := w.Load(); old != compare || w.CompareAndSwap(old, value) {
				return old
			}
		}
	default:
		for {
			if old := w.Load(); w.CompareAndSwap(old, old^value) {
				return old
			}
		}
	}
}

// Word views the first 8 bytes of p, which are aligned.
func Word(p []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer((*[8]byte)(p))) }

// Load atomically reads p, which is an aligned word of 4 or 8 bytes.
func Load(p []byte) uint64 {
	if len(p) == 4 {
		return uint64((*atomic.Uint32)(unsafe.Pointer((*[4]byte)(p))).Load())
	}
	return Word(p).Load()
}

// Aligned reports whether p starts at a multiple of size, a power of two.
func Aligned(p []byte, size int) bool {
	return AddressOf(p)&uintptr(size-1) == 0
}

// StoreWord copies src to the start of dst in one atomic store, if src is 4 or
// 8 bytes and dst is aligned for that. It reports whether it did.
func StoreWord(dst, src []byte) bool {
	switch {
	case len(src) == 8 && Aligned(dst, 8):
		var v uint64
		*(*[8]byte)(unsafe.Pointer(&v)) = [8]byte(src)
		Word(dst).Store(v)
	case len(src) == 4 && Aligned(dst, 4):
		var v uint32
		*(*[4]byte)(unsafe.Pointer(&v)) = [4]byte(src)
		(*atomic.Uint32)(unsafe.Pointer((*[4]byte)(dst))).Store(v)
	default:
		return false
	}
	return true
}

// LoadByte reads p[i] with an atomic load of its word, so the compiler cannot cache it or move later reads
// before it. p must be aligned to 8 bytes, and hold whole words.
func LoadByte(p []byte, i int) byte {
	var word [8]byte
	binary.NativeEndian.PutUint64(word[:], Word(p[i&^7:]).Load())
	return word[i&7]
}
