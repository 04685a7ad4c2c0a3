//go:build linux && (amd64 || arm64) && !noffi

// Package ffi calls native libraries that it opens at run time, so that building
// Weft needs neither them nor a C compiler. The build tag "noffi" leaves it out.
package ffi

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Library is an open library. It stays open for the life of the process.
type Library uintptr

// Process stands for the program and the libraries that it was linked with.
const Process Library = purego.RTLD_DEFAULT

var errStatic = errors.New("the program is linked statically, so a library would get a second C library with its own " +
	"errno; link it dynamically, or build it with CGO_ENABLED=0")

// Open finds a library as the dynamic linker does.
func Open(name string) (Library, error) {
	if Process.Find("__errno_location") == 0 {
		return 0, errStatic
	}
	runtime.LockOSThread() // The dynamic linker keeps its error in thread-local storage.
	defer runtime.UnlockOSThread()
	defer KeepSignals()()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, withErrno(err)
	}
	return Library(handle), nil
}

// withErrno makes an error of dlopen wrap EMFILE, ENFILE or ENOMEM if that was the cause. dlerror gives only
// text.
func withErrno(err error) error {
	text := strings.ToLower(err.Error())
	for _, errno := range []syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM} {
		if strings.HasSuffix(text, errno.Error()) {
			return fmt.Errorf("%s%w", err.Error()[:len(err.Error())-len(errno.Error())], errno)
		}
	}
	return err
}

var keeping sync.Mutex

// KeepSignals saves the process's signal handlers, and returns a function that restores them. Some libraries
// that libfabric links install their own handlers as they load, which breaks Go's runtime. It holds a lock until
// the restore, or one caller could save, and later restore, the handlers of another caller's library.
func KeepSignals() (restore func()) {
	keeping.Lock()
	signals := [...]syscall.Signal{
		syscall.SIGINT, syscall.SIGTERM, syscall.SIGSEGV, syscall.SIGBUS, syscall.SIGILL, syscall.SIGABRT,
		syscall.SIGFPE,
	}
	const maskSize = 8
	var actions [len(signals)][4]uint64 // Each has room for the kernel's struct sigaction.
	// These calls fail only for a bad argument.
	for i, s := range signals {
		_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(s),
			0, uintptr(unsafe.Pointer(&actions[i])), maskSize, 0, 0)
	}
	return func() {
		defer keeping.Unlock()
		for i, s := range signals {
			_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(s),
				uintptr(unsafe.Pointer(&actions[i])), 0, maskSize, 0, 0)
		}
	}
}

// Func is a function whose arguments and result are integers or pointers.
type Func uintptr

// Find returns a function of the library, or 0 if it has none of that name.
func (l Library) Find(name string) Func {
	address, _ := purego.Dlsym(uintptr(l), name)
	return Func(address)
}

// Call calls f with up to 15 arguments. A Go pointer that is converted to uintptr in the call expression itself
// stays valid until the call returns.
//
//go:uintptrescapes
func (f Func) Call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result
}

// CallErrno is like Call, but also returns errno.
//
//go:uintptrescapes
func (f Func) CallErrno(args ...uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := At[int32](Process.Find("__errno_location").Call())
	*errno = 0
	result := f.Call(args...)
	return result, syscall.Errno(*errno)
}
