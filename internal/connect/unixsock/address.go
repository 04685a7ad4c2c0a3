// Package unixsock listens on and dials the Unix sockets that a handshake can run on in place of TCP.
package unixsock

import (
	"errors"
	"fmt"
	"net"
	"runtime"
	"strings"
	"syscall"
)

// Network is the name that package net has for these sockets.
const Network = "unix"

const (
	scheme         = "unix:"
	abstractScheme = "unix-abstract:"

	// maxPath is what a socket address has room for, beside the NUL at its end.
	maxPath = len(syscall.RawSockaddrUnix{}.Path) - 1
)

// IsAddress reports whether an address is a Unix socket's. "unix:7400" is not, since it names a host and a port.
func IsAddress(address string) bool {
	rest, found := strings.CutPrefix(address, scheme)
	isPort := rest != "" && strings.Trim(rest, "0123456789") == ""
	return found && !isPort || strings.HasPrefix(address, abstractScheme)
}

// pathOf returns the path in an address, as package net takes it. An address with no scheme is a path already.
func pathOf(address string) (string, error) {
	path := address
	if name, found := strings.CutPrefix(address, abstractScheme); found {
		path = "@" + name
	} else if rest, found := strings.CutPrefix(address, scheme+"//"); found {
		if !strings.HasPrefix(rest, "/") {
			return "", malformed(`a Unix socket has no host, so its address is "unix:PATH" or "unix:///PATH"`)
		}
		path = rest
	} else if IsAddress(address) {
		path = address[len(scheme):]
	}
	if name, found := strings.CutPrefix(path, "\x00"); found {
		path = "@" + name
	}
	switch {
	case path == "" || path == "@":
		return "", malformed("the address names no socket")
	case isAbstract(path) && runtime.GOOS != "linux":
		return "", fmt.Errorf("only Linux has abstract sockets: %w", errors.ErrUnsupported)
	case !isAbstract(path) && strings.Contains(path, "\x00"):
		return "", malformed("the path has a NUL byte")
	case len(path) > maxPath:
		return "", malformed(fmt.Sprintf(
			"the path has %d bytes, and a Unix socket's may have %d; use a shorter or a relative one", len(path), maxPath))
	}
	return path, nil
}

// malformed returns the error of an address that no socket can have.
func malformed(why string) error {
	return fmt.Errorf("%w: %w", &net.AddrError{Err: why}, syscall.EINVAL)
}

func isAbstract(path string) bool { return strings.HasPrefix(path, "@") }

// addr is a net.Addr whose text, if it is a listener's, can be dialled.
type addr string

func (addr) Network() string  { return Network }
func (a addr) String() string { return string(a) }

func addrOf(path string) addr {
	switch {
	case strings.HasPrefix(path, "//"):
		return addr(scheme + "//" + path) // Otherwise it would be taken to name a host.
	case !IsAddress(scheme + path):
		return addr(scheme + "./" + path) // Otherwise it would be taken for a port.
	}
	return addr(scheme + path)
}
