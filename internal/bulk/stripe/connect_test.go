package stripe

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/sys/headroom"
)

// takeSpareDescriptors leaves the process enough descriptors for what is required, and none for what is optional,
// until the test ends.
func takeSpareDescriptors(t *testing.T) {
	const most = 256
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: most, Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) })
	// The reserve is 32, and what is optional leaves twice that. A new descriptor has the lowest free number.
	for range most {
		file := must(os.Open(os.DevNull))
		t.Cleanup(func() { _ = file.Close() })
		if file.Fd() >= most-48 {
			break
		}
	}
	// Where measuring is slow, headroom keeps a measurement for some milliseconds.
	for range 1000 {
		if headroom.DescriptorsFor(headroom.Optional, 0) != nil {
			return
		}
		time.Sleep(time.Millisecond)
	}
	t.Fatal("there are still descriptors to spare")
}

// The sets of many endpoints can all be opened before any of their stripes takes a descriptor.
func TestStripeDoesNotDialIntoTheReserve(t *testing.T) {
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	defer l.Close()
	plan := Plan{Stripes: 1, Dialled: true, Listener: l.Addr().(*net.TCPAddr).AddrPort()}
	s := newSet(New(t.Context(), plan, noDriver{}), nil)
	s.invite(0)
	takeSpareDescriptors(t)
	conn, err := s.stripes[0].dial()
	if err == nil {
		conn.Close()
	}
	if !errors.Is(err, headroom.ErrLimit) {
		t.Fatalf("got %v, want a limit", err)
	}
}

// Stripes that dial at once can be granted the same descriptors, and a listener accepts a caller before it
// knows that to be a stripe.
func TestStripeThatCutsIntoTheReserveIsClosed(t *testing.T) {
	conn := connected(t)[1]
	plan := Plan{Stripes: 1, PeerTimeout: time.Minute, RemotePeerTimeout: time.Minute}
	s := newSet(New(t.Context(), plan, noDriver{}), nil).stripes[0]
	s.accepted <- conn
	takeSpareDescriptors(t)
	if _, _, err := s.connect(); !errors.Is(err, headroom.ErrLimit) {
		t.Fatalf("got %v, want a limit", err)
	}
	if err := conn.Close(); !errors.Is(err, net.ErrClosed) {
		t.Fatal("the stripe kept its descriptor")
	}
}
