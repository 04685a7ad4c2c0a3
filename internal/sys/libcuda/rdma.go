package libcuda

import (
	"syscall"
	"unsafe"
)

// RDMA describes a GPU's support for GPUDirect RDMA.
type RDMA struct {
	DMABuf   bool // The driver can export the GPU's memory as a dma-buf.
	Ordered  bool // Kernels see another device's writes as soon as those have completed.
	CanFlush bool // FlushRemoteWrites works.
}

// toOwner is CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, the scope of ordering that covers a GPU's own kernels.
const toOwner = 100

// attribute returns a CUdevice_attribute, or 0 if the driver does not know it.
func attribute(device int, number uintptr) (value int32) {
	_ = cuDeviceGetAttribute.call(uintptr(unsafe.Pointer(&value)), number, uintptr(device))
	return value
}

// DescribeRDMA takes a device from Find, and needs no context.
func DescribeRDMA(device int) RDMA {
	const flushOptions, writesOrdering, dmaBufSupported = 117, 118, 124
	return RDMA{
		DMABuf:   attribute(device, dmaBufSupported) != 0,
		Ordered:  attribute(device, writesOrdering) >= toOwner,
		CanFlush: attribute(device, flushOptions)&1 != 0,
	}
}

// DMABuf returns a new dma-buf descriptor for whole pages of GPU memory. With overPCIe, a device reaches
// them through the GPU's BAR even where the processor has a link of its own to the GPU, which takes CUDA 12.8.
func DMABuf(address uintptr, size int, overPCIe bool) (int, error) {
	var flags uintptr
	if overPCIe {
		flags = 1 // CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE
	}
	const kind = 1 // CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
	var fd int32
	err := cuMemGetHandleForRange.call(uintptr(unsafe.Pointer(&fd)), address, uintptr(size), kind, flags)
	if err != nil {
		return -1, err
	}
	syscall.CloseOnExec(int(fd))
	return int(fd), nil
}

// FlushRemoteWrites returns when kernels see what other devices have written.
func FlushRemoteWrites() error { return cuFlushRemoteWrites.call(0, toOwner) }
