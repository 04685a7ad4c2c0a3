package tcp

import (
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/transport"
)

func TestALinkWithinAHostIsNotPaced(t *testing.T) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	c, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	link, err := connect(transport.Setup{Conn: c, PeerTimeout: time.Minute, RemotePeerTimeout: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	defer link.Close()
	if name, err := unix.GetsockoptString(link.Fd(), unix.IPPROTO_TCP, unix.TCP_CONGESTION); name != "reno" {
		t.Errorf("the congestion control is %q, %v", name, err)
	}
}

func TestOnlyAHostsOwnAddressesAreWithinIt(t *testing.T) {
	local := &net.TCPAddr{IP: net.ParseIP("192.0.2.1")}
	for remote, want := range map[string]bool{"192.0.2.1": true, "127.0.0.2": true, "::1": true, "192.0.2.2": false} {
		if got := WithinHost(local, &net.TCPAddr{IP: net.ParseIP(remote)}); got != want {
			t.Errorf("%s: got %v", remote, got)
		}
	}
}

func TestOnlyASocketForLoopbackLosesItsPacingBeforeItConnects(t *testing.T) {
	cases := map[string]bool{"127.0.0.1:1": true, "[::1]:1": true, "192.0.2.1:1": false, ":1": false}
	for address, prepared := range cases {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			t.Fatal(err)
		}
		file := os.NewFile(uintptr(fd), "socket")
		want, _ := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		if prepared {
			want = "reno"
		}
		raw, _ := file.SyscallConn()
		err = Prepare(raw, address)
		if got, _ := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION); got != want || err != nil {
			t.Errorf("for %s the congestion control is %q, want %q: %v", address, got, want, err)
		}
		_ = file.Close()
	}
}
