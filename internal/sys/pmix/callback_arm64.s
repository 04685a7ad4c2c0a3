//go:build linux && !noffi

#include "go_asm.h"
#include "textflag.h"

// void recordStatus(pmix_status_t status, fenceState *state), in the calling convention of C.
TEXT recordStatus<>(SB), NOSPLIT|NOFRAME, $0-0
	MOVW  R0, fenceState_status(R1)
	ADD   $fenceState_over, R1
	MOVW  $1, R0
	STLRW R0, (R1)
	RET

GLOBL ·fenceCallback(SB), RODATA, $8
DATA ·fenceCallback(SB)/8, $recordStatus<>(SB)
