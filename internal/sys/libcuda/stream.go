package libcuda

import (
	"runtime"
	"structs"
	"unsafe"
)

// Stream is a CUstream. Its methods enqueue work, unless they say otherwise.
type Stream uintptr

const (
	// Legacy is CU_STREAM_LEGACY, the default stream, on which cuMemcpy and cuMemset run.
	Legacy Stream = 1

	// PerThread is CU_STREAM_PER_THREAD, which stands for a different stream on each thread.
	PerThread Stream = 2
)

const (
	nonBlocking = 1   // CU_STREAM_NON_BLOCKING
	notReady    = 600 // CUDA_ERROR_NOT_READY
)

// NewStream returns a stream that is not ordered with the default stream.
func NewStream() (s Stream, err error) {
	err = cuStreamCreate.call(uintptr(unsafe.Pointer(&s)), nonBlocking)
	return s, err
}

// Destroy frees the stream once its work is done, and does not wait for that.
func (s Stream) Destroy() error { return cuStreamDestroy.call(uintptr(s)) }

// Context returns the stream's context.
func (s Stream) Context() (c Context, err error) {
	err = cuStreamGetCtx.call(uintptr(s), uintptr(unsafe.Pointer(&c)))
	return c, err
}

// Capturing reports whether the stream's work is being recorded in a graph.
func (s Stream) Capturing() (bool, error) {
	var status int32
	err := cuStreamIsCapturing.call(uintptr(s), uintptr(unsafe.Pointer(&status)))
	return status != 0, err
}

// Fault returns the error that has ended the context's work, if one has.
func (s Stream) Fault() error {
	err := cuStreamQuery.call(uintptr(s))
	if HasCode(err, notReady) {
		return nil
	}
	return err
}

// Synchronize waits for the stream's work.
func (s Stream) Synchronize() error { return cuStreamSynchronize.call(uintptr(s)) }

// Write stores value in a word, after all earlier work can be seen.
func (s Stream) Write(word uintptr, value uint64) error {
	return cuStreamWriteValue64.call(uintptr(s), word, uintptr(value), 0)
}

// WaitAtLeast parks the stream until a word has reached value.
func (s Stream) WaitAtLeast(word uintptr, value uint64) error {
	return cuStreamWaitValue64.call(uintptr(s), word, uintptr(value), 0)
}

// Copy copies between addresses that the driver knows.
func (s Stream) Copy(dst, src uintptr, n int) error {
	return cuMemcpyAsync.call(dst, src, uintptr(n), uintptr(s))
}

// Zero clears n bytes at an address that the driver knows.
func (s Stream) Zero(dst uintptr, n int) error {
	return cuMemsetD8Async.call(dst, 0, uintptr(n), uintptr(s))
}

// memcpy2DSide mirrors the source fields, or the destination fields, of CUDA_MEMCPY2D.
type memcpy2DSide struct {
	_                    structs.HostLayout
	x, y                 uintptr
	kind                 int32
	host, address, array uintptr
	pitch                uintptr
}

// UploadRows copies two rows of pinned memory, which start pitch apart, to
// consecutive places on the GPU.
func (s Stream) UploadRows(dst uintptr, src *byte, width, pitch int) error {
	args := struct { // This mirrors CUDA_MEMCPY2D.
		_             structs.HostLayout
		src, dst      memcpy2DSide
		width, height uintptr
	}{
		src:   memcpy2DSide{kind: typeHost, host: uintptr(unsafe.Pointer(src)), pitch: uintptr(pitch)},
		dst:   memcpy2DSide{kind: typeDevice, address: dst, pitch: uintptr(width)},
		width: uintptr(width), height: 2,
	}
	return cuMemcpy2DAsync.call(uintptr(unsafe.Pointer(&args)), uintptr(s))
}

// Kernel is a CUfunction.
type Kernel uintptr

// MaxArgs is the most arguments of Launch.
const MaxArgs = 32

// LoadKernel compiles PTX, keeps it for the life of the process, and returns one
// of its kernels. It waits as Free does.
func LoadKernel(ptx, name string) (k Kernel, err error) {
	var module uintptr
	text, entry := append([]byte(ptx), 0), append([]byte(name), 0)
	err = cuModuleLoadData.call(uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&text[0])))
	if err == nil {
		err = cuModuleGetFunction.call(uintptr(unsafe.Pointer(&k)), module, uintptr(unsafe.Pointer(&entry[0])))
	}
	return k, err
}

// Params returns the size of each of the kernel's parameters, if the driver can tell.
func (k Kernel) Params() (sizes []int, known bool) {
	if cuFuncGetParamInfo.Func == 0 {
		return nil, false
	}
	for {
		var offset, size int
		err := cuFuncGetParamInfo.call(uintptr(k), uintptr(len(sizes)),
			uintptr(unsafe.Pointer(&offset)), uintptr(unsafe.Pointer(&size)))
		if err != nil {
			return sizes, true
		}
		sizes = append(sizes, size)
	}
}

// Launch enqueues a one-dimensional kernel. A parameter of under 8 bytes takes the low bytes of its argument.
func (s Stream) Launch(k Kernel, blocks, threads int, args ...uint64) error {
	var values [MaxArgs]uint64
	var places [MaxArgs]*uint64
	copy(values[:], args)
	for i := range places {
		places[i] = &values[i]
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&values)
	return cuLaunchKernel.call(uintptr(k), uintptr(blocks), 1, 1, uintptr(threads), 1, 1,
		0, uintptr(s), uintptr(unsafe.Pointer(&places)), 0)
}
