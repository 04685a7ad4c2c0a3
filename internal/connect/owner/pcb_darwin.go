package owner

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

var sources = []func() (source, error){openPCBList}

// The list is a struct xinpgen, and then for each socket a run of structs. Each of those starts
// with its length and its kind, and is padded to 8 bytes.
const (
	listHeaderSize = 24

	// These describe struct xinpcb_n, which is the first of a run.
	kindInpcb        = 0x10
	remotePortOffset = 16
	localPortOffset  = 18
	versionOffset    = 44 // It is inp_vflag.
	remoteOffset     = 48
	localOffset      = 64
	inpcbLeast       = 80
	flagIPv4         = 1

	// These describe struct xsocket_n.
	kindSocket     = 0x01
	protocolOffset = 36
	uidOffset      = 64
	socketLeast    = 68
)

func openPCBList() (source, error) { return &table{read: readPCBList, release: func() {}}, nil }

// readPCBList reads what netstat does. If the layout should change, the listener's own socket is
// not found in it, and nobody is admitted.
func readPCBList() (map[ends]uint32, error) {
	list, err := unix.SysctlRaw("net.inet.tcp.pcblist_n")
	// The call fails with ENOMEM if the list has grown since it asked for the size.
	for tries := 1; errors.Is(err, unix.ENOMEM) && tries < maxReadings; tries++ {
		list, err = unix.SysctlRaw("net.inet.tcp.pcblist_n")
	}
	if err != nil {
		return nil, os.NewSyscallError("sysctl net.inet.tcp.pcblist_n", err)
	}
	word := binary.NativeEndian.Uint32
	owners := map[ends]uint32{}
	var socket ends
	for at := listHeaderSize; at+8 <= len(list); {
		size, kind := int(word(list[at:])), word(list[at+4:])
		if size < 8 || at+size > len(list) {
			break
		}
		entry := list[at : at+size]
		switch {
		case kind == kindInpcb && size >= inpcbLeast:
			socket = newEnds(pcbEnd(entry, localOffset, localPortOffset), pcbEnd(entry, remoteOffset, remotePortOffset))
		case kind == kindSocket && size >= socketLeast && word(entry[protocolOffset:]) == unix.IPPROTO_TCP:
			// The protocol is 0 for a connection that has no socket, whose user id is 0 too.
			owners[socket] = word(entry[uidOffset:])
		}
		at += (size + 7) &^ 7
	}
	return owners, nil
}

// pcbEnd reads one end from a struct xinpcb_n. An IPv4 address is the last 4 of its 16 bytes.
func pcbEnd(entry []byte, addressOffset, portOffset int) netip.AddrPort {
	octets := entry[addressOffset : addressOffset+16]
	if entry[versionOffset]&flagIPv4 != 0 {
		octets = octets[12:]
	}
	address, _ := netip.AddrFromSlice(octets)
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(entry[portOffset:]))
}

// unmappedUID returns nil, since macOS has no user namespaces.
func unmappedUID() (*uint32, error) { return nil, nil } //nolint:nilnil // Having none is no error.
