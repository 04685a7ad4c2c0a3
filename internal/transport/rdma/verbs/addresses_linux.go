package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/topology"
)

// listLife is how long a list of addresses is kept. No event tells of a new device or a subnet's new length.
const listLife = 3 * time.Second

// libraryDescriptors is how many libibverbs has open while it lists and opens a device.
const libraryDescriptors = 4

// addressList is a node's list of the host's addresses.
type addressList struct {
	mu      sync.Mutex // It is held while the list is made, so that a burst of handshakes makes it once.
	all     []address
	expires time.Duration
	changes uint64 // This is what addressChanges was when the list was made.
}

// addressChanges counts the events of all devices after which their addresses may be different.
var addressChanges atomic.Uint64

func noteEvent(kind ibverbs.EventKind) {
	if kind.ChangesAddresses() {
		addressChanges.Add(1)
	}
}

// addresses returns this host's usable addresses, best first, and fails if there are none. The caller must not
// change them.
func (n *node) addresses() (_ []address, err error) {
	l := &n.known
	l.mu.Lock()
	defer l.mu.Unlock()
	changes := addressChanges.Load()
	if changes != l.changes {
		n.history.clear()
	} else if sys.Now() < l.expires {
		return l.all, nil
	}
	var whole bool
	l.all, whole, err = listAddresses(n.Config)
	l.changes, l.expires = changes, 0
	if whole {
		l.expires = sys.Now() + listLife
	}
	return l.all, err
}

// listAddresses makes the list. whole says that it lacks no device for a shortage, which may pass at once.
func listAddresses(cfg Config) (all []address, whole bool, err error) {
	infos, err := listDevices()
	if err != nil {
		return nil, false, err
	}
	var names []string
	var reasons failures
	for _, info := range infos {
		names = append(names, info.Name)
		if !cfg.allows(info.Name, -1, -1) {
			continue
		}
		found, err := addressesOf(info, cfg)
		all = append(all, found...)
		if err != nil {
			reasons = append(reasons, fmt.Errorf("%s: %w", info.Name, err))
		}
	}
	switch {
	case len(all) > 0:
		slices.SortStableFunc(all, func(a, b address) int { return int(a.Kind) - int(b.Kind) })
		if cfg.DeviceAtomics {
			markAtomics(all)
		}
		return all, !slices.ContainsFunc(reasons, headroom.IsShortage), nil
	case len(reasons) > 0:
		return nil, false, reasons
	case len(infos) > 0:
		return nil, false, fmt.Errorf("Config.Devices or WEFT_DEVICES names none of this host's devices, which are %s",
			strings.Join(names, ", "))
	}
	return nil, false, errors.New("libibverbs finds no device; its providers may not be installed, " +
		"or /dev/infiniband may be missing from this container")
}

func listDevices() ([]ibverbs.Info, error) {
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
	return ibverbs.List()
}

// deviceNames lists the devices that libibverbs has.
func deviceNames() (names []string) {
	infos, _ := listDevices() // The probe has reported this error.
	for _, info := range infos {
		names = append(names, info.Name)
	}
	return names
}

// allows reports whether an address may be used. A port of -1 stands for any of the device's.
func (c Config) allows(name string, port, gidIndex int) bool {
	return len(c.Devices) == 0 || slices.ContainsFunc(c.Devices, func(s string) bool {
		d, _ := ParseDevice(s)
		return port < 0 && d.Name == name || d.allows(name, port, gidIndex)
	})
}

// switchManagers holds ManagesSwitch for each deviceOn.
var switchManagers sync.Map

type deviceOn struct {
	host *topology.Process
	name string
}

// checkUse fails for a device that is not for this transport, unless the user has named it.
func checkUse(info ibverbs.Info, cfg Config) error {
	host := topology.Self
	switch {
	case !info.IsIB:
		return errors.New("it is neither InfiniBand nor RoCE")
	case len(cfg.Devices) > 0:
		return nil
	case isOmniPath(host.Root(), info.Name):
		return errors.New("it is Omni-Path, whose verbs run in software; ofi uses it, as verbs does if WEFT_DEVICES names it")
	}
	manages, known := switchManagers.Load(deviceOn{host, info.Name})
	if !known {
		manages = ManagesSwitch(host.Root(), info.Name)
		switchManagers.Store(deviceOn{host, info.Name}, manages)
	}
	if manages.(bool) {
		return errors.New("it only manages the host's NVSwitches")
	}
	return nil
}

// addressesOf lists a device's usable addresses, or says why it has none.
func addressesOf(info ibverbs.Info, cfg Config) (all []address, why error) {
	if err := checkUse(info, cfg); err != nil {
		return nil, err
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
	ports := map[uint32]func() (address, error){}
	subnets := sync.OnceValue(listSubnets)
	why = errors.New("it has no address that may be used")
	for _, g := range gids {
		if !cfg.allows(info.Name, int(g.Port), int(g.Index)) || g.Index > 255 {
			continue
		}
		if ports[g.Port] == nil {
			ports[g.Port] = sync.OnceValues(func() (address, error) { return describePort(d, int(g.Port), cfg) })
		}
		a, err := ports[g.Port]()
		if err != nil {
			why = err
			continue
		}
		a.Index, a.GID = int(g.Index), netip.AddrFrom16(g.Raw)
		if a.Kind != infiniBand {
			a.Kind, a.Prefix = roceKind(g), subnets()[a.GID.Unmap()]
			a.Links = bondedLinks(topology.Self.Root(), a.Device, a.Port, a.Index)
		}
		a.trafficClass = cfg.trafficClassOf(a)
		all = append(all, a)
	}
	if len(all) > 0 {
		return all, nil
	}
	return nil, why
}

// describePort returns what the addresses of a port have in common. Their Kind is infiniBand or some other.
func describePort(d *device, number int, cfg Config) (address, error) {
	port, err := d.Port(number)
	if err != nil {
		return address{}, err
	}
	if port.State != ibverbs.PortActive {
		return address{}, fmt.Errorf("port %d is not active", number)
	}
	host := topology.Self
	a := address{
		Device: d.name, Port: number, LID: port.LID, MTU: port.MTU, maxMessage: int(port.MaxMessage),
		ByGID: port.Flags&ibverbs.NeedsGID != 0 || port.LID == 0,
		Rate:  cmp.Or(portRate(host.Root(), d.name, number), port.Gigabits()),
		Bus:   host.Device(devicesDir + "/" + d.name).Address,
	}
	if port.LinkLayer == ibverbs.Ethernet {
		a.Kind, a.ByGID = roceV1, true
		return a, nil
	}
	query := func(index int) (uint16, error) { return d.PartitionKey(number, index) }
	a.partitions, err = readPartitions(int(port.Partitions), query, cfg.PartitionKey)
	if err != nil {
		return address{}, fmt.Errorf("port %d: %w", number, err)
	}
	return a, nil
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

func roceKind(g ibverbs.GID) kind {
	switch gid := netip.AddrFrom16(g.Raw); {
	case g.Type != ibverbs.RoCEv2:
		return roceV1
	case gid.Is4In6():
		return roceIPv4
	case gid.IsLinkLocalUnicast():
		return roceLinkLocal
	}
	return roceIPv6
}

// listSubnets returns the prefix length of each address of the network interfaces.
func listSubnets() map[netip.Addr]int {
	all := map[netip.Addr]int{}
	subnets, _ := net.InterfaceAddrs() // Without them, every pair counts as routed.
	for _, s := range subnets {
		if p, err := netip.ParsePrefix(s.String()); err == nil {
			all[p.Addr()] = p.Bits()
		}
	}
	return all
}
