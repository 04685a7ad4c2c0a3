package libcuda

import (
	"errors"
	"structs"
	"syscall"
	"unsafe"
)

// Physical is a CUmemGenericAllocationHandle: memory of the virtual-memory allocator, apart from any address.
type Physical uintptr

const (
	posixFile = 1 // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
	onDevice  = 1 // CU_MEM_LOCATION_TYPE_DEVICE
	readWrite = 3 // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
)

// RetainPhysical returns the physical memory that is mapped at an address, for Release. No other memory has its
// handle until then. It fails for the memory of other allocators.
func RetainPhysical(address uintptr) (p Physical, err error) {
	err = cuMemRetainHandle.call(uintptr(unsafe.Pointer(&p)), address)
	return p, err
}

// Release drops one reference. The memory is freed when it has neither references nor mappings.
func (p Physical) Release() error { return cuMemRelease.call(uintptr(p)) }

// MappedRange returns the extent of the one mapping that contains an address.
func MappedRange(address uintptr) (base uintptr, size int, err error) {
	err = cuMemGetAddressRange.call(uintptr(unsafe.Pointer(&base)), uintptr(unsafe.Pointer(&size)), address)
	return base, size, err
}

// Shareable reports whether the memory is of the GPU with that ordinal, and was created so that Export works.
func (p Physical) Shareable(ordinal int) bool {
	var properties struct { // This mirrors CUmemAllocationProp.
		_                                     structs.HostLayout
		kind, handleTypes, location, deviceID int32
		win32Metadata, flags                  uint64
	}
	err := cuMemGetProperties.call(uintptr(unsafe.Pointer(&properties)), uintptr(p))
	onThatGPU := properties.location == onDevice && int(properties.deviceID) == ordinal
	return err == nil && onThatGPU && properties.handleTypes&posixFile != 0
}

// Export returns a new descriptor, with which another process maps the memory.
func (p Physical) Export() (int, error) {
	var fd int32
	err := cuMemExportHandle.call(uintptr(unsafe.Pointer(&fd)), uintptr(p), posixFile, 0)
	if err != nil {
		return -1, err
	}
	syscall.CloseOnExec(int(fd))
	return int(fd), nil
}

// MapPhysical maps size bytes of a descriptor from Export for the GPU with that ordinal. The caller keeps the
// descriptor. The driver's reference says that it may wait as Free does.
func MapPhysical(fd, size, ordinal int) (base uintptr, err error) {
	var p Physical
	err = cuMemImportHandle.call(uintptr(unsafe.Pointer(&p)), uintptr(fd), posixFile)
	if err != nil {
		return 0, err
	}
	defer func() { _ = p.Release() }() // The mapping keeps the memory. This fails only if the context has failed.
	err = cuMemAddressReserve.call(uintptr(unsafe.Pointer(&base)), uintptr(size), 0, 0, 0)
	if err != nil {
		return 0, err
	}
	err = cuMemMap.call(base, uintptr(size), 0, uintptr(p), 0)
	if err != nil {
		return 0, errors.Join(err, cuMemAddressFree.call(base, uintptr(size)))
	}
	access := [...]int32{onDevice, int32(ordinal), readWrite} // This mirrors CUmemAccessDesc.
	err = cuMemSetAccess.call(base, uintptr(size), uintptr(unsafe.Pointer(&access)), 1)
	if err != nil {
		return 0, errors.Join(err, UnmapPhysical(base, size))
	}
	return base, nil
}

// UnmapPhysical undoes MapPhysical. It may wait as Free does.
func UnmapPhysical(base uintptr, size int) error {
	err := cuMemUnmap.call(base, uintptr(size))
	if err != nil {
		return err
	}
	return cuMemAddressFree.call(base, uintptr(size))
}
