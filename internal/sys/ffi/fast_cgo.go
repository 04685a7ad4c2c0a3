//go:build linux && (amd64 || arm64) && !noffi && cgo

package ffi

/*
#include <stdint.h>
typedef uintptr_t word;
static word call(word f, word a, word b, word c, word d, word e, word g) {
	return ((word (*)(word, word, word, word, word, word))f)(a, b, c, d, e, g);
}
static int each(word f, word a, word b, word c, word stride, word n) {
	int result = 0;
	for (; n && !result; n--, b += stride) result = ((int (*)(word, word, word))f)(a, b, c);
	return result;
}
#cgo nocallback call
#cgo nocallback each
*/
import "C"

// Fast is Call for the data path. It does not allocate, and with cgo it takes a third of the time of Call.
func (f Func) Fast(a *Args) uintptr {
	return uintptr(C.call(C.word(f), C.word(a[0]), C.word(a[1]), C.word(a[2]), C.word(a[3]), C.word(a[4]), C.word(a[5])))
}

// Each calls a function of three arguments up to n times, and adds stride to the second argument each time. It
// stops at the first result other than 0, and returns that. All the calls share one switch from Go to C.
func (f Func) Each(a *Args, stride uintptr, n int) int32 {
	return int32(C.each(C.word(f), C.word(a[0]), C.word(a[1]), C.word(a[2]), C.word(stride), C.word(n)))
}
