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
	runtime.LockOSThread() // the linker keeps its error for the thread
	defer runtime.UnlockOSThread()
	defer KeepSignals()()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, withErrno(err)
	}
	return Library(handle), nil
}

// withErrno gives the linker's error the errno of a shortage, of which it keeps only the text.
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

// KeepSignals returns a function that puts the handlers back. Some libraries that
// libfabric links set their own as they load, which Go's runtime cannot live with.
// Callers take turns, or one would put back what another's library has set.
func KeepSignals() (restore func()) {
	keeping.Lock()
	signals := [...]syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGSEGV, syscall.SIGBUS, syscall.SIGILL, syscall.SIGABRT, syscall.SIGFPE}
	const maskSize = 8
	var actions [len(signals)][4]uint64
	// These calls fail only for a bad argument.
	for i, s := range signals {
		_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(s), 0, uintptr(unsafe.Pointer(&actions[i])), maskSize, 0, 0)
	}
	return func() {
		defer keeping.Unlock()
		for i, s := range signals {
			_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(s), uintptr(unsafe.Pointer(&actions[i])), 0, maskSize, 0, 0)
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

// Call calls f with up to 15 arguments. A pointer that is converted in the call
// itself stays valid until it returns.
//
//go:uintptrescapes
func (f Func) Call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result
}

// CallErrno is Call that also returns errno.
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
