package sys

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// MapHuge is MapPrivate with the kernel's reserved huge pages of the default size. It rounds size up to whole ones.
func MapHuge(size int) ([]byte, error) {
	info := sysfs.Root{FS: os.DirFS("/")}.Text("proc/meminfo")
	var page int
	if _, err := fmt.Sscan(sysfs.After(info, "Hugepagesize:"), &page); err != nil || page == 0 {
		return nil, errors.New("the kernel has no huge pages")
	}
	page <<= 10
	const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_HUGETLB
	memory, err := unix.Mmap(-1, 0, (size+page-1)/page*page, unix.PROT_READ|unix.PROT_WRITE, flags)
	return memory, os.NewSyscallError("mmap", err)
}
