//go:build !noffi

#include "textflag.h"

// C calls these stubs. Each changes one argument and jumps to its entry of targets,
// so the result and errno are the C library's. They use only C's scratch registers.

// SOCK_CLOEXEC, EPOLL_CLOEXEC and EFD_CLOEXEC have the same value.
#define O_CLOEXEC 0x80000

#define ADD_FLAG(flags) ORRW $O_CLOEXEC, flags
#define SET_FLAG(flags) MOVW $O_CLOEXEC, flags

// READ_MODE turns fopen's mode "r" into "re". Other modes are for logs, which a user has asked for.
#define READ_MODE(mode) MOVHU (mode), R16; MOVD $readMode<>(SB), R17; CMP $0x72, R16; CSEL EQ, R17, mode, mode

#define STUB(i, name, change) \
	DATA ·stubs+(8*i)(SB)/8, $name(SB); \
	TEXT name(SB), NOSPLIT|NOFRAME, $0; \
	change; \
	MOVD $·targets(SB), R16; MOVD (8*i)(R16), R16; JMP (R16)

DATA readMode<>(SB)/2, $"re"
GLOBL readMode<>(SB), RODATA|NOPTR, $3

STUB(0, socket<>, ADD_FLAG(R1))
STUB(1, socketpair<>, ADD_FLAG(R1))
STUB(2, accept<>, SET_FLAG(R3))
STUB(3, accept4<>, ADD_FLAG(R3))
STUB(4, epollCreate<>, SET_FLAG(R0))
STUB(5, epollCreate1<>, ADD_FLAG(R0))
STUB(6, pipe<>, SET_FLAG(R1))
STUB(7, pipe2<>, ADD_FLAG(R1))
STUB(8, eventfd<>, ADD_FLAG(R1))
STUB(9, open<>, ADD_FLAG(R1))
STUB(10, open64<>, ADD_FLAG(R1))
STUB(11, fopen<>, READ_MODE(R1))
STUB(12, fopen64<>, READ_MODE(R1))
GLOBL ·stubs(SB), NOPTR, $(8*13)
