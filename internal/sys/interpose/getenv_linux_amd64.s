//go:build !noffi

#include "textflag.h"

// C calls this stub in place of getenv. See variable_linux.go.
TEXT getenv<>(SB), NOSPLIT|NOFRAME, $0
	PUSHQ DI // This also aligns the stack for the call.
	MOVL  ·threadKey(SB), DI
	MOVQ  ·getSpecific(SB), AX
	CALL  AX
	POPQ  DI
	TESTQ AX, AX
	JEQ   other
	MOVQ  DI, SI

compare:
	MOVB  (AX), CX
	CMPB  CX, (SI)
	JNE   other
	INCQ  AX
	INCQ  SI
	TESTB CX, CX
	JNE   compare
	RET // AX has passed the name, and points to the value.

other:
	MOVQ ·getenv(SB), R11
	JMP  R11

DATA ·getenvStub(SB)/8, $getenv<>(SB)
GLOBL ·getenvStub(SB), NOPTR, $8
