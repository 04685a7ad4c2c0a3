package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mapped"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// An offered descriptor crosses the wake-up socket on a byte of its own, ahead
// of the frame that speaks of it.
const fileMark = 1

// drainReads bounds the search for a descriptor among a peer's bells.
const drainReads = 64

var errNoFile = errors.New("its descriptor did not arrive; the limit on open files may be reached")

func (l *link) Offer(file int) error { return sys.SendFile(l.socket, []byte{fileMark}, file) }

func (l *link) Map(size int, writable bool) (*mapped.View, error) {
	for i := 0; len(l.files) == 0; i++ {
		if err := l.drain(); err != nil || i == drainReads {
			return nil, errNoFile
		}
	}
	file := l.files[0]
	if l.files = l.files[1:]; file < 0 {
		return nil, errNoFile
	}
	defer sys.Close(file)
	return mapped.Open(file, size, writable, &l.quota)
}

// drain reads the socket once, and keeps the descriptor that came. A read ends
// at the byte that brings one.
func (l *link) drain() error {
	var rings [64]byte
	n, file, err := sys.RecvFile(l.socket, rings[:])
	switch {
	case err != nil:
		return err
	case n == 0:
		return unix.ECONNRESET
	case rings[n-1] == fileMark && len(l.files) < wire.MaxAsks+wire.MaxShares:
		l.files = append(l.files, memoryOnly(file))
	case file >= 0:
		sys.Close(file)
	}
	return nil
}

// memoryOnly closes a file that is not shared memory, and returns -1 for it. To keep
// any other could hide the peer's death: it may be the peer's own end of the socket.
func memoryOnly(file int) int {
	if file >= 0 {
		if _, err := unix.FcntlInt(uintptr(file), unix.F_GET_SEALS, 0); err != nil {
			sys.Close(file)
			return -1
		}
	}
	return file
}

// smallPages keeps one touch from making a whole segment resident, where the
// host gives shared memory huge pages. Kernels without them refuse the advice.
func smallPages(segment []byte) { _ = unix.Madvise(segment, unix.MADV_NOHUGEPAGE) }
