package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// errNoDevice is wrapped if the device cannot be found.
var errNoDevice = errors.New("no RDMA device")

// port is the device and port that a run uses.
type port struct {
	*ibverbs.Device
	ibverbs.Port
	number int
	gid    *ibverbs.GID // It is nil if peers are addressed by LID.

	needsGID, prefersIPv6 bool
}

func openDevice(name string) (*ibverbs.Device, error) {
	if err := ibverbs.Load(); err != nil {
		return nil, fmt.Errorf("%w: %w", errNoDevice, err)
	}
	infos, _ := ibverbs.List() // List fails on a kernel with no RDMA, which counts as no device.
	if len(infos) == 0 {
		return nil, fmt.Errorf("%w was found; a container needs /dev/infiniband, "+
			"and libibverbs needs its providers", errNoDevice)
	}
	var names []string
	for _, info := range infos {
		if name == "" || name == info.Name {
			return ibverbs.Open(info.Name)
		}
		names = append(names, info.Name)
	}
	return nil, fmt.Errorf("%w is named %q (-d); this host has %s", errNoDevice, name, strings.Join(names, ", "))
}

// openPort describes a port, and fits the settings to it.
func openPort(d *ibverbs.Device, number int, s *Settings) (p port, err error) {
	p = port{Device: d, number: number}
	p.Port, err = d.Port(number)
	if err != nil {
		return p, fmt.Errorf("%s has no port %d (-i): %w", d.Name, number, err)
	}
	p.LinkLayer = cmp.Or(s.LinkLayer, p.LinkLayer)
	p.needsGID, p.prefersIPv6 = p.ethernet() || s.Service == ibverbs.SRD, s.IPv6GID || s.Group.Is6()
	return p, p.fit(s)
}

// fit lowers the defaults to the device's limits, and checks that the device and its port can do what is asked.
func (p *port) fit(s *Settings) (err error) {
	d, number, srd := p.Device, p.number, s.Service == ibverbs.SRD
	if s.defaultRxDepth {
		s.RxDepth = min(s.RxDepth, d.Requests)
	}
	largest := int(min(p.MaxMessage, MaxSize))
	if srd {
		if largest, err = p.largestOverSRD(s); err != nil {
			return err
		}
		if s.All || s.given.Size == 0 {
			s.Size = min(s.Size, largest)
		}
	}
	switch {
	case p.State != ibverbs.PortActive:
		err = fmt.Errorf("port %d of %s is not active", number, d.Name)
	case !d.IsIB && !srd:
		err = fmt.Errorf("%s is neither InfiniBand nor RoCE; an EFA device needs -c SRD", d.Name)
	case s.Multicast && !p.ethernet():
		err = errNoSubnetJoin
	case s.Verb == Atomic && d.Atomics == ibverbs.NoAtomics:
		err = fmt.Errorf("%s has no atomic operations", d.Name)
	case s.Fetches() && d.Reads == 0 && !srd:
		err = fmt.Errorf("%s has no reads", d.Name)
	case s.Service != ibverbs.UD && s.Size > largest:
		err = fmt.Errorf("%s takes messages (-s) of up to %d bytes, not %d", d.Name, largest, s.Size)
	case s.Pairs > d.Queues:
		err = fmt.Errorf("%s has up to %d queue pairs (-q), not %d", d.Name, d.Queues, s.Pairs)
	case s.TxDepth > d.Requests || s.receives() && !s.SRQ && s.RxDepth > d.Requests:
		err = fmt.Errorf("the queues (-t, -r) of %s hold up to %d requests", d.Name, d.Requests)
	}
	return err
}

func (p *port) ethernet() bool { return p.LinkLayer == ibverbs.Ethernet }

// mtu returns the largest MTU that this end accepts, as an enum ibv_mtu.
func (p *port) mtu(s *Settings) int32 {
	if s.MTU == 0 {
		return p.MTU
	}
	return min(p.MTU, int32(bits.Len(uint(s.MTU))-8))
}

// reads returns this end's limit on outstanding reads and atomic operations.
func (p *port) reads(s *Settings) int {
	switch most := min(p.Reads, 255); {
	case !s.Fetches():
		return 1
	case s.Reads == 0:
		return most
	default:
		return min(s.Reads, most)
	}
}

// chooseGID selects the GID with the given index. If index is Unset, it selects the best GID on Ethernet and EFA, and
// none on InfiniBand. local is this end's address on the control connection. If only is set, the GID must be
// that address.
func (p *port) chooseGID(index int, local netip.Addr, only bool) error {
	if index == Unset && !p.needsGID {
		return nil
	}
	all, err := p.GIDs()
	if err != nil {
		return err
	}
	all = slices.DeleteFunc(all, func(g ibverbs.GID) bool {
		return int(g.Port) != p.number || g.Index > 255 || only && netip.AddrFrom16(g.Raw).Unmap() != local
	})
	var listed []string
	for i, g := range all {
		listed = append(listed, fmt.Sprintf("%d (%v)", g.Index, netip.AddrFrom16(g.Raw).Unmap()))
		if int(g.Index) == index || index == Unset && (p.gid == nil || p.rankGID(g, local) > p.rankGID(*p.gid, local)) {
			p.gid = &all[i]
		}
	}
	switch {
	case len(all) == 0:
		return fmt.Errorf("port %d of %s has no GID; its interface may have no address", p.number, p.Name)
	case p.gid == nil:
		return fmt.Errorf("port %d of %s has no GID %d (-x), only %s", p.number, p.Name, index, strings.Join(listed, ", "))
	}
	return nil
}

// rankGID scores a GID; higher is better. The address family counts most, as in perftest, since both ends must pick
// the same.
func (p *port) rankGID(g ibverbs.GID, local netip.Addr) uint32 {
	a := netip.AddrFrom16(g.Raw)
	return 8*bit(a.Is4In6() != p.prefersIPv6) + 4*bit(g.Type == ibverbs.RoCEv2) +
		2*bit(a.Unmap() == local) + bit(!a.IsLinkLocalUnicast())
}
