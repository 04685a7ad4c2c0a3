package gputest

import "unsafe"

// Granule is the size of the virtual-memory allocator's smallest segment.
const Granule = 2 << 20

// Virtual reserves three granules, and maps the first two from separate allocations that cannot be shared.
func (l Library) Virtual() (address uintptr) {
	address = l.Reserve(3 * Granule)
	for at := address; at < address+2*Granule; at += Granule {
		l.Cleanup(l.Map(at, Granule, false))
	}
	return address
}

// Segments returns at least size bytes of the virtual-memory allocator's, in segments of one size.
func (l Library) Segments(size, segment int, shareable bool) (address uintptr) {
	size = (size + segment - 1) / segment * segment
	address = l.Reserve(size)
	for at := 0; at < size; at += segment {
		l.Cleanup(l.Map(address+uintptr(at), segment, shareable))
	}
	return address
}

// Reserve reserves addresses until the test ends.
func (l Library) Reserve(size int) (address uintptr) {
	l.Call("cuMemAddressReserve", uintptr(unsafe.Pointer(&address)), uintptr(size), 0, 0, 0)
	l.Cleanup(func() { l.Call("cuMemAddressFree", address, uintptr(size)) })
	return address
}

// Map creates a segment at a reserved address. A shareable one is made as PyTorch makes its expandable segments.
func (l Library) Map(address uintptr, size int, shareable bool) (unmap func()) {
	const pinned, posixFile, device, readWrite = 1, 1, 1, 3
	ordinal := int32(l.device.Ordinal)
	properties := [8]int32{pinned, 0, device, ordinal} // This mirrors CUmemAllocationProp.
	access := [3]int32{device, ordinal, readWrite}     // This mirrors CUmemAccessDesc.
	if shareable {
		properties[1] = posixFile
	}
	var handle uintptr
	l.Call("cuMemCreate", uintptr(unsafe.Pointer(&handle)), uintptr(size), uintptr(unsafe.Pointer(&properties)), 0)
	l.Call("cuMemMap", address, uintptr(size), 0, handle, 0)
	l.Call("cuMemRelease", handle)
	l.Call("cuMemSetAccess", address, uintptr(size), uintptr(unsafe.Pointer(&access)), 1)
	return func() { l.Call("cuMemUnmap", address, uintptr(size)) }
}
