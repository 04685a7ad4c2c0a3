//go:build !portable && !race

package mem

import "golang.org/x/sys/cpu"

// blockSize is what one turn of the assembly loops moves.
const blockSize = 128

// ahead is how far a long copy fetches ahead of itself.
const ahead = 2048

// fastStrings says that REP MOVSB beats the loops. On AMD's Zen 5 it does by a fifth
// when another core has the lines. On Zen 3 and on Ice Lake it is no faster.
var fastStrings = cpu.X86.HasERMS && amdFamily() >= 0x1a

// amdFamily returns the family of an AMD processor, or 0 for another.
func amdFamily() uint32 {
	const amd = 'A' | 'u'<<8 | 't'<<16 | 'h'<<24
	if _, vendor := cpuid(0); vendor != amd {
		return 0
	}
	version, _ := cpuid(1)
	return version>>8&0xf + version>>20&0xff
}

func cpuid(leaf uint32) (ax, bx uint32)

//go:noescape
func moveString(dst, src *byte, n int)

// copyLong copies at least shortFrom bytes. While it does, it fetches the start
// of the next copy, if there is one. Uncached stores need a storeFence.
func copyLong(dst, src, nextDst, nextSrc []byte, uncached bool) {
	if !cpu.X86.HasAVX2 {
		copy(dst, src)
		return
	}
	if fastStrings && !uncached && len(src) >= chainBelow && LineOffset(dst) == LineOffset(src) {
		moveString(&dst[0], &src[0], len(src))
		return
	}
	head := int(-AddressOf(dst) & (LineSize - 1))
	body := (len(src) - head) &^ (blockSize - 1)
	dstAhead, srcAhead := uintptr(ahead), uintptr(ahead)
	if len(nextSrc) > 0 && len(src) < chainBelow {
		dstAhead, srcAhead = AddressOf(nextDst)-AddressOf(dst), AddressOf(nextSrc)-AddressOf(src)
	}
	copy(dst[:head], src)
	if uncached {
		streamBlocks(&dst[head], &src[head], body, dstAhead, srcAhead)
	} else {
		copyBlocks(&dst[head], &src[head], body, dstAhead, srcAhead)
	}
	copy(dst[head+body:], src[head+body:])
}

// copyBlocks and streamBlocks need dst on a line, and n a positive multiple of
// blockSize.
//
//go:noescape
func copyBlocks(dst, src *byte, n int, dstAhead, srcAhead uintptr)

//go:noescape
func streamBlocks(dst, src *byte, n int, dstAhead, srcAhead uintptr)

// touch starts to fetch two lines, and with them their pages' translations.
//
//go:noescape
func touch(dst, src *byte)

func storeFence()

// Pause tells the processor that the caller is spinning.
func Pause()

// PrefetchWrite starts to take l away from other cores' caches.
//
//go:noescape
func PrefetchWrite(l *Slot)

func prefetchAddress(at uintptr)

// PrefetchWrite4 is PrefetchWrite for l and the three lines after it.
//
//go:noescape
func PrefetchWrite4(l *Slot)

// Set stores the flag. On amd64 every store is ordered after earlier ones, and
// the compiler keeps that order, so this spares the locked instruction of an
// atomic store.
func (f *Flag) Set(v uint32) { f.v = v }

// Clear stores 0, as Flag.Set would.
func (l *Latch) Clear() { l.Word = 0 }
