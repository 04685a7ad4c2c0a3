package libcuda

import "unsafe"

// cuMemcpy and cuMemset of device memory can return while the GPU is still at work, unless SYNC_MEMOPS is set on
// the context or on the allocation.
const (
	contextSyncMemops = 0x80 // CU_CTX_SYNC_MEMOPS
	pointerSyncMemops = 6    // CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
)

// CanSyncContext reports whether the driver has SyncContext, which came with CUDA 12.1.
func CanSyncContext() bool { return cuCtxSetFlags.Func != 0 }

func contextFlags() (flags uint32, err error) {
	err = cuCtxGetFlags.call(uintptr(unsafe.Pointer(&flags)))
	return flags, err
}

// ContextIsSynced reports whether the context has SYNC_MEMOPS set.
func ContextIsSynced() (bool, error) {
	flags, err := contextFlags()
	return flags&contextSyncMemops != 0, err
}

// SyncContext sets SYNC_MEMOPS on the context, which covers the memory of every
// allocator. It waits as Free does.
func SyncContext() error {
	flags, err := contextFlags()
	if err != nil {
		return err
	}
	return cuCtxSetFlags.call(uintptr(flags | contextSyncMemops))
}

// SyncAllocation sets SYNC_MEMOPS on the allocation around an address from Alloc.
// The driver refuses it for virtual memory. For memory of a pool it accepts it, but
// then only memsets wait.
func SyncAllocation(address uintptr) error {
	on := int32(1)
	return cuPointerSetAttribute.call(uintptr(unsafe.Pointer(&on)), pointerSyncMemops, address)
}
