//go:build linux && (amd64 || arm64) && !noffi

package pmix

// fenceCallback is the address of a pmix_op_cbfunc_t that records its status in the fenceState that it is given.
//
// It is in assembly, because Go holds a callback up until all packages are initialized. That would stop the
// library's thread in a program that joins its job from an init function.
var fenceCallback uintptr
