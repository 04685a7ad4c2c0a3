package unixsock

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// A listener waits for the lock of its folder this often and this long. Another program may hold it for good.
const (
	lockTries = 100
	lockPause = 10 * time.Millisecond
)

// listener is a net.Listener whose connections are of type *Conn. Only one goroutine may call Accept.
type listener struct {
	socket  *net.UnixListener
	addr    addr
	callers uint64
	unlink  func()
}

// Listen listens at an address or a path. It replaces a socket file on which nobody listens, and no other file.
// Close removes the file, unless another has taken its place.
func Listen(address string) (net.Listener, error) {
	path, err := pathOf(address)
	if err != nil {
		return nil, err
	}
	l := &listener{addr: addrOf(path), unlink: func() {}}
	if isAbstract(path) {
		err = l.bind(path)
	} else {
		err = l.bindFile(path)
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

func (l *listener) bind(path string) (err error) {
	l.socket, err = net.ListenUnix(Network, &net.UnixAddr{Net: Network, Name: path})
	return err
}

func (l *listener) bindFile(path string) error {
	absolute := path // The process may be in another folder when it closes the listener.
	if !filepath.IsAbs(path) {
		here, err := syscall.Getwd()
		if err != nil {
			return err
		}
		absolute = here + "/" + path // Cleaning it would misread ".." after a symbolic link.
	}
	folder, _ := filepath.Split(absolute)
	defer lockFolder(folder)()
	err := l.bind(path)
	if errors.Is(err, syscall.EADDRINUSE) {
		if why := removeStale(path); why != nil {
			return fmt.Errorf("%w: %w", syscall.EADDRINUSE, why)
		}
		err = l.bind(path)
	}
	if err != nil {
		return err
	}
	l.socket.SetUnlinkOnClose(false)
	own, _ := os.Lstat(absolute) // If this fails, no file is the same as it.
	l.unlink = sync.OnceFunc(func() {
		if now, err := os.Lstat(absolute); err == nil && os.SameFile(own, now) {
			_ = os.Remove(absolute) // If it stays, the next listener replaces it.
		}
	})
	return nil
}

// lockFolder keeps two listeners that start at once from taking each other's new file for a stale one.
// It does without the lock if that cannot be had.
func lockFolder(path string) (unlock func()) {
	folder, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return func() {}
	}
	fd := int(folder.Fd())
	for range lockTries {
		if !errors.Is(syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK) {
			break
		}
		time.Sleep(lockPause)
	}
	return func() { _ = folder.Close() } // Nothing was written to it.
}

// removeStale removes the socket file of a listener that has ended, or says why the file at path is not one.
func removeStale(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return errors.New("the file there is not a socket")
	}
	conn, err := net.DialUnix(Network, nil, &net.UnixAddr{Net: Network, Name: path})
	switch {
	case err == nil:
		_ = conn.Close() // Nothing was written to it.
		return errors.New("another listener is there")
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case !errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("another listener may be there (%s)", err.Error())
	}
	return os.Remove(path)
}

// Accept numbers the callers, since they have no addresses to tell them apart.
func (l *listener) Accept() (net.Conn, error) {
	conn, err := l.socket.AcceptUnix()
	if err != nil {
		return nil, err
	}
	l.callers++
	return &Conn{UnixConn: conn, local: l.addr, remote: addr(fmt.Sprintf("caller %d of %s", l.callers, l.addr))}, nil
}

func (l *listener) Addr() net.Addr { return l.addr }

// Close removes the file first, since until the socket closes no other listener would replace it.
func (l *listener) Close() error {
	l.unlink()
	return l.socket.Close()
}
