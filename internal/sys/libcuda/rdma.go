package libcuda

import (
	"syscall"
	"unsafe"
)

// RDMA is what a GPU offers to other devices.
type RDMA struct {
	DMABuf   bool
	Ordered  bool // its kernels see their writes once those have completed
	CanFlush bool
}

// toOwner is the scope of ordering that covers a GPU's own kernels.
const toOwner = 100

// attribute is 0 if the driver does not know it.
func attribute(device int, number uintptr) (value int32) {
	_ = cuDeviceGetAttribute.call(uintptr(unsafe.Pointer(&value)), number, uintptr(device))
	return value
}

// DescribeRDMA takes a device from Find, and needs no context.
func DescribeRDMA(device int) RDMA {
	const flushOptions, writesOrdering, dmaBufSupported = 117, 118, 124
	return RDMA{DMABuf: attribute(device, dmaBufSupported) != 0, Ordered: attribute(device, writesOrdering) >= toOwner, CanFlush: attribute(device, flushOptions)&1 != 0}
}

// DMABuf returns a new descriptor for whole pages of GPU memory.
func DMABuf(address uintptr, size int) (int, error) {
	const kind = 1
	var fd int32
	if err := cuMemGetHandleForRange.call(uintptr(unsafe.Pointer(&fd)), address, uintptr(size), kind, 0); err != nil {
		return -1, err
	}
	syscall.CloseOnExec(int(fd))
	return int(fd), nil
}

// FlushRemoteWrites returns when kernels see what other devices have written.
func FlushRemoteWrites() error { return cuFlushRemoteWrites.call(0, toOwner) }
