//go:build (amd64 || arm64) && !noffi

package interpose

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// The stub for getenv asks for the thread's value of threadKey. Unless that is null, it points to a name and a value,
// each of which ends with a zero.
var (
	getenvStub uintptr // The assembly files fill it in.

	threadKey           uint32
	getSpecific, getenv ffi.Func //nolint:unused // The stub calls them.
	setSpecific         ffi.Func // It is 0 until the key has been created.

	keyLock sync.RWMutex
)

func createKey() error {
	keyLock.Lock()
	defer keyLock.Unlock()
	if setSpecific != 0 {
		return nil
	}
	if code := int32(ffi.Process.Find("pthread_key_create").Call(uintptr(unsafe.Pointer(&threadKey)), 0)); code != 0 {
		return os.NewSyscallError("pthread_key_create", syscall.Errno(code))
	}
	getSpecific, getenv = ffi.Process.Find("pthread_getspecific"), ffi.Process.Find("getenv")
	setSpecific = ffi.Process.Find("pthread_setspecific")
	return nil
}

// Getenv lets each loaded library whose file name matches one of the patterns see a Variable. The rules are
// those of CloseOnExec.
func Getenv(patterns ...string) error {
	err := createKey()
	if err == nil {
		err = redirectAll(patterns, map[string]uintptr{"getenv": getenvStub})
	}
	if err != nil {
		return fmt.Errorf("giving a library a setting: %w", err)
	}
	return nil
}

// Show has the libraries that Getenv has been called for see v, in the calls that this goroutine makes until hide.
// It does nothing if v is nil, or if the environment has the variable. Calls of it do not nest.
func (v *Variable) Show() (hide func()) {
	keyLock.RLock()
	set := setSpecific
	keyLock.RUnlock()
	if v == nil || set == 0 || v.isInEnvironment() {
		return func() {}
	}
	runtime.LockOSThread()
	set.Call(uintptr(threadKey), uintptr(unsafe.Pointer(&v.text[0])))
	return func() {
		set.Call(uintptr(threadKey), 0)
		runtime.UnlockOSThread()
	}
}
