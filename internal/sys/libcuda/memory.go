package libcuda

import (
	"encoding/binary"
	"runtime"
	"unsafe"
)

const (
	// These flags are PORTABLE and DEVICEMAP, which have the same values for cuMemHostAlloc and cuMemHostRegister.
	portableAndMapped = 1 | 2
	attachGlobal      = 1 // CU_MEM_ATTACH_GLOBAL
	lazyPeerAccess    = 1 // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

	typeHost   = 1 // CU_MEMORYTYPE_HOST
	typeDevice = 2 // CU_MEMORYTYPE_DEVICE
)

// Memory returns how many of the GPU's bytes are free, and how many it has.
func Memory() (free, total int, err error) {
	err = cuMemGetInfo.call(uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

// Alloc returns GPU memory.
func Alloc(size int) (address uintptr, err error) {
	err = cuMemAlloc.call(uintptr(unsafe.Pointer(&address)), uintptr(size))
	return address, err
}

// AllocManaged returns managed memory, which migrates to whichever side touches it.
func AllocManaged(size int) (address uintptr, err error) {
	err = cuMemAllocManaged.call(uintptr(unsafe.Pointer(&address)), uintptr(size), attachGlobal)
	return address, err
}

// Free frees memory from Alloc or AllocManaged. It waits for all of the GPU's work, and blocks other driver
// calls meanwhile.
func Free(address uintptr) error { return cuMemFree.call(address) }

// AllocPinned returns pinned host memory, which is never freed, and the GPU's address for it.
func AllocPinned(size int) (host []byte, address uintptr, err error) {
	var first *byte
	if err := cuMemHostAlloc.call(uintptr(unsafe.Pointer(&first)), uintptr(size), portableAndMapped); err != nil {
		return nil, 0, err
	}
	host = unsafe.Slice(first, size)
	address, err = AddressOf(host)
	return host, address, err
}

// AddressOf returns the GPU's address for pinned memory.
func AddressOf(host []byte) (address uintptr, err error) {
	err = cuMemHostGetDevicePointer.call(uintptr(unsafe.Pointer(&address)), uintptr(unsafe.Pointer(&host[0])), 0)
	return address, err
}

// Pin page-locks a mapping with cuMemHostRegister, and returns the GPU's address for it.
func Pin(host []byte) (address uintptr, err error) {
	err = cuMemHostRegister.call(uintptr(unsafe.Pointer(&host[0])), uintptr(len(host)), portableAndMapped)
	if err != nil {
		return 0, err
	}
	address, err = AddressOf(host)
	if err != nil {
		_ = Unpin(host) // The first error is the one to report.
	}
	return address, err
}

// Unpin undoes Pin. It waits as Free does.
func Unpin(host []byte) error { return cuMemHostUnregister.call(uintptr(unsafe.Pointer(&host[0]))) }

// Pointer holds the results of cuPointerGetAttributes for an address. It is zero if the driver does not know the
// address.
type Pointer struct {
	ID      uint64 // This is the allocation's buffer ID, which is never reused.
	Base    uintptr
	Size    int
	Ordinal int
	Context Context // This is 0 for memory from the stream-ordered and virtual-memory allocators.

	Managed, Exportable bool // Exportable means that CUDA IPC can export the allocation.

	Host *byte // This is the CPU's pointer to the same byte, if the memory is pinned.
}

// Describe looks an address up. It needs no current context.
func Describe(address uintptr) (Pointer, error) {
	// These are the CUpointer_attribute numbers of the fields of v, in order. Each value takes up to a word.
	attributes := [...]int32{2, 4, 7, 8, 9, 10, 11, 12, 1}
	var v struct {
		kind uintptr
		host *byte
		id   uint64

		managed, ordinal, exportable, base, size, context uintptr
	}
	var places [len(attributes)]unsafe.Pointer
	for i := range places {
		places[i] = unsafe.Add(unsafe.Pointer(&v), 8*i)
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&v)
	err := cuPointerGetAttributes.call(uintptr(len(attributes)),
		uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&places)), address)
	if err != nil || v.kind == 0 {
		return Pointer{}, err
	}
	p := Pointer{
		ID: v.id, Base: v.base, Size: int(v.size), Ordinal: int(int32(v.ordinal)), Context: Context(v.context),
		Managed: v.managed != 0, Exportable: v.exportable != 0,
	}
	if v.kind == typeHost && !p.Managed {
		p.Host = v.host
	}
	return p, nil
}

// Bytes returns size bytes of pinned memory, or nil for any other.
func (p Pointer) Bytes(size int) []byte {
	if p.Host == nil {
		return nil
	}
	return unsafe.Slice(p.Host, size)
}

// Handle mirrors CUipcMemHandle, with which another process opens an allocation.
type Handle [64]byte

// Export returns the handle of the allocation that starts at base.
func Export(base uintptr) (h Handle, err error) {
	err = cuIpcGetMemHandle.call(uintptr(unsafe.Pointer(&h)), base)
	return h, err
}

// Import maps another process's allocation.
func Import(h Handle) (base uintptr, err error) {
	// The handle is passed by value: on arm64 as a pointer to a copy, and on amd64
	// on the stack, where the arguments after the sixth go.
	if runtime.GOARCH == "arm64" {
		err = cuIpcOpenMemHandle.call(uintptr(unsafe.Pointer(&base)), uintptr(unsafe.Pointer(&h)), lazyPeerAccess)
		return base, err
	}
	var w [8]uintptr
	for i := range w {
		w[i] = uintptr(binary.NativeEndian.Uint64(h[8*i:]))
	}
	err = cuIpcOpenMemHandle.call(uintptr(unsafe.Pointer(&base)), lazyPeerAccess, 0, 0, 0, 0,
		w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7])
	return base, err
}

// Unimport undoes Import. It waits as Free does.
func Unimport(base uintptr) error { return cuIpcCloseMemHandle.call(base) }
