//go:build linux && !noffi

#include "textflag.h"
#include "go_asm.h"

GLOBL ·callInTurn(SB), NOPTR, $8
DATA ·callInTurn(SB)/8, $callInTurn<>(SB)

// R19 points to the next Call, and R20 counts those that are left.
TEXT callInTurn<>(SB), NOSPLIT|NOFRAME, $0
	SUB $32, RSP
	STP (R29, R30), 0(RSP)
	STP (R19, R20), 16(RSP)
	LDP 0(R0), (R19, R20)

next:
	LDP  (Call_Args+0)(R19), (R0, R1)
	LDP  (Call_Args+16)(R19), (R2, R3)
	LDP  (Call_Args+32)(R19), (R4, R5)
	MOVD Call_Func(R19), R9
	CALL (R9)
	MOVD R0, Call_Result(R19)
	ADD  $Call__size, R19
	SUBS $1, R20
	BLE  done
	CBZW R0, next

done:
	MOVD R20, R0
	LDP  16(RSP), (R19, R20)
	LDP  0(RSP), (R29, R30)
	ADD  $32, RSP
	RET
