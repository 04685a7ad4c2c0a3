package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/wire"
)

// fileMark is the byte on which an offered descriptor crosses the wake-up socket, ahead of the frame that
// refers to it.
const fileMark = 1

// drainReads bounds the search for a descriptor among a peer's wake-up bytes.
const drainReads = 64

var errNoFile = errors.New("its descriptor did not arrive; the limit on open files may be reached")

func (l *link) Offer(file int) error { return sys.SendFile(l.socket, []byte{fileMark}, file) }

func (l *link) Map(size int, writable bool) (*mapped.View, error) {
	o := l.nextOffer()
	if o.lost != nil {
		return nil, o.lost
	}
	defer sys.Close(o.file)
	return mapped.Open(o.file, size, writable, &l.quota)
}

func (l *link) TakeFile() (int, error) {
	o := l.nextOffer()
	if o.lost != nil {
		return -1, o.lost
	}
	// The file may have been admitted as required, for Map, which closes it at once. This caller keeps it.
	err := headroom.ConfirmDescriptors(headroom.Optional)
	if err != nil {
		sys.Close(o.file)
		return -1, err
	}
	return o.file, nil
}

// isGPUMemory reports whether a file is of NVIDIA's driver, as one is that CUDA has exported.
func isGPUMemory(file int) bool {
	const nvidiaMajor = 195
	var st unix.Stat_t
	return unix.Fstat(file, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFCHR && unix.Major(st.Rdev) == nvidiaMajor
}

func (l *link) nextOffer() offer {
	l.socketMu.Lock()
	defer l.socketMu.Unlock()
	for i := 0; len(l.files) == 0; i++ {
		if err := l.readSocket(); err != nil || i == drainReads {
			return offer{lost: errNoFile}
		}
	}
	o := l.files[0]
	l.files = l.files[1:]
	return o
}

// readSocket reads the wake-up socket once, and keeps any descriptor that came. The kernel ends a read at the
// byte that carries one. The caller holds socketMu.
func (l *link) readSocket() error {
	defer l.port.wake(l.doorbell)
	var buf [64]byte
	n, file, err := sys.RecvFile(l.socket, buf[:])
	switch {
	case err != nil:
		return err
	case n == 0:
		return unix.ECONNRESET
	case buf[n-1] == fileMark && len(l.files) < wire.MaxReads+wire.MaxShares:
		l.files = append(l.files, l.keep(file))
	case file >= 0:
		sys.Close(file)
	}
	return nil
}

// keep returns the offer for a descriptor that has arrived. It closes the descriptor if mayHold refuses it.
func (l *link) keep(file int) offer {
	if file < 0 {
		return offer{lost: errNoFile}
	}
	err := l.mayHold(file)
	if err != nil {
		sys.Close(file)
		return offer{lost: err}
	}
	return offer{file: file}
}

func (l *link) mayHold(file int) error {
	// Any other file could hide the peer's death: it may be the peer's own end of the socket.
	_, err := unix.FcntlInt(uintptr(file), unix.F_GET_SEALS, 0)
	if err != nil && !isGPUMemory(file) {
		return errors.New("what the peer passed is not shared memory")
	}
	// A peer that queues many must not use up the descriptors that connections need.
	need := headroom.Optional
	if len(l.files) == 0 {
		need = headroom.Required
	}
	return headroom.DescriptorsFor(need, 1)
}

// smallPages keeps one touch from making a whole segment resident, where the
// host gives shared memory huge pages. Kernels without them refuse the advice.
func smallPages(segment []byte) { _ = unix.Madvise(segment, unix.MADV_NOHUGEPAGE) }
