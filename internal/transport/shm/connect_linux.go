package shm

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
)

// The listener's token is the name of an abstract socket, which leaves no
// file, and a secret. Anyone on the host can see the name; the secret shows
// that the caller is the peer of this handshake.
const (
	nameSize   = 16
	secretSize = 16

	// maxCallers is how many connections may wait on the socket.
	maxCallers = 64
)

// passing is held while a handshake has a segment's file open, which involves no wait for the peer.
// Otherwise a burst of handshakes would hold one each, and use up the process's reserve of descriptors.
var passing sync.Mutex

// Provider returns the transport.
func Provider() transport.Provider {
	return transport.Provider{
		Name:    "shm",
		Private: true, // Its data stays with one user on one host.
		Probe:   func() error { return headroom.Probe(probe) },
		Connect: connect,
	}
}

func probe() error {
	file, segment, err := headroom.CreateShared(segmentSize, false)
	if err != nil {
		return err
	}
	sys.Close(file)
	headroom.Unmap(segment)
	socket, err := newSocket()
	if err != nil {
		return err
	}
	sys.Close(socket)
	return nil
}

func connect(s transport.Setup) (transport.Link, error) {
	// Each side opens a socket, and for a moment the segment's file.
	if err := headroom.Descriptors(2); err != nil {
		return nil, err
	}
	if s.Dialled {
		return call(s.Tokens)
	}
	return answer(s.Tokens)
}

func call(talk transport.TokenExchange) (transport.Link, error) {
	token, err := talk.ReceiveToken()
	if err != nil {
		return nil, err
	}
	if len(token) != nameSize+secretSize {
		return nil, fmt.Errorf("the peer's token has %d bytes, not %d", len(token), nameSize+secretSize)
	}
	link, err := passSegment(token)
	if err != nil {
		return nil, err
	}
	err = talk.SendToken(nil)
	if err != nil {
		link.Close()
		return nil, err
	}
	return link, nil
}

// passSegment makes the segment and passes it to the listener's socket.
func passSegment(token []byte) (_ transport.Link, err error) {
	passing.Lock()
	defer passing.Unlock()
	// Other handshakes may have taken what could be spared when this one began.
	err = headroom.Descriptors(2)
	if err != nil {
		return nil, err
	}
	socket, err := newSocket()
	if err != nil {
		return nil, err
	}
	defer closeOnError(socket, &err)
	switch err := unix.Connect(socket, address(token)); {
	case errors.Is(err, unix.ECONNREFUSED):
		return nil, errors.New("the two processes are on different hosts or in different network namespaces")
	case errors.Is(err, unix.EAGAIN):
		return nil, fmt.Errorf("%w: the peer's Unix socket has %d callers waiting", headroom.ErrLimit, maxCallers)
	case err != nil:
		return nil, os.NewSyscallError("connecting to a Unix socket", err)
	}
	if err := sameUser(socket); err != nil {
		return nil, err
	}
	file, segment, err := headroom.CreateShared(segmentSize, false)
	if err != nil {
		return nil, err
	}
	defer sys.Close(file)
	err = sys.SendFile(socket, token[nameSize:], file)
	if err != nil {
		headroom.Unmap(segment)
		return nil, err
	}
	return newLink(segment, socket, true), nil
}

// answer waits only on the handshake. When the peer has spoken there, its
// descriptor is already queued, so no other caller can hold this up.
func answer(talk transport.TokenExchange) (transport.Link, error) {
	token := make([]byte, nameSize+secretSize)
	_, _ = rand.Read(token) // never fails
	door, err := newSocket()
	if err != nil {
		return nil, err
	}
	defer sys.Close(door)
	if err := unix.Bind(door, address(token)); err != nil {
		return nil, os.NewSyscallError("binding a Unix socket", err)
	}
	if err := unix.Listen(door, maxCallers); err != nil {
		return nil, os.NewSyscallError("listening on a Unix socket", err)
	}
	if err := talk.SendToken(token); err != nil {
		return nil, err
	}
	if _, err := talk.ReceiveToken(); err != nil {
		return nil, err
	}
	// A stranger can queue a descriptor whose last close blocks, so its socket is closed without the lock.
	var rejected []int
	defer func() {
		for _, socket := range rejected {
			sys.Close(socket)
		}
	}()
	passing.Lock()
	defer passing.Unlock()
	reason := errors.New("the peer never reached this side's Unix socket")
	for range maxCallers + 1 {
		socket, _, err := unix.Accept4(door, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		if err != nil {
			return nil, os.NewSyscallError("accepting on a Unix socket", err)
		}
		var segment []byte
		segment, reason = receiveSegment(socket, token[nameSize:])
		if reason == nil {
			return newLink(segment, socket, false), nil
		}
		rejected = append(rejected, socket)
		if headroom.IsShortage(reason) {
			break
		}
	}
	return nil, reason
}

func receiveSegment(socket int, secret []byte) ([]byte, error) {
	if err := sameUser(socket); err != nil {
		return nil, err
	}
	got := make([]byte, secretSize)
	n, file, err := sys.RecvFile(socket, got)
	if err != nil {
		return nil, os.NewSyscallError("receiving a descriptor", err)
	}
	if file >= 0 {
		defer sys.Close(file)
	}
	switch {
	case subtle.ConstantTimeCompare(got[:n], secret) != 1:
		return nil, errors.New("the caller on the Unix socket is not the peer")
	case file < 0:
		return nil, fmt.Errorf("the segment's descriptor did not arrive: %w", unix.EMFILE)
	}
	return headroom.MapShared(headroom.Required, file, segmentSize, true)
}

func sameUser(socket int) error {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return os.NewSyscallError("reading the peer's credentials", err)
	}
	if me := os.Geteuid(); int(peer.Uid) != me {
		return fmt.Errorf("the two processes run as different users (%d and %d)", me, peer.Uid)
	}
	return nil
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, os.NewSyscallError("opening a Unix socket", err)
}

// address has a fixed prefix, so that a peer cannot aim this side at some
// other program's socket.
func address(token []byte) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@weft-" + hex.EncodeToString(token[:nameSize])}
}

func closeOnError(fd int, err *error) {
	if *err != nil {
		sys.Close(fd)
	}
}
