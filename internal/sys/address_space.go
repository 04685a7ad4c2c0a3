package sys

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// AddressSpace returns the size of the process's virtual address space in bytes, up to 128 TiB. Some arm64
// kernels give a process only 512 GiB.
var AddressSpace = sync.OnceValue(func() int {
	const most = 1 << 47
	for size := most; size > 1<<32; size /= 2 {
		// The kernel places the page in the upper half, at the hint or near the top, if that half exists.
		hint := unsafe.Add(nil, size/4*3)
		page, err := unix.MmapPtr(-1, 0, hint, 1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			break
		}
		_ = unix.MunmapPtr(page, 1) // It fails only for what is not a mapping.
		if uintptr(page) >= uintptr(size/2) {
			return size
		}
	}
	return most
})
