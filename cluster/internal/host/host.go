// Package host tells a rank about its own host: the addresses at which other hosts may reach it, and what
// distinguishes it from them.
package host

import (
	"crypto/sha256"
	"encoding/hex"
	"net"
	"net/netip"
	"os"
	"slices"
)

// MaxAddresses is how many of a host's addresses a job passes on. That many fit in a launcher's store.
const MaxAddresses = 14

// Addresses lists the addresses of the interfaces that are up, in the kernel's order, with IPv4 first. Those with
// no carrier come last, and are not left out, since Linux can take a second to report one. It leaves out loopback
// and link-local addresses, which mean something else on another host.
func Addresses() []netip.Addr {
	interfaces, _ := net.Interfaces() // A host that cannot list them is known only by its name.
	var running, others []netip.Addr
	for _, i := range interfaces {
		switch {
		case i.Flags&net.FlagRunning != 0:
			running = append(running, addressesOf(&i)...)
		case i.Flags&net.FlagUp != 0:
			others = append(others, addressesOf(&i)...)
		}
	}
	slices.SortStableFunc(running, ipv4First)
	slices.SortStableFunc(others, ipv4First)
	return append(running, others...)
}

// Source returns the address from which this host would send to the first of the destinations that it has a
// route to. It sends nothing.
func Source(destinations []netip.Addr) (_ netip.Addr, found bool) {
	const anyPort = 9
	for _, ip := range destinations {
		socket, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, anyPort)))
		if err == nil {
			_ = socket.Close() // The socket has not been used.
			return Routable(socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()), true
		}
	}
	return netip.Addr{}, false
}

// Routable returns an address to publish in place of one that has a zone: another of the same interface. It
// returns ip itself if that has no zone, or if its interface has only link-local addresses.
func Routable(ip netip.Addr) netip.Addr {
	if ip.Zone() == "" {
		return ip
	}
	i, err := net.InterfaceByName(ip.Zone())
	if err != nil {
		return ip
	}
	others := addressesOf(i)
	if len(others) == 0 {
		return ip
	}
	return slices.MinFunc(others, ipv4First)
}

func addressesOf(i *net.Interface) (routable []netip.Addr) {
	addresses, _ := i.Addrs() // The interface may have gone since it was listed.
	for _, a := range addresses {
		p, err := netip.ParsePrefix(a.String())
		if err == nil && p.Addr().IsGlobalUnicast() {
			routable = append(routable, p.Addr())
		}
	}
	return routable
}

func ipv4First(a, b netip.Addr) int { return a.BitLen() - b.BitLen() }

// ID identifies the host of the given name. It includes the kernel's boot id where there is one, since machines
// that were made from one image often have one name.
func ID(name string) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, the name alone counts.
	sum := sha256.Sum256(append(boot, name...))
	return hex.EncodeToString(sum[:16])
}
