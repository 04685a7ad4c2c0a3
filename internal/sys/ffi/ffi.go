//go:build linux && (amd64 || arm64) && !noffi

// Package ffi calls native libraries that it opens at run time, so that building
// Weft needs neither them nor a C compiler. The build tag "noffi" leaves it out.
package ffi

import (
	"runtime"

	"github.com/ebitengine/purego"
)

// Library is an open library. It stays open for the life of the process.
type Library uintptr

// Open finds a library as the dynamic linker does.
func Open(name string) (Library, error) {
	runtime.LockOSThread() // the linker keeps its error for the thread
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	return Library(handle), err
}

// Func is a function whose arguments and result are integers or pointers.
type Func uintptr

// Find returns a function of the library, or 0 if it has none of that name.
func (l Library) Find(name string) Func {
	address, _ := purego.Dlsym(uintptr(l), name)
	return Func(address)
}

// Call calls f with up to 15 arguments. A pointer that is converted in the call
// itself stays valid until it returns.
//
//go:uintptrescapes
func (f Func) Call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result
}
