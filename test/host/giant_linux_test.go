package host

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/rig"
)

var giantRole = rig.PeerRole("giant", func(ctx context.Context, ep *weft.Endpoint) error {
	buf, err := mapGiant()
	if err != nil {
		return err
	}
	for at := 0; at < giant; at += giantStep {
		binary.LittleEndian.PutUint64(buf[at:], uint64(at)+1)
	}
	buf[giant-1] = 0x77
	return errors.Join(ep.Send(ctx, 1, weft.Bytes(buf)), ep.Close())
})

const giant, giantStep = 4<<30 + 12345, 16<<20 - 8

// mapGiant returns a buffer of giant bytes that takes little memory. Only the pages that hold a mark or the
// last byte are its own. All the rest is one small file, mapped over and over.
func mapGiant() (buf []byte, err error) {
	const fileSize, readWrite = 2 << 20, unix.PROT_READ | unix.PROT_WRITE
	file, err := unix.MemfdCreate("giant", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer sys.Close(file)
	buf, err = unix.Mmap(-1, 0, giant, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err = errors.Join(err, unix.Ftruncate(file, fileSize)); err != nil {
		return nil, err
	}
	replace := func(from, to, file, flags int) {
		from -= from % os.Getpagesize()
		_, failed := unix.MmapPtr(file, 0, unsafe.Pointer(&buf[from]), uintptr(to-from), readWrite, flags|unix.MAP_FIXED)
		err = errors.Join(err, failed)
	}
	for at := 0; at < giant; at += fileSize {
		replace(at, min(at+fileSize, giant), file, unix.MAP_SHARED|unix.MAP_POPULATE)
	}
	for at := 0; at < giant; at += giantStep {
		replace(at, at+8, -1, unix.MAP_ANON|unix.MAP_PRIVATE)
	}
	replace(giant-1, giant, -1, unix.MAP_ANON|unix.MAP_PRIVATE)
	return buf, err
}

func TestMessageBeyondFourGiB(t *testing.T) {
	if sys.Race || testing.Short() {
		t.Skip("it moves over 4 GiB on each path")
	}
	buf, err := mapGiant()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(buf) }()
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, _ := r.Spawn(giantRole)
		st, err := ep.Recv(r.Ctx, 1, weft.Bytes(buf))
		r.OK(err)
		if st.Len != giant || buf[giant-1] != 0x77 {
			r.Fatalf("got %d bytes, the last %#x", st.Len, buf[giant-1])
		}
		buf[giant-1] = 0
		for at := 0; at < giant; at += giantStep {
			if got := binary.LittleEndian.Uint64(buf[at:]); got != uint64(at)+1 {
				r.Fatalf("the mark at %d is %d", at, got)
			}
			clear(buf[at : at+8])
		}
	})
}
