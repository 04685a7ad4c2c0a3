//go:build !noffi

#include "textflag.h"

// C calls this stub in place of getenv. See variable_linux.go. It names each global by its address, since a direct
// load would use R27, which C expects to be kept.
TEXT getenv<>(SB), NOSPLIT|NOFRAME, $0
	SUB   $16, RSP
	STP   (R0, R30), (RSP)
	MOVD  $·threadKey(SB), R16
	MOVWU (R16), R0
	MOVD  $·getSpecific(SB), R16
	MOVD  (R16), R16
	CALL  (R16)
	MOVD  R0, R1
	LDP   (RSP), (R0, R30)
	ADD   $16, RSP
	CBZ   R1, other
	MOVD  R0, R2

compare:
	MOVBU.P 1(R1), R3
	MOVBU.P 1(R2), R4
	CMP     R3, R4
	BNE     other
	CBNZ    R3, compare
	MOVD    R1, R0 // R1 has passed the name, and points to the value.
	RET

other:
	MOVD $·getenv(SB), R16
	MOVD (R16), R16
	JMP  (R16)

DATA ·getenvStub(SB)/8, $getenv<>(SB)
GLOBL ·getenvStub(SB), NOPTR, $8
