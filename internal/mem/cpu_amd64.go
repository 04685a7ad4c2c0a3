//go:build !portable && !race

package mem

import "golang.org/x/sys/cpu"

// blockSize is how many bytes one iteration of the assembly loops copies.
const blockSize = 128

// prefetchDistance is how many bytes ahead a long copy prefetches.
const prefetchDistance = 2048

// fastStrings says that REP MOVSB beats the loops. On AMD's Zen 5 it is a fifth faster when the data is in
// another core's cache. On Zen 3 and on Ice Lake it is no faster.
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

// copyLong copies src, which has at least shortFrom bytes. Meanwhile it prefetches the start of the next copy,
// if there is one. After non-temporal stores, the caller must call storeFence.
func copyLong(dst, src, nextDst, nextSrc []byte, nonTemporal bool) {
	if !cpu.X86.HasAVX2 {
		copy(dst, src)
		return
	}
	if fastStrings && !nonTemporal && len(src) >= chainBelow && LineOffset(dst) == LineOffset(src) {
		moveString(&dst[0], &src[0], len(src))
		return
	}
	head := int(-AddressOf(dst) & (LineSize - 1))
	body := (len(src) - head) &^ (blockSize - 1)
	dstAhead, srcAhead := uintptr(prefetchDistance), uintptr(prefetchDistance)
	if len(nextSrc) > 0 && len(src) < chainBelow {
		dstAhead, srcAhead = AddressOf(nextDst)-AddressOf(dst), AddressOf(nextSrc)-AddressOf(src)
	}
	copy(dst[:head], src)
	if nonTemporal {
		copyBlocksNT(&dst[head], &src[head], body, dstAhead, srcAhead)
	} else {
		copyBlocks(&dst[head], &src[head], body, dstAhead, srcAhead)
	}
	copy(dst[head+body:], src[head+body:])
}

// copyBlocks and copyBlocksNT, its non-temporal form, need dst aligned to a cache line, and n a positive
// multiple of blockSize.
//
//go:noescape
func copyBlocks(dst, src *byte, n int, dstAhead, srcAhead uintptr)

//go:noescape
func copyBlocksNT(dst, src *byte, n int, dstAhead, srcAhead uintptr)

// prefetchPair prefetches two cache lines, and with them their pages' TLB entries.
//
//go:noescape
func prefetchPair(dst, src *byte)

func storeFence()

// PrefetchWrite prefetches l in the exclusive state, which takes it from other cores' caches.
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
