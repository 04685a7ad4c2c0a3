package memnet

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
)

// The ports from which one is picked for a dialler, or for a listener that asks for port 0.
const (
	firstFreePort = 32768
	freePorts     = 65536 - firstFreePort
)

const loopback = "127.0.0.1"

// address is a host and a port, in the form in which two that mean the same are equal. The host is empty if it
// stands for every host. It implements net.Addr.
type address struct {
	host string
	port int
}

// unixPort is the port of a Unix socket's address, whose host is the whole of its text.
const unixPort = -1

// isUnix reports whether an address is a Unix socket's. "unix:7400" is not, since it names a host and a port.
func isUnix(text string) bool {
	rest, found := strings.CutPrefix(text, "unix:")
	return found && strings.Trim(rest, "0123456789") != "" || strings.HasPrefix(text, "unix-abstract:")
}

func parseAddress(text string) (address, error) {
	if isUnix(text) {
		return address{text, unixPort}, nil
	}
	host, digits, err := net.SplitHostPort(text)
	if err != nil {
		return address{}, err
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil {
		return address{}, &net.AddrError{Err: "the port is not a number from 0 to 65535", Addr: text}
	}
	host = strings.ToLower(host)
	switch ip, err := netip.ParseAddr(host); {
	case host == "localhost":
		host = loopback
	case ip.IsUnspecified():
		host = ""
	case err == nil:
		host = ip.Unmap().String()
	}
	return address{host, int(port)}, nil
}

func (a address) Network() string {
	if a.port == unixPort {
		return "unix"
	}
	return "tcp"
}

func (a address) String() string {
	if a.port == unixPort {
		return a.host
	}
	return net.JoinHostPort(a.host, strconv.Itoa(a.port))
}

// addr returns what a program is given for a. Unless the host is a name, that has the type which a socket gives.
func (a address) addr() net.Addr {
	if a.host == "" {
		return &net.TCPAddr{IP: net.IPv6unspecified, Port: a.port}
	}
	if ip, err := netip.ParseAddr(a.host); err == nil {
		return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, uint16(a.port)))
	}
	return a
}

// The callers of the rest of this file hold the network's lock.

// listenerAt returns the port that answers a dial to a, or nil.
func (n *Network) listenerAt(a address) *port {
	if a.host == "" {
		a.host = loopback
	}
	if p := n.ports[a]; p != nil {
		return p
	}
	return n.ports[address{"", a.port}]
}

// inUse reports whether a listener has a, or an address that overlaps it.
func (n *Network) inUse(a address) bool {
	for b := range n.ports {
		if a.port == b.port && (a.host == b.host || a.host == "" || b.host == "") {
			return true
		}
	}
	return false
}

// pickPort returns an address of that host on which nobody listens. It goes through all the ports in turn.
func (n *Network) pickPort(host string) (address, error) {
	for range freePorts {
		a := address{host, firstFreePort + n.portsPicked%freePorts}
		n.portsPicked++
		if !n.inUse(a) {
			return a, nil
		}
	}
	return address{}, fmt.Errorf("all %d ports are taken: %w", freePorts, syscall.EADDRINUSE)
}
