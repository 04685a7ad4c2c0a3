package owner

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// dialAs connects a socket of this family that belongs to the user.
func dialAs(t *testing.T, user, family int, to netip.AddrPort) *os.File {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := unix.Setfsuid(user)
	if err != nil {
		testproc.Skip(t, "setfsuid: "+err.Error())
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	_ = unix.Setfsuid(os.Geteuid())
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if family == unix.AF_INET {
		address = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	err = errors.Join(err, unix.Connect(fd, address))
	if err != nil {
		t.Fatal(err)
	}
	return os.NewFile(uintptr(fd), "socket")
}

// onEachSource runs a test with a listener at host, for each way to ask the kernel.
func onEachSource(t *testing.T, host string, test func(*testing.T, *Finder, *net.TCPListener)) {
	for name, open := range map[string]func() (source, error){"sock_diag": openDiag, "proc": openProc} {
		t.Run(name, func(t *testing.T) {
			l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(host), 0)))
			if err != nil {
				testproc.Skip(t, err.Error())
			}
			defer l.Close()
			s, err := open()
			if err != nil {
				testproc.Skip(t, err.Error())
			}
			defer s.close()
			test(t, &Finder{source: s}, l)
		})
	}
}

func TestCallerIsFoundOnlyWhileItHoldsItsSocket(t *testing.T) {
	users := []int{os.Geteuid()}
	if os.Geteuid() == 0 {
		users = append(users, 12345)
	}
	for name, c := range map[string]struct {
		host   string
		family int
	}{
		"IPv4":        {"127.0.0.1", unix.AF_INET},
		"IPv4-mapped": {"127.0.0.1", unix.AF_INET6},
		"IPv6":        {"::1", unix.AF_INET6},
	} {
		t.Run(name, func(t *testing.T) {
			onEachSource(t, c.host, func(t *testing.T, f *Finder, l *net.TCPListener) {
				for _, user := range users {
					socket := dialAs(t, user, c.family, l.Addr().(*net.TCPAddr).AddrPort())
					conn := must(l.Accept())
					uid, err := f.Caller(conn)
					if err != nil || uid != user {
						t.Errorf("user %d is taken for %d: %v", user, uid, err)
					}
					_ = socket.Close()
					_, _ = conn.Read(make([]byte, 1)) // It waits for the close.
					uid, err = f.Caller(conn)
					if !errors.Is(err, ErrNoSocket) {
						t.Errorf("a closed socket is user %d's: %v", uid, err)
					}
					conn.Close()
				}
			})
		})
	}
}

func TestListenerIsNotTakenForAConnectionFromItsPort(t *testing.T) {
	onEachSource(t, "127.0.0.1", func(t *testing.T, f *Finder, l *net.TCPListener) {
		at := l.Addr().(*net.TCPAddr).AddrPort()
		_, err := f.source.uid(newEnds(at, netip.AddrPort{}))
		if err != nil {
			t.Errorf("the listener itself: %v", err)
		}
		uid, err := f.source.uid(newEnds(at, netip.MustParseAddrPort("127.0.0.1:1")))
		if !errors.Is(err, ErrNoSocket) {
			t.Errorf("a connection that does not exist is user %d's: %v", uid, err)
		}
	})
}
