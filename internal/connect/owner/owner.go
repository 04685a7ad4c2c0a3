// Package owner finds which user owns the other end of a TCP or Unix connection within this host.
//
// It asks the kernel, which records the user that opened each socket, so the other end has no say.
package owner

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/weftcomm/weft/internal/connect/unixsock"
)

// ErrNoSocket means that no process of this network namespace holds the socket.
var ErrNoSocket = errors.New("its socket is closed, or is not on this host")

// ends names a socket. A listening one has a remote port of 0.
type ends struct {
	local, remote netip.AddrPort
}

// newEnds gives an IPv4 address the same form whichever family its socket has.
func newEnds(local, remote netip.AddrPort) ends {
	plain := func(a netip.AddrPort) netip.AddrPort {
		if a.Port() == 0 {
			return netip.AddrPort{}
		}
		return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
	}
	return ends{plain(local), plain(remote)}
}

// source is one way to ask the kernel.
type source interface {
	// uid fails with ErrNoSocket unless a process holds a socket with exactly these ends.
	uid(ends) (uint32, error)
	close()
}

// Finder answers for the callers of one listener. It is safe for concurrent use.
type Finder struct {
	source source // It is nil for a Unix socket, which knows its own peer.

	// unmapped is what the kernel reports for every user that this user namespace cannot name.
	// It is nil if there are no such users.
	unmapped *uint32
}

// NewFinder returns a Finder for the socket that listens at this address. The calling thread
// must be in that socket's network namespace.
func NewFinder(listener net.Addr) (*Finder, error) {
	unmapped, err := unmappedUID()
	if err != nil {
		return nil, err
	}
	if listener.Network() == unixsock.Network {
		return &Finder{unmapped: unmapped}, nil
	}
	own := newEnds(listener.(*net.TCPAddr).AddrPort(), netip.AddrPort{})
	var failures error
	for _, open := range sources {
		s, err := openChecked(open, own)
		if err == nil {
			return &Finder{source: s, unmapped: unmapped}, nil
		}
		if failures != nil {
			err = fmt.Errorf("%w, and %w", failures, err)
		}
		failures = err
	}
	return nil, failures
}

// openChecked opens a source, and checks that it gives the right owner for a socket of this process.
func openChecked(open func() (source, error), known ends) (source, error) {
	s, err := open()
	if err != nil {
		return nil, err
	}
	uid, err := s.uid(known)
	switch {
	case errors.Is(err, ErrNoSocket):
		err = errors.New("the kernel does not list the listener's own socket")
	case err == nil && int(uid) != os.Geteuid():
		err = fmt.Errorf("the kernel lists the listener's own socket as user %d's", uid)
	case err == nil:
		return s, nil
	}
	s.close()
	return nil, err
}

// Caller returns the user id of the other end of a connection that the listener has accepted.
// The answer holds only if a later write to conn succeeds, since the ends of a connection that
// has been reset can pass to another.
func (f *Finder) Caller(conn net.Conn) (int, error) {
	uid, err := f.uid(conn)
	if err != nil {
		return 0, err
	}
	if f.unmapped != nil && uid == *f.unmapped {
		return 0, fmt.Errorf("its user id is %d, which stands for every user outside this user namespace", uid)
	}
	return int(uid), nil
}

func (f *Finder) uid(conn net.Conn) (uint32, error) {
	if local, ok := conn.(*unixsock.Conn); ok {
		uid, _, err := local.Peer()
		return uint32(uid), err
	}
	return f.source.uid(newEnds(conn.RemoteAddr().(*net.TCPAddr).AddrPort(), conn.LocalAddr().(*net.TCPAddr).AddrPort()))
}

// Close frees what the Finder holds. No call of Caller may be under way, or follow.
func (f *Finder) Close() {
	if f.source != nil {
		f.source.close()
	}
}
