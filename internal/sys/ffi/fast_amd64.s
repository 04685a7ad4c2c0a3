//go:build linux && !noffi

#include "textflag.h"
#include "go_asm.h"

GLOBL ·callInTurn(SB), NOPTR, $8
DATA ·callInTurn(SB)/8, $callInTurn<>(SB)

// BX points to the next Call, and R12 counts those that are left. The third push aligns the stack.
TEXT callInTurn<>(SB), NOSPLIT|NOFRAME, $0
	PUSHQ BX
	PUSHQ R12
	PUSHQ R12
	MOVQ  0(DI), BX
	MOVQ  8(DI), R12

next:
	MOVQ  (Call_Args+0)(BX), DI
	MOVQ  (Call_Args+8)(BX), SI
	MOVQ  (Call_Args+16)(BX), DX
	MOVQ  (Call_Args+24)(BX), CX
	MOVQ  (Call_Args+32)(BX), R8
	MOVQ  (Call_Args+40)(BX), R9
	MOVQ  Call_Func(BX), R11
	CALL  R11
	MOVQ  AX, Call_Result(BX)
	ADDQ  $Call__size, BX
	DECQ  R12
	JLE   done
	TESTL AX, AX
	JEQ   next

done:
	MOVQ R12, AX
	POPQ R12
	POPQ R12
	POPQ BX
	RET
