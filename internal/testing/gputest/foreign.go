package gputest

import (
	"cmp"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Library stands for another CUDA library in the process.
type Library struct {
	testing.TB
	device *gpu.Device
	driver ffi.Library
}

// Foreign returns a Library, on GPU 0.
func Foreign(tb testing.TB) Library {
	tb.Helper()
	return ForeignOn(tb, 0)
}

// ForeignOn returns a Library on the GPU with that ordinal.
func ForeignOn(tb testing.TB, ordinal int) Library {
	tb.Helper()
	l := Library{TB: tb}
	var err error
	l.device, err = gpu.Open(ordinal)
	if err == nil {
		l.driver, err = ffi.Open(cmp.Or(os.Getenv("WEFT_LIBCUDA"), "libcuda.so.1"))
	}
	if err != nil {
		tb.Fatal(err)
	}
	return l
}

// Do runs f in the GPU's context. Any goroutine may call it.
func (l Library) Do(f func() error) {
	l.Helper()
	if err := l.device.DoUser(f); err != nil {
		l.Error(err)
	}
}

// Call calls a function of the driver, which must succeed.
//
//go:uintptrescapes
func (l Library) Call(name string, args ...uintptr) {
	l.Helper()
	l.Do(func() error {
		if code := int32(l.driver.Find(name).Call(args...)); code != 0 {
			return &libcuda.Error{Call: name, Code: int(code)}
		}
		return nil
	})
}

// Current returns the calling thread's context.
func (l Library) Current() (context uintptr) {
	l.driver.Find("cuCtxGetCurrent").Call(uintptr(unsafe.Pointer(&context)))
	return context
}

// Stream returns a stream that lasts as long as the test.
func (l Library) Stream() (s libcuda.Stream) {
	l.Do(func() (err error) { s, err = libcuda.NewStream(); return err })
	l.Cleanup(func() { l.Do(s.Destroy) })
	return s
}

// Alloc returns memory for Free.
func (l Library) Alloc(size int) (address uintptr) {
	l.Call("cuMemAlloc_v2", uintptr(unsafe.Pointer(&address)), uintptr(size))
	return address
}

// Free waits for all of the GPU's work.
func (l Library) Free(address uintptr) { l.Call("cuMemFree_v2", address) }

// Pooled returns memory of the stream-ordered allocator, for Free.
func (l Library) Pooled(size int) (address uintptr) {
	s := l.Stream()
	l.Call("cuMemAllocAsync", uintptr(unsafe.Pointer(&address)), uintptr(size), uintptr(s))
	l.Do(s.Synchronize)
	return address
}

// Pinned returns host memory that is never freed.
func (l Library) Pinned(size int) (address uintptr) {
	l.Do(func() (err error) { _, address, err = libcuda.AllocPinned(size); return err })
	return address
}

// Upload is the driver's blocking copy from pageable memory.
func (l Library) Upload(dst uintptr, src []byte) {
	l.Call("cuMemcpyHtoD_v2", dst, uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)))
}

// Simulated returns one of the simulated driver's counts, which are its functions simulated_NAME.
func (l Library) Simulated(name string, args ...uintptr) int {
	return int(l.driver.Find("simulated_" + name).Call(args...))
}

// Capture runs f while s is captured in a graph, in the mode that binds all threads.
func (l Library) Capture(s libcuda.Stream, f func()) {
	l.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var graph uintptr
	l.Call("cuStreamBeginCapture_v2", uintptr(s), 0)
	defer func() { l.Call("cuStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(&graph))) }()
	f()
}

// InSecondContext gives f memory of a context that is not the GPU's primary one.
func (l Library) InSecondContext(size int, f func(address uintptr)) {
	l.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var context, address uintptr
	code := int32(l.driver.Find("cuCtxCreate_v2").Call(uintptr(unsafe.Pointer(&context)), 0, 0))
	if code != 0 {
		l.Fatalf("cuCtxCreate gave error %d", code)
	}
	defer l.driver.Find("cuCtxDestroy_v2").Call(context)
	code = int32(l.driver.Find("cuMemAlloc_v2").Call(uintptr(unsafe.Pointer(&address)), uintptr(size)))
	if code != 0 {
		l.Fatalf("cuMemAlloc gave error %d", code)
	}
	f(address)
}
