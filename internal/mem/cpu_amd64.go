//go:build !portable && !race

package mem

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

// blockSize is what one turn of the assembly loops moves.
const blockSize = 128

func copyLong(dst, src []byte, uncached bool) {
	if !cpu.X86.HasAVX2 {
		copy(dst, src)
		return
	}
	head := int(-uintptr(unsafe.Pointer(&dst[0])) & (LineSize - 1))
	body := (len(src) - head) &^ (blockSize - 1)
	copy(dst[:head], src)
	if uncached {
		streamBlocks(&dst[head], &src[head], body)
	} else {
		copyBlocks(&dst[head], &src[head], body)
	}
	copy(dst[head+body:], src[head+body:])
}

// copyBlocks and streamBlocks need dst on a line, and n a positive multiple of
// blockSize.
//
//go:noescape
func copyBlocks(dst, src *byte, n int)

//go:noescape
func streamBlocks(dst, src *byte, n int)

// Pause tells the processor that the caller is spinning.
func Pause()

// PrefetchWrite starts to take l away from other cores' caches.
//
//go:noescape
func PrefetchWrite(l *Line)

// PrefetchWrite4 is PrefetchWrite for l and the three lines after it.
//
//go:noescape
func PrefetchWrite4(l *Line)

// Set stores the flag. On amd64 every store is ordered after earlier ones, and
// the compiler keeps that order, so this spares the locked instruction of an
// atomic store.
func (f *Flag) Set(v uint32) { f.v = v }
