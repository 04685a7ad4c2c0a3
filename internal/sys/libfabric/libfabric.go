// Package libfabric binds the part of libfabric that Weft uses: reliable-datagram endpoints, with tagged messages
// and one-sided access.
package libfabric

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/interpose"
)

var library struct {
	sync.Mutex
	ffi.Library

	release  uintptr             // This is the library's own version.
	version  uintptr             // Weft uses this version of the API.
	settings *interpose.Variable // It is noCache or noSHM.
}

// noCache turns the library's MR cache off, which would hook the allocator.
var noCache = interpose.NewVariable("FI_MR_CACHE_MAX_COUNT", "0")

// noSHM keeps EFA's provider in version 1.17 from opening an endpoint in shared memory, whatever an offer says.
var noSHM = interpose.NewVariable("FI_EFA_ENABLE_SHM_TRANSFER", "0")

// Load opens the library, unless an earlier call has. WEFT_LIBFABRIC names its file. Its MR cache can be turned off
// only for all its users in the process. EFA's provider needs no such setting, so with forEFA it is left alone.
func Load(forEFA bool) error {
	library.Lock()
	defer library.Unlock()
	if library.Library != 0 {
		return nil
	}
	// The library opens files as it loads, so no child process may start until its imports are redirected.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	file := cmp.Or(os.Getenv("WEFT_LIBFABRIC"), "libfabric.so.1")
	opened, err := ffi.Open(file)
	if err != nil {
		return fmt.Errorf("libfabric cannot be opened: %w", err)
	}
	names := []string{filepath.Base(file), "libfabric.so*"}
	if err := cmp.Or(interpose.CloseOnExec(names...), interpose.Getenv(names...)); err != nil {
		return err
	}
	library.settings = noCache
	if forEFA {
		library.settings = noSHM
	}
	loadProviders(opened)
	// Those are the providers that have a file of their own, and the libraries of Slingshot and Omni-Path.
	if err := interpose.CloseOnExec("*-fi.so*", "libcxi.so*", "libpsm2.so*"); err != nil {
		return err
	}
	library.release = uintptr(uint32(opened.Find("fi_version").Call()))
	library.version = min(max(library.release, oldestVersion), dmaBufVersion)
	library.Library = opened
	return nil
}

// loadProviders asks for the library's parameters, which is the cheapest call that loads every provider.
func loadProviders(l ffi.Library) {
	defer ffi.KeepSignals()()
	defer library.settings.Show()()
	var parameters uintptr
	var count int32
	result := l.Find("fi_getparams").Call(uintptr(unsafe.Pointer(&parameters)), uintptr(unsafe.Pointer(&count)))
	if int32(result) == 0 && parameters != 0 {
		l.Find("fi_freeparams").Call(parameters)
	}
}

func failure(name string, result uintptr) error {
	code := int32(result)
	if code >= 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", name, codeError(-code))
}

// codeError is one of libfabric's codes. Those under 256 are errno's.
type codeError int32

func (e codeError) Error() string { return ffi.String(library.Find("fi_strerror").Call(uintptr(e))) }

func (e codeError) Unwrap() error { return syscall.Errno(e) }

func (m method) of(object uintptr) ffi.Func {
	return *ffi.At[ffi.Func](*ffi.At[uintptr](object + m.table) + m.entry)
}

//go:uintptrescapes
func (m method) call(object uintptr, args ...uintptr) error {
	return failure(m.name, m.of(object).Call(append([]uintptr{object}, args...)...))
}

// closeAll closes those of the objects that exist, in order.
func closeAll(objects ...uintptr) {
	for _, object := range objects {
		if object != 0 {
			_ = fiClose.call(object) // Nothing more can be done after a failure.
		}
	}
}
