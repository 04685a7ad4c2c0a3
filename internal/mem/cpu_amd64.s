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

// func copyBlocks(dst, src *byte, n int)
TEXT ·copyBlocks(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	PCALIGN $32

loop:
	// The hardware's prefetchers stop at each page. A prefetch never faults,
	// so these may run past the end.
	PREFETCHT0 2048(SI)
	PREFETCHT0 2112(SI)
	LEAQ 2048(DI), AX
	PREFETCHW_AX
	ADDQ $64, AX
	PREFETCHW_AX
	LOAD_BLOCK
	STORE_BLOCK(VMOVDQA)
	JGT loop
	VZEROUPPER
	RET

// func streamBlocks(dst, src *byte, n int)
TEXT ·streamBlocks(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	PCALIGN $32

loop:
	LOAD_BLOCK
	STORE_BLOCK(VMOVNTDQ)
	JGT loop
	SFENCE
	VZEROUPPER
	RET

// func Pause()
TEXT ·Pause(SB), NOSPLIT, $0-0
	PAUSE
	RET

// func PrefetchWrite(l *Line)
TEXT ·PrefetchWrite(SB), NOSPLIT, $0-8
	MOVQ l+0(FP), AX
	PREFETCHW_AX
	RET

// func PrefetchWrite4(l *Line)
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
