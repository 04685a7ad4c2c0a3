package sys

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SizeSeals keep a peer from resizing a file, which would turn a load from its
// mapping into SIGBUS.
const SizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// CreateShared returns a zeroed memfd file and its mapping. The size is sealed, and with readOnly no later
// mapping can write.
func CreateShared(size int, readOnly bool) (file int, memory []byte, err error) {
	file, err = unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, nil, os.NewSyscallError("memfd_create", err)
	}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(file, int64(size))); err == nil {
		memory, err = mapFile(file, size, true)
	}
	if err == nil {
		err = seal(file, readOnly)
		if err == nil {
			return file, memory, nil
		}
		Unmap(memory)
	}
	Close(file)
	return -1, nil, err
}

func seal(file int, readOnly bool) error {
	seals := SizeSeals
	if readOnly {
		seals |= unix.F_SEAL_FUTURE_WRITE
	}
	_, err := unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, seals)
	if err != nil || !readOnly {
		return os.NewSyscallError("sealing a memfd", err)
	}
	// gVisor accepts any seal, whether or not it enforces it.
	page, err := mapFile(file, 1, true)
	if err != nil {
		return nil //nolint:nilerr // The refusal is what the seal is for.
	}
	Unmap(page)
	return errors.New("this kernel does not enforce the seal that keeps a shared file read-only")
}

// MapShared maps a file that comes from a peer, after checking that the peer cannot make its pages fault.
func MapShared(file, size int, writable bool) ([]byte, error) {
	if got, err := unix.FcntlInt(uintptr(file), unix.F_GET_SEALS, 0); err != nil || got&SizeSeals != SizeSeals {
		return nil, errors.New("the shared file is not a sealed memfd")
	}
	var st unix.Stat_t
	if err := unix.Fstat(file, &st); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	if st.Size != int64(size) {
		return nil, fmt.Errorf("the shared file has %d bytes, not %d", st.Size, size)
	}
	// A file of huge pages would fault when their pool runs out.
	var fs unix.Statfs_t
	if err := unix.Fstatfs(file, &fs); err == nil && fs.Type == unix.HUGETLBFS_MAGIC {
		return nil, errors.New("the shared file is made of huge pages")
	}
	return mapFile(file, size, writable)
}

func mapFile(file, size int, writable bool) ([]byte, error) {
	access := unix.PROT_READ
	if writable {
		access |= unix.PROT_WRITE
	}
	memory, err := unix.Mmap(file, 0, size, access, unix.MAP_SHARED)
	return memory, os.NewSyscallError("mmap", err)
}

// FreePages zeroes part of a shared mapping and frees its pages in every process. It reports false, and
// the pages stay as they are, if the file is sealed against writes or the kernel lacks the call, as gVisor does.
func FreePages(p []byte) bool { return unix.Madvise(p, unix.MADV_REMOVE) == nil }

// ClearPages zeroes a shared file from offset on, through its whole mapping. It does not touch the pages
// that the file lacks, since even a load would allocate them.
func ClearPages(file int, whole []byte, offset int) {
	for offset < len(whole) {
		start, err := unix.Seek(file, int64(offset), unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return // Only a hole is left.
		}
		end, holeErr := unix.Seek(file, start, unix.SEEK_HOLE)
		if err != nil || holeErr != nil {
			clearByReading(file, whole, offset)
			return
		}
		clear(whole[start:end])
		offset = int(end)
	}
}

// clearByReading is ClearPages for a kernel without SEEK_HOLE. It reads the file, which allocates nothing for a
// hole, and clears only the parts that are not zero.
func clearByReading(file int, whole []byte, offset int) {
	const step = 64 << 10
	got := make([]byte, step)
	zeros := make([]byte, step)
	for part := range slices.Chunk(whole[offset:], step) {
		n, err := unix.Pread(file, got, int64(offset))
		if err != nil || !bytes.Equal(got[:n], zeros[:len(part)]) {
			clear(part)
		}
		offset += step
	}
}

// SendFile writes p, which is not empty, and a descriptor to a Unix socket.
func SendFile(socket int, p []byte, file int) error {
	err := unix.Sendmsg(socket, p, unix.UnixRights(file), nil, unix.MSG_NOSIGNAL)
	return os.NewSyscallError("passing a descriptor", err)
}

// RecvFile is Recv for a Unix socket, whose bytes may bring a descriptor. The
// file is -1 if they brought none, or the process has no room for it.
func RecvFile(socket int, p []byte) (n, file int, err error) {
	// This is a struct cmsghdr with room for just one descriptor, so the kernel closes any others.
	var control struct {
		header unix.Cmsghdr
		file   int32
	}
	iov := unix.Iovec{Base: &p[0]}
	iov.SetLen(len(p))
	msg := unix.Msghdr{Iov: &iov, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&control))}
	msg.SetControllen(unix.CmsgLen(4))
	const flags = unix.MSG_DONTWAIT | unix.MSG_CMSG_CLOEXEC
	got, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(socket), uintptr(unsafe.Pointer(&msg)), flags)
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return 0, -1, ErrAgain
	case errno != 0:
		return 0, -1, errno
	case control.header.Level != unix.SOL_SOCKET || control.header.Type != unix.SCM_RIGHTS:
		return int(got), -1, nil
	}
	return int(got), int(control.file), nil
}
