//go:build !portable

#include "textflag.h"

// YIELD does nothing on most cores. ISB takes about as long as amd64's PAUSE, so spins that count
// pauses last about as long on both.
TEXT ·Pause(SB), NOSPLIT, $0-0
	ISB $15
	RET
