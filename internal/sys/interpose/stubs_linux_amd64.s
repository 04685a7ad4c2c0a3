//go:build !noffi

#include "textflag.h"

// C calls these stubs. Each changes one argument and jumps to its entry of targets,
// so the result and errno are the C library's. They use only C's scratch registers.

// SOCK_CLOEXEC, EPOLL_CLOEXEC and EFD_CLOEXEC have the same value.
#define O_CLOEXEC 0x80000

#define ADD_FLAG(flags) ORL $O_CLOEXEC, flags
#define SET_FLAG(flags) MOVL $O_CLOEXEC, flags

// READ_MODE turns fopen's mode "r" into "re". Other modes are for logs, which a user has asked for.
#define READ_MODE(mode) CMPW (mode), $0x72; JNE 2(PC); LEAQ readMode<>(SB), mode

#define STUB(i, name, change) \
	DATA ·stubs+(8*i)(SB)/8, $name(SB); \
	TEXT name(SB), NOSPLIT|NOFRAME, $0; \
	change; \
	LEAQ ·targets(SB), R11; MOVQ (8*i)(R11), R11; JMP R11

DATA readMode<>(SB)/2, $"re"
GLOBL readMode<>(SB), RODATA|NOPTR, $3

STUB(0, socket<>, ADD_FLAG(SI))
STUB(1, socketpair<>, ADD_FLAG(SI))
STUB(2, accept<>, SET_FLAG(CX))
STUB(3, accept4<>, ADD_FLAG(CX))
STUB(4, epollCreate<>, SET_FLAG(DI))
STUB(5, epollCreate1<>, ADD_FLAG(DI))
STUB(6, pipe<>, SET_FLAG(SI))
STUB(7, pipe2<>, ADD_FLAG(SI))
STUB(8, eventfd<>, ADD_FLAG(SI))
STUB(9, open<>, ADD_FLAG(SI))
STUB(10, open64<>, ADD_FLAG(SI))
STUB(11, fopen<>, READ_MODE(SI))
STUB(12, fopen64<>, READ_MODE(SI))
GLOBL ·stubs(SB), NOPTR, $(8*13)
