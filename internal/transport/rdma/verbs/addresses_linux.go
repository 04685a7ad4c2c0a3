package verbs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/topology"
)

// maxAddresses bounds the addresses that a host offers, to keep a handshake's record within its limit.
const maxAddresses = 64

// libraryDescriptors is how many libibverbs has open while it lists and opens a device.
const libraryDescriptors = 4

// addresses lists this host's usable addresses, best first, and fails if there are none. local is this side's
// IP address in the handshake.
func addresses(cfg Config, local netip.Addr) ([]address, error) {
	entries, err := os.ReadDir("/sys/class/infiniband_verbs")
	if headroom.IsShortage(err) {
		return nil, err
	}
	if len(entries) <= 1 && os.Getenv("WEFT_LIBIBVERBS") == "" { // One entry is abi_version.
		return nil, errors.New("this host has no RDMA device")
	}
	// The library leaves out a device or a driver whose files it cannot open, and gives no error.
	if err := headroom.Descriptors(libraryDescriptors); err != nil {
		return nil, err
	}
	ibverbs.AllowGPUReceives()
	if err := ibverbs.Load(); err != nil {
		return nil, err
	}
	infos, err := ibverbs.List()
	if err != nil {
		return nil, err
	}
	var all []address
	var names []string
	var reasons failures
	for _, info := range infos {
		names = append(names, info.Name)
		if !cfg.allows(info.Name, -1, -1) {
			continue
		}
		found, err := addressesOf(info, cfg, local)
		all = append(all, found...)
		if err != nil {
			reasons = append(reasons, fmt.Errorf("%s: %w", info.Name, err))
		}
	}
	switch {
	case len(all) > 0:
		slices.SortStableFunc(all, func(a, b address) int { return int(a.Kind) - int(b.Kind) })
		return all[:min(len(all), maxAddresses)], nil
	case len(reasons) > 0:
		return nil, reasons
	case len(infos) > 0:
		return nil, fmt.Errorf("Config.Devices or WEFT_DEVICES names none of this host's devices, which are %s",
			strings.Join(names, ", "))
	}
	return nil, errors.New("libibverbs finds no device; its providers may not be installed, " +
		"or /dev/infiniband may be missing from this container")
}

// allows reports whether an address may be used. A port of -1 stands for any of the device's.
func (c Config) allows(name string, port, gidIndex int) bool {
	return len(c.Devices) == 0 || slices.ContainsFunc(c.Devices, func(s string) bool {
		d, _ := ParseDevice(s)
		return port < 0 && d.Name == name || d.allows(name, port, gidIndex)
	})
}

func addressesOf(info ibverbs.Info, cfg Config, local netip.Addr) (all []address, why error) {
	if !info.IsIB {
		return nil, errors.New("it is neither InfiniBand nor RoCE")
	}
	d, err := openDevice(info.Name)
	if err != nil {
		return nil, err
	}
	defer d.release()
	gids, err := d.GIDs()
	if err != nil {
		return nil, err
	}
	why = errors.New("it has no address that may be used")
	for _, g := range gids {
		port, err := d.Port(int(g.Port))
		switch {
		case !cfg.allows(info.Name, int(g.Port), int(g.Index)) || g.Index > 255:
		case err != nil:
			why = err
		case port.State != ibverbs.PortActive:
			why = fmt.Errorf("port %d is not active", g.Port)
		default:
			a := describe(info.Name, g, port, local)
			a.trafficClass = cfg.trafficClassOf(a)
			if a.Kind == infiniBand {
				query := func(index int) (uint16, error) { return d.PartitionKey(a.Port, index) }
				a.partitions, err = readPartitions(int(port.Partitions), query, cfg.PartitionKey)
			}
			if err != nil {
				why = fmt.Errorf("port %d: %w", g.Port, err)
				continue
			}
			all = append(all, a)
		}
	}
	if len(all) > 0 {
		return all, nil
	}
	return nil, why
}

// trafficClassOf returns the traffic class of the packets that leave from an address.
func (c Config) trafficClassOf(a address) uint8 {
	switch {
	case c.TrafficClass != nil:
		return uint8(*c.TrafficClass)
	case a.Kind == infiniBand || a.Kind == roceV1:
		return 0
	}
	if class, isSet := PortTrafficClass(topology.Self.Root(), a.Device, a.Port); isSet {
		return class
	}
	return DefaultTrafficClass
}

func describe(name string, g ibverbs.GID, port ibverbs.Port, local netip.Addr) address {
	a := address{
		Device: name, Port: int(g.Port), Index: int(g.Index), GID: netip.AddrFrom16(g.Raw),
		LID: port.LID, MTU: port.MTU, Rate: port.Gigabits(), maxMessage: int(port.MaxMessage),
	}
	a.ByGID = port.LinkLayer == ibverbs.Ethernet || port.Flags&ibverbs.NeedsGID != 0 || port.LID == 0
	switch {
	case port.LinkLayer != ibverbs.Ethernet:
		a.Kind, a.Prefix = infiniBand, 64
		return a
	case g.Type != ibverbs.RoCEv2:
		a.Kind = roceV1
	case a.GID.Is4In6():
		a.Kind = roceIPv4
	case a.GID.IsLinkLocalUnicast():
		a.Kind = roceLinkLocal
	default:
		a.Kind = roceIPv6
	}
	a.Dialled = a.GID.Unmap() == local.Unmap().WithZone("")
	if nic, err := net.InterfaceByIndex(int(g.Interface)); err == nil {
		subnets, _ := nic.Addrs() // Without them, the address counts only as a guess.
		for _, s := range subnets {
			if p, err := netip.ParsePrefix(s.String()); err == nil && p.Addr() == a.GID.Unmap() {
				a.Prefix = p.Bits()
			}
		}
	}
	return a
}
