// Package ibverbs binds the part of libibverbs that Weft uses.
package ibverbs

import (
	"cmp"
	"errors"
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
	// Without this, the objects of a device that has been removed could not be destroyed.
	ffi.Prefer("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
	opened, err := ffi.Open(cmp.Or(os.Getenv("WEFT_LIBIBVERBS"), "libibverbs.so.1"))
	if err != nil {
		return fmt.Errorf("libibverbs cannot be opened (it is part of rdma-core): %w", err)
	}
	if opened.Find("_ibv_query_gid_table") == 0 {
		return fmt.Errorf("libibverbs is older than rdma-core 32: %w", syscall.ENOSYS)
	}
	library.Library = opened
	library.getCQEvent = opened.Find("ibv_get_cq_event")
	library.ackCQEvents = opened.Find("ibv_ack_cq_events")
	return nil
}

const scatterVariable = "MLX5_SCATTER_TO_CQE"

// AllowGPUReceives turns off mlx5's scatter to CQE for the QPs that are created afterwards, unless the user has
// set it. That slows the smallest messages to host memory.
func AllowGPUReceives() { ffi.Prefer(scatterVariable, "0") }

// CheckGPUReceives fails if mlx5's scatter to CQE is on. The library then copies small messages to their buffers
// with the CPU, which would crash on a GPU's address.
func CheckGPUReceives() error {
	if os.Getenv(scatterVariable) != "0" {
		return errors.New("a device can receive into a GPU's memory only with " + scatterVariable + "=0")
	}
	return nil
}

// create calls a function that returns an object, or null and errno.
//
//go:uintptrescapes
func create(name string, args ...uintptr) (uintptr, error) {
	object, errno := library.Find(name).CallErrno(args...)
	if object == 0 {
		return 0, os.NewSyscallError(name, cmp.Or(errno, syscall.EINVAL))
	}
	return object, nil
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
