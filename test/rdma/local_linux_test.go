package rdma

import (
	"context"
	"errors"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestCardKeepsLocalMemoryRegisteredUntilClose(t *testing.T) {
	r := onCard(t, "none")
	const size, part = 4 << 20, 1 << 20
	a, b := r.PairWith(weft.Config{Rails: 1})
	peers := make([]byte, part)
	r.Pass(a, b, weft.Bytes(peers), weft.Bytes(peers))
	base := pinnedBytes(r)
	mapping, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	r.OK(err)
	buf := weft.Bytes(mapping)
	sends := func(id int) {
		copy(mapping[id%4*part:], rig.Payload(id, part))
		r.Pass(a, b, buf.Slice(id%4*part, size).Slice(0, part), weft.Bytes(peers))
		r.Same("what was sent", peers, rig.Payload(id, part))
	}
	requirePinned := func(want int) {
		r.Helper()
		if got := pinnedBytes(r) - base; got != want {
			r.Fatalf("%d bytes are registered, want %d", got, want)
		}
	}

	// The first receive registers all of it. A second registration would never return.
	registration, err := weft.RegisterLocal(buf)
	r.OK(err)
	r.Pass(b, a, weft.Bytes(peers), buf.Slice(0, part))
	awaitRegistration, release := holdRegistrations(r)
	for id := range 4 {
		sends(id)
		requirePinned(size)
	}
	release()
	r.OK(registration.Close())
	requirePinned(0)

	// The addresses get new pages.
	r.OK(unix.Madvise(mapping, unix.MADV_DONTNEED))
	sends(4)
	requireCounts(r, a, 7, 0)

	// The memory is unmapped while a registration for a cancelled send is being made.
	r.Eventually("the one transfer's registration ends", func() bool { return pinnedBytes(r) == base })
	registration, err = weft.RegisterLocal(buf)
	r.OK(err)
	_, release = holdRegistrations(r)
	var send, receive weft.Request
	r.OK(a.StartSend(&send, 1, buf.Slice(0, part)))
	r.OK(b.StartRecv(&receive, weft.Match{Tag: 1}, weft.Bytes(peers)))
	awaitRegistration()
	send.Cancel()
	r.Fails(&send, context.Canceled)
	r.OK(errors.Join(registration.Close(), unix.Munmap(mapping)))
	release()
	r.Fails(&receive, weft.ErrInterrupted)
	r.Talks(a, b)
	r.Eventually("nothing stays registered", func() bool { return pinnedBytes(r) == base })
	runtime.KeepAlive(peers)
}
