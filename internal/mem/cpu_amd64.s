//go:build !portable && !race

#include "textflag.h"

// PREFETCHW (AX), which the assembler has no name for.
#define PREFETCHW_AX BYTE $0x0F; BYTE $0x0D; BYTE $0x08

#define LOAD_BLOCK \
	VMOVDQU 0(SI), Y0; \
	VMOVDQU 32(SI), Y1; \
	VMOVDQU 64(SI), Y2; \
	VMOVDQU 96(SI), Y3

#define STORE_BLOCK(OP) \
	OP Y0, 0(DI); \
	OP Y1, 32(DI); \
	OP Y2, 64(DI); \
	OP Y3, 96(DI); \
	ADDQ $128, SI; \
	ADDQ $128, DI; \
	SUBQ $128, CX

// LOAD_ARGUMENTS leaves in R8 and R9 how far ahead of DI and SI to fetch.
#define LOAD_ARGUMENTS \
	MOVQ dst+0(FP), DI; \
	MOVQ src+8(FP), SI; \
	MOVQ n+16(FP), CX; \
	MOVQ dstAhead+24(FP), R8; \
	MOVQ srcAhead+32(FP), R9

// func copyBlocks(dst, src *byte, n int, dstAhead, srcAhead uintptr)
TEXT ·copyBlocks(SB), NOSPLIT, $0-40
	LOAD_ARGUMENTS
	PCALIGN $32

loop:
	// The hardware's prefetchers stop at each page. A prefetch never faults,
	// so these may run past the end.
	PREFETCHT0 (SI)(R9*1)
	PREFETCHT0 64(SI)(R9*1)
	LEAQ (DI)(R8*1), AX
	PREFETCHW_AX
	ADDQ $64, AX
	PREFETCHW_AX
	LOAD_BLOCK
	STORE_BLOCK(VMOVDQA)
	JGT loop
	VZEROUPPER
	RET

// func copyBlocksNT(dst, src *byte, n int, dstAhead, srcAhead uintptr)
TEXT ·copyBlocksNT(SB), NOSPLIT, $0-40
	LOAD_ARGUMENTS
	PCALIGN $32

loop:
	PREFETCHT0 (SI)(R9*1)
	PREFETCHT0 64(SI)(R9*1)
	LOAD_BLOCK
	STORE_BLOCK(VMOVNTDQ)
	JGT loop
	VZEROUPPER
	RET

// func prefetchPair(dst, src *byte)
TEXT ·prefetchPair(SB), NOSPLIT, $0-16
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	PREFETCHNTA (DI)
	PREFETCHT0 (SI)
	RET

// func storeFence()
TEXT ·storeFence(SB), NOSPLIT, $0-0
	SFENCE
	RET

// func PrefetchWrite(l *Slot)
TEXT ·PrefetchWrite(SB), NOSPLIT, $0-8
	MOVQ l+0(FP), AX
	PREFETCHW_AX
	RET

// func prefetchAddress(at uintptr)
TEXT ·prefetchAddress(SB), NOSPLIT, $0-8
	MOVQ at+0(FP), AX
	PREFETCHW_AX
	RET

// func PrefetchWrite4(l *Slot)
TEXT ·PrefetchWrite4(SB), NOSPLIT, $0-8
	MOVQ l+0(FP), AX
	PREFETCHW_AX
	ADDQ $64, AX
	PREFETCHW_AX
	ADDQ $64, AX
	PREFETCHW_AX
	ADDQ $64, AX
	PREFETCHW_AX
	RET

// func moveString(dst, src *byte, n int)
TEXT ·moveString(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	REP; MOVSB
	RET

// func cpuid(leaf uint32) (ax, bx uint32)
TEXT ·cpuid(SB), NOSPLIT, $0-16
	MOVL leaf+0(FP), AX
	XORL CX, CX
	CPUID
	MOVL AX, ax+8(FP)
	MOVL BX, bx+12(FP)
	RET
