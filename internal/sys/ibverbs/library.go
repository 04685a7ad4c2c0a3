// Package ibverbs binds the part of libibverbs that Weft uses.
package ibverbs

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

var library struct {
	sync.Mutex
	ffi.Library

	getCQEvent, ackCQEvents ffi.Func
}

// Load opens the library, unless an earlier call has. WEFT_LIBIBVERBS names its file.
func Load() error {
	library.Lock()
	defer library.Unlock()
	if library.Library != 0 {
		return nil
	}
	opened, err := ffi.Open(cmp.Or(os.Getenv("WEFT_LIBIBVERBS"), "libibverbs.so.1"))
	if err != nil {
		return fmt.Errorf("libibverbs cannot be opened (it is part of rdma-core): %w", err)
	}
	if opened.Find("_ibv_query_gid_table") == 0 {
		return fmt.Errorf("libibverbs is older than rdma-core 32: %w", syscall.ENOSYS)
	}
	if err := showSettings(); err != nil {
		return err
	}
	library.Library = opened
	library.getCQEvent = opened.Find("ibv_get_cq_event")
	library.ackCQEvents = opened.Find("ibv_ack_cq_events")
	return nil
}

// create calls a function that returns an object, or null and errno.
//
//go:uintptrescapes
func create(name string, args ...uintptr) (uintptr, error) {
	return createBy(library.Find(name), name, args...)
}

// call calls a function that returns an error's number, or -1 and errno.
//
//go:uintptrescapes
func call(name string, args ...uintptr) error {
	result, errno := library.Find(name).CallErrno(args...)
	if code := int32(result); code > 0 {
		errno = syscall.Errno(code)
	} else if code == 0 {
		return nil
	}
	return os.NewSyscallError(name, errno)
}

// destroy frees an object, if there is one.
func destroy(name string, object uintptr) {
	if object != 0 {
		library.Find(name).Call(object)
	}
}
