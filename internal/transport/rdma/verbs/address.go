package verbs

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/netip"
	"path"
	"slices"

	"github.com/weftcomm/weft/internal/topology"
)

// address describes one GID of a port, as the two sides tell each other.
type address struct {
	Device string     `json:"device"`
	Port   int        `json:"port"`
	Index  int        `json:"index"`
	GID    netip.Addr `json:"gid"`
	Kind   kind       `json:"kind"`
	Prefix int        `json:"prefix,omitempty"` // The prefix length of its subnet, if it is a network interface's address.
	LID    uint16     `json:"lid,omitempty"`
	ByGID  bool       `json:"by_gid,omitempty"` // Packets need the GID, because the LID is not enough.
	MTU    int32      `json:"mtu"`
	Rate   int        `json:"rate"`            // The port's rate in Gb/s.
	Links  int        `json:"links,omitempty"` // The number of links that the port bonds, if it is a bond.
	Bus    string     `json:"bus,omitempty"`   // The device's PCI address.

	partitions

	// place sets these for each handshake.
	Dialled  bool              `json:"dialled,omitempty"`  // It is this side's address in the handshake.
	Distance topology.Distance `json:"distance,omitempty"` // This is the device's distance from the process.
	FromGPU  bool              `json:"gpu,omitempty"`      // Distance is from a GPU that the process has opened.
	Order    int               `json:"order,omitempty"`    // The process prefers the devices for which this is low.

	// Atomics says that the first rail should be on this device. See markAtomics.
	Atomics bool `json:"atomics,omitempty"`

	maxMessage   int
	trafficClass uint8
}

// kind is the family of an address. Only addresses of one kind can reach each other. Better kinds come first.
type kind uint8

const (
	infiniBand kind = iota
	roceIPv4
	roceIPv6
	roceLinkLocal
	roceV1
)

func (a address) String() string {
	name := fmt.Sprintf("%s:%d:%d", a.Device, a.Port, a.Index)
	switch a.Kind {
	case infiniBand:
		return fmt.Sprintf("%s, InfiniBand, LID %d", name, a.LID)
	case roceV1:
		return fmt.Sprintf("%s, RoCE v1, %v", name, a.GID.Unmap())
	default:
		return fmt.Sprintf("%s, RoCE v2, %v", name, a.GID.Unmap())
	}
}

// place returns a copy of a host's addresses that says how they suit a process which takes that many rails. local
// is its IP address in the handshake.
func place(all []address, p *topology.Process, rails int, local netip.Addr) []address {
	order, distances := orderDevices(all, p, rails)
	hasGPU := p.HasGPU()
	all = slices.Clone(all)
	for i := range all {
		a := &all[i]
		a.Order = slices.Index(order, a.Device)
		a.Distance, a.FromGPU = distances[a.Order], hasGPU
		a.Dialled = a.Kind != infiniBand && a.GID.Unmap() == local.Unmap().WithZone("")
	}
	return all
}

// orderDevices lists the devices as a process prefers them, with their distances. Those of each kind and rate are
// ordered by themselves. Otherwise the ranks whose turn begins at a slow card would all go on to the same fast one.
func orderDevices(all []address, p *topology.Process, rails int) (order []string, distances []topology.Distance) {
	for _, model := range all {
		var links []string
		for _, a := range all {
			if a.Kind != model.Kind || a.Rate != model.Rate || slices.Contains(order, a.Device) {
				continue
			}
			if link := path.Join(devicesDir, a.Device); !slices.Contains(links, link) {
				links = append(links, link)
			}
		}
		if len(links) == 0 {
			continue
		}
		for _, c := range p.Order(links, rails) {
			order, distances = append(order, path.Base(links[c.Index])), append(distances, c.Distance)
		}
	}
	return order, distances
}

// markAtomics marks the first of the fastest devices, for a node with Config.DeviceAtomics. Atomic operations take
// the first rail, and those of two devices do not exclude each other. So all peers must begin with the same one.
func markAtomics(all []address) {
	home := slices.MaxFunc(all, func(a, b address) int {
		return cmp.Or(count(a.Kind < roceLinkLocal)-count(b.Kind < roceLinkLocal), a.Rate-b.Rate)
	})
	for i := range all {
		all[i].Atomics = all[i].Device == home.Device
	}
}

// These bound the addresses that a host offers, and their text, to keep a handshake's record within its limit.
const (
	maxAddresses = 64
	maxOffer     = 11 << 10
)

// offered returns as many of the placed addresses as a token holds: the best kinds, on the preferred devices.
func offered(all []address) []address {
	slices.SortStableFunc(all, func(a, b address) int { return cmp.Or(int(a.Kind)-int(b.Kind), a.Order-b.Order) })
	size := 0
	for i, a := range all {
		text, _ := json.Marshal(a) // This type always marshals.
		size += len(text) + 1
		if i == maxAddresses || size > maxOffer {
			return all[:i]
		}
	}
	return all
}

func (a address) sharesPort(b address) bool { return a.Device == b.Device && a.Port == b.Port }

// routerLID returns the floating LID (FLID) by which other InfiniBand subnets reach the port, or 0 if it has none.
// It is a part of the GID's prefix that differs within a subnet.
func (a address) routerLID() uint16 {
	gid := a.GID.As16()
	return binary.BigEndian.Uint16(gid[4:])
}

// sharesSubnet reports whether a packet from a reaches b, an address of its kind, through no router.
func (a address) sharesSubnet(b address) bool {
	if a.Kind == infiniBand {
		x, y := a.GID.As16(), b.GID.As16()
		return [4]byte(x[:4]) == [4]byte(y[:4]) && [2]byte(x[6:]) == [2]byte(y[6:])
	}
	subnet, _ := a.GID.Unmap().Prefix(a.Prefix)
	return a.GID == b.GID || a.Prefix > 0 && subnet.Contains(b.GID.Unmap())
}

// mayReach reports whether a rail from a to b is worth a test packet.
func (a address) mayReach(b address) bool {
	if a.Kind != b.Kind {
		return false
	}
	if _, found := a.shared(b.partitions); !found {
		return false
	}
	return a.Kind != infiniBand || a.sharesSubnet(b) || a.routerLID() != 0 && b.routerLID() != 0
}
