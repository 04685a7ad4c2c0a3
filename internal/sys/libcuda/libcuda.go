// Package libcuda binds the part of the CUDA driver API that Weft uses. A call needs a current context, and so
// must be made inside Context.Do, unless it only loads the driver, finds or opens a device, or says otherwise.
package libcuda

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// function is an entry point of the driver. Its name has the suffix of the version that Weft is written for,
// which a C program would get from the macros of cuda.h.
type function struct {
	name string
	ffi.Func
}

var (
	cuInit                    = function{name: "cuInit"}
	cuGetErrorString          = function{name: "cuGetErrorString"}
	cuDeviceGetCount          = function{name: "cuDeviceGetCount"}
	cuDeviceGet               = function{name: "cuDeviceGet"}
	cuDeviceGetName           = function{name: "cuDeviceGetName"}
	cuDeviceGetUUID           = function{name: "cuDeviceGetUuid_v2"}
	cuCtxGetFlags             = function{name: "cuCtxGetFlags"}
	cuPointerSetAttribute     = function{name: "cuPointerSetAttribute"}
	cuMemsetD8Async           = function{name: "cuMemsetD8Async"}
	cuDeviceGetAttribute      = function{name: "cuDeviceGetAttribute"}
	cuFlushRemoteWrites       = function{name: "cuFlushGPUDirectRDMAWrites"}
	cuMemGetHandleForRange    = function{name: "cuMemGetHandleForAddressRange"}
	cuDevicePrimaryCtxRetain  = function{name: "cuDevicePrimaryCtxRetain"}
	cuCtxPushCurrent          = function{name: "cuCtxPushCurrent_v2"}
	cuCtxPopCurrent           = function{name: "cuCtxPopCurrent_v2"}
	cuThreadExchangeCapture   = function{name: "cuThreadExchangeStreamCaptureMode"}
	cuMemGetInfo              = function{name: "cuMemGetInfo_v2"}
	cuMemAlloc                = function{name: "cuMemAlloc_v2"}
	cuMemAllocManaged         = function{name: "cuMemAllocManaged"}
	cuMemFree                 = function{name: "cuMemFree_v2"}
	cuMemHostAlloc            = function{name: "cuMemHostAlloc"}
	cuMemHostRegister         = function{name: "cuMemHostRegister_v2"}
	cuMemHostUnregister       = function{name: "cuMemHostUnregister"}
	cuMemHostGetDevicePointer = function{name: "cuMemHostGetDevicePointer_v2"}
	cuPointerGetAttributes    = function{name: "cuPointerGetAttributes"}
	cuIpcGetMemHandle         = function{name: "cuIpcGetMemHandle"}
	cuIpcOpenMemHandle        = function{name: "cuIpcOpenMemHandle_v2"}
	cuIpcCloseMemHandle       = function{name: "cuIpcCloseMemHandle"}
	cuMemcpyAsync             = function{name: "cuMemcpyAsync"}
	cuMemcpy2DAsync           = function{name: "cuMemcpy2DAsync_v2"}
	cuStreamCreate            = function{name: "cuStreamCreate"}
	cuStreamDestroy           = function{name: "cuStreamDestroy_v2"}
	cuStreamQuery             = function{name: "cuStreamQuery"}
	cuStreamSynchronize       = function{name: "cuStreamSynchronize"}
	cuStreamGetCtx            = function{name: "cuStreamGetCtx"}
	cuStreamIsCapturing       = function{name: "cuStreamIsCapturing"}
	cuStreamWriteValue64      = function{name: "cuStreamWriteValue64_v2"}
	cuStreamWaitValue64       = function{name: "cuStreamWaitValue64_v2"}
	cuModuleLoadData          = function{name: "cuModuleLoadData"}
	cuModuleGetFunction       = function{name: "cuModuleGetFunction"}
	cuLaunchKernel            = function{name: "cuLaunchKernel"}

	cuCtxEnablePeerAccess  = function{name: "cuCtxEnablePeerAccess"}
	cuCtxDisablePeerAccess = function{name: "cuCtxDisablePeerAccess"}
	cuMemGetAddressRange   = function{name: "cuMemGetAddressRange_v2"}
	cuMemRetainHandle      = function{name: "cuMemRetainAllocationHandle"}
	cuMemRelease           = function{name: "cuMemRelease"}
	cuMemGetProperties     = function{name: "cuMemGetAllocationPropertiesFromHandle"}
	cuMemExportHandle      = function{name: "cuMemExportToShareableHandle"}
	cuMemImportHandle      = function{name: "cuMemImportFromShareableHandle"}
	cuMemAddressReserve    = function{name: "cuMemAddressReserve"}
	cuMemAddressFree       = function{name: "cuMemAddressFree"}
	cuMemMap               = function{name: "cuMemMap"}
	cuMemUnmap             = function{name: "cuMemUnmap"}
	cuMemSetAccess         = function{name: "cuMemSetAccess"}

	// These came with CUDA 12.1 and 12.4.
	cuCtxSetFlags      = function{name: "cuCtxSetFlags"}
	cuFuncGetParamInfo = function{name: "cuFuncGetParamInfo"}
)

func required() []*function {
	return []*function{
		&cuInit, &cuGetErrorString, &cuDeviceGetCount, &cuDeviceGet, &cuDeviceGetName, &cuDevicePrimaryCtxRetain,
		&cuDeviceGetAttribute, &cuFlushRemoteWrites, &cuMemGetHandleForRange, &cuStreamWriteValue32,
		&cuCtxPushCurrent, &cuCtxPopCurrent, &cuThreadExchangeCapture, &cuCtxEnablePeerAccess, &cuCtxDisablePeerAccess,
		&cuMemGetAddressRange, &cuMemRetainHandle, &cuMemRelease, &cuMemGetProperties, &cuMemExportHandle,
		&cuMemImportHandle, &cuMemAddressReserve, &cuMemAddressFree, &cuMemMap, &cuMemUnmap, &cuMemSetAccess,
		&cuMemGetInfo, &cuMemAlloc, &cuMemAllocManaged, &cuMemFree, &cuMemHostAlloc,
		&cuMemHostRegister, &cuMemHostUnregister, &cuMemHostGetDevicePointer, &cuPointerGetAttributes, &cuIpcGetMemHandle,
		&cuIpcOpenMemHandle, &cuIpcCloseMemHandle, &cuMemcpyAsync, &cuMemcpy2DAsync, &cuStreamCreate, &cuStreamDestroy,
		&cuStreamQuery, &cuStreamSynchronize, &cuStreamGetCtx, &cuStreamIsCapturing, &cuStreamWriteValue64,
		&cuStreamWaitValue64, &cuModuleLoadData, &cuModuleGetFunction, &cuLaunchKernel,
		&cuDeviceGetUUID, &cuCtxGetFlags, &cuPointerSetAttribute, &cuMemsetD8Async,
	}
}

// Error is a CUresult other than CUDA_SUCCESS, and the call that returned it.
type Error struct {
	Call string
	Code int
}

func (e *Error) Error() string {
	var text uintptr
	cuGetErrorString.Call(uintptr(e.Code), uintptr(unsafe.Pointer(&text)))
	if text == 0 {
		return fmt.Sprintf("%s: error %d", e.Call, e.Code)
	}
	return fmt.Sprintf("%s: %s (error %d)", e.Call, ffi.String(text), e.Code)
}

// These values of Error.Code are CUDA_ERROR_OUT_OF_MEMORY and CUDA_ERROR_ALREADY_MAPPED.
const (
	OutOfMemory   = 2
	AlreadyMapped = 208
)

// HasCode reports whether err is the driver's error of that code.
func HasCode(err error, code int) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Code == code
}

//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	if code := int32(f.Call(args...)); code != 0 {
		return &Error{f.name, int(code)}
	}
	return nil
}

// unavailable is an error that is also errors.ErrUnsupported.
type unavailable struct{ error }

func (unavailable) Is(target error) bool { return target == errors.ErrUnsupported }

func (u unavailable) Unwrap() error { return u.error }

var loaded struct {
	sync.Once
	err error
}

// Load opens and starts the driver, once. WEFT_LIBCUDA names its file.
func Load() error {
	loaded.Do(func() {
		if err := load(); err != nil {
			loaded.err = unavailable{fmt.Errorf("libcuda, the NVIDIA driver's library, %w", err)}
		}
	})
	return loaded.err
}

func load() error {
	library, err := ffi.Open(cmp.Or(os.Getenv("WEFT_LIBCUDA"), "libcuda.so.1"))
	if err != nil {
		return fmt.Errorf("cannot be opened: %w", err)
	}
	for _, f := range required() {
		f.Func = library.Find(f.name)
		if f.Func == 0 {
			return fmt.Errorf("has no %s; it must be of CUDA 12 or later", f.name)
		}
	}
	cuCtxSetFlags.Func = library.Find(cuCtxSetFlags.name)
	cuFuncGetParamInfo.Func = library.Find(cuFuncGetParamInfo.name)
	if err := cuInit.call(0); err != nil {
		return fmt.Errorf("cannot start: %w", err)
	}
	return nil
}

// Context is a CUcontext. Weft uses each GPU's primary context, the one that the CUDA runtime uses.
type Context uintptr

// Find returns the CUdevice and the name of a GPU, and takes none of its memory.
func Find(ordinal int) (device int, name string, err error) {
	var count, handle int32
	var text [256]byte
	if err := cuDeviceGetCount.call(uintptr(unsafe.Pointer(&count))); err != nil {
		return 0, "", err
	}
	if ordinal < 0 || ordinal >= int(count) {
		return 0, "", fmt.Errorf("there is no GPU %d: libcuda finds %d", ordinal, count)
	}
	if err = cuDeviceGet.call(uintptr(unsafe.Pointer(&handle)), uintptr(ordinal)); err == nil {
		err = cuDeviceGetName.call(uintptr(unsafe.Pointer(&text)), uintptr(len(text)-1), uintptr(handle))
	}
	return int(handle), string(text[:bytes.IndexByte(text[:], 0)]), err
}

// UUID mirrors CUuuid. It identifies a GPU, or a MIG instance, and is the same in every process.
type UUID [16]byte

// Identify returns the UUID of a device from Find.
func Identify(device int) (id UUID, err error) {
	err = cuDeviceGetUUID.call(uintptr(unsafe.Pointer(&id)), uintptr(device))
	return id, err
}

// Open retains the primary context of a device from Find, for the life of the process.
func Open(device int) (c Context, err error) {
	err = cuDevicePrimaryCtxRetain.call(uintptr(unsafe.Pointer(&c)), uintptr(device))
	return c, err
}

// Do runs f on a thread whose current context is c, and then leaves the thread as it was.
func (c Context) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cuCtxPushCurrent.call(uintptr(c)); err != nil {
		return err
	}
	defer cuCtxPopCurrent.Call(0)
	return f()
}

// WithRelaxedCapture runs f in CU_STREAM_CAPTURE_MODE_RELAXED, so that f may allocate, free and query while
// another thread captures a graph. In the default mode such a call fails and invalidates the capture. It must be
// called inside Context.Do.
func WithRelaxedCapture(f func() error) error {
	const relaxed = 2
	mode := new(int32(relaxed))
	if err := cuThreadExchangeCapture.call(uintptr(unsafe.Pointer(mode))); err != nil {
		return err
	}
	defer func() { cuThreadExchangeCapture.Call(uintptr(unsafe.Pointer(mode))) }()
	return f()
}
