package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
)

// seals keep the peer from resizing the file, which would turn a load from the
// mapping into SIGBUS.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// createSegment returns a sealed, zeroed file with no name in any file system.
func createSegment() (int, error) {
	fd, err := unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, segmentSize)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
		err = os.NewSyscallError("sealing a memfd", err)
	}
	if err != nil {
		sys.Close(fd)
		return -1, err
	}
	return fd, nil
}

// mapSegment maps a file that may come from the peer, if that is safe.
func mapSegment(fd int) ([]byte, error) {
	if got, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || got&seals != seals {
		return nil, errors.New("the shared segment is not a sealed memfd")
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	if st.Size != segmentSize {
		return nil, fmt.Errorf("the shared segment has %d bytes, not %d", st.Size, segmentSize)
	}
	// A file of huge pages would fault when their pool runs out.
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err == nil && fs.Type == unix.HUGETLBFS_MAGIC {
		return nil, errors.New("the shared segment is made of huge pages")
	}
	segment, err := unix.Mmap(fd, 0, segmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// Where the host gives shared memory huge pages, one touch would make the
	// whole segment resident. Kernels without them refuse the advice.
	_ = unix.Madvise(segment, unix.MADV_NOHUGEPAGE)
	return segment, nil
}

// freePages zeroes p and frees its pages in both processes. If that is
// forbidden they stay, which costs only memory.
func freePages(p []byte) { _ = unix.Madvise(p, unix.MADV_REMOVE) }
