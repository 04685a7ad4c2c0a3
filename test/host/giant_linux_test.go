package host

import (
	"context"
	"encoding/binary"
	"errors"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/rig"
)

var giantRole = rig.PeerRole("giant", func(ctx context.Context, ep *weft.Endpoint) error {
	buf, err := mapGiant(unix.MADV_POPULATE_READ) // Most of it stays the kernel's page of zeros.
	if err != nil {
		return err
	}
	for at := 0; at < giant; at += giantStep {
		binary.LittleEndian.PutUint64(buf[at:], uint64(at)+1)
	}
	buf[giant-1] = 0x77
	return errors.Join(ep.Send(ctx, 1, weft.Bytes(buf)), ep.Close())
})

const giant, giantStep = 4<<30 + 12345, 1<<20 - 8

// mapGiant returns memory for the message. The advice saves page faults, which would take most of the time.
func mapGiant(advice int) ([]byte, error) {
	buf, err := syscall.Mmap(-1, 0, giant, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err == nil {
		_ = syscall.Madvise(buf, advice) // Without it the test is only slower.
	}
	return buf, err
}

func TestMessageBeyondFourGiB(t *testing.T) {
	if sys.Race || testing.Short() {
		t.Skip("it needs over 4 GiB of memory")
	}
	buf, err := mapGiant(unix.MADV_HUGEPAGE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Munmap(buf) }()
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
