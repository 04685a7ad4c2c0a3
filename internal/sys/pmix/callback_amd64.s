//go:build linux && !noffi

#include "go_asm.h"
#include "textflag.h"

// void recordStatus(pmix_status_t status, fenceState *state), in the calling convention of C.
TEXT recordStatus<>(SB), NOSPLIT|NOFRAME, $0-0
	MOVL DI, fenceState_status(SI)
	MOVL $1, fenceState_over(SI)
	RET

GLOBL ·fenceCallback(SB), RODATA, $8
DATA ·fenceCallback(SB)/8, $recordStatus<>(SB)
