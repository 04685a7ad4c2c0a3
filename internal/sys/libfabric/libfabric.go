// Package libfabric binds the part of libfabric that Weft uses: a reliable-datagram endpoint with one peer.
package libfabric

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/cloexec"
	"github.com/weftcomm/weft/internal/sys/ffi"
)

var library struct {
	sync.Mutex
	ffi.Library
}

// Load opens the library, unless an earlier call has. WEFT_LIBFABRIC names its file.
func Load() error {
	library.Lock()
	defer library.Unlock()
	if library.Library != 0 {
		return nil
	}
	// Turn off the MR cache, which would hook the allocator, and EFA's own shared-memory path, which installs
	// signal handlers and creates files.
	ffi.Prefer("FI_MR_CACHE_MAX_COUNT", "0")
	ffi.Prefer("FI_EFA_ENABLE_SHM_TRANSFER", "0")
	// The library opens files as it loads, so no child process may start until its imports are redirected.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	file := cmp.Or(os.Getenv("WEFT_LIBFABRIC"), "libfabric.so.1")
	opened, err := ffi.Open(file)
	if err != nil {
		return fmt.Errorf("libfabric cannot be opened: %w", err)
	}
	if err := cloexec.Enforce(filepath.Base(file), "libfabric.so*"); err != nil {
		return err
	}
	loadProviders(opened)
	// Those are the providers that have a file of their own, and the libraries of Slingshot and Omni-Path.
	if err := cloexec.Enforce("*-fi.so*", "libcxi.so*", "libpsm2.so*"); err != nil {
		return err
	}
	library.Library = opened
	return nil
}

// loadProviders asks for the library's parameters, which is the cheapest call that loads every provider.
func loadProviders(l ffi.Library) {
	defer ffi.KeepSignals()()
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

func (e codeError) Error() string { return describe(int32(e)) }

func (e codeError) Unwrap() error { return syscall.Errno(e) }

func describe(code int32) string { return ffi.String(library.Find("fi_strerror").Call(uintptr(code))) }

func (m method) of(object uintptr) ffi.Func {
	return *ffi.At[ffi.Func](*ffi.At[uintptr](object + m.table) + m.entry)
}

//go:uintptrescapes
func (m method) call(object uintptr, args ...uintptr) error {
	return failure(m.name, m.of(object).Call(append([]uintptr{object}, args...)...))
}

// Offer is one result of fi_getinfo: an endpoint that a provider can make. It is valid only during Offers.
type Offer struct {
	Provider, Domain string
	info             *info
}

// Offers calls f with what the providers offer for packets of that size, best first. If host is not empty, only
// endpoints on that local address are offered.
func Offers(host string, size int, f func([]Offer) error) error {
	defer ffi.KeepSignals()() // Some providers start only in fi_getinfo.
	address := library.Find("fi_dupinfo").Call(0)
	if address == 0 {
		return errors.New("fi_allocinfo: out of memory")
	}
	free := library.Find("fi_freeinfo")
	defer free.Call(address)
	hints := ffi.At[info](address)
	hints.caps, hints.mode = messages, contexts
	endpoint, domain := ffi.At[endpointAttr](hints.endpoint), ffi.At[domainAttr](hints.domainAttr)
	endpoint.kind, endpoint.maxMessage = reliableDatagram, uintptr(size)
	domain.threading, domain.resources, domain.mrMode = threadDomain, managedResources, mrModes

	var node *byte
	var flags, list uintptr
	if host != "" {
		node, flags = &append([]byte(host), 0)[0], source
	}
	getInfo := library.Find("fi_getinfo")
	result := getInfo.Call(version, uintptr(unsafe.Pointer(node)), 0, flags, address, uintptr(unsafe.Pointer(&list)))
	if err := failure("fi_getinfo", result); err != nil {
		return err
	}
	defer free.Call(list)
	var offers []Offer
	for at := list; at != 0; at = ffi.At[info](at).next {
		i := ffi.At[info](at)
		provider := ffi.String(ffi.At[fabricAttr](i.fabricAttr).provider)
		domainName := ffi.String(ffi.At[domainAttr](i.domainAttr).name)
		offers = append(offers, Offer{provider, domainName, i})
	}
	return f(offers)
}
