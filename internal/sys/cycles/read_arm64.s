#include "textflag.h"

// func read() uint64
TEXT ·read(SB), NOSPLIT, $0-8
	MRS  CNTVCT_EL0, R0
	MOVD R0, ret+0(FP)
	RET
