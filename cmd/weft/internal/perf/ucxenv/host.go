package ucxenv

import (
	"fmt"
	"net"
	"net/netip"
	"path"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/sysfs"
	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// Host is what the variables can choose from.
type Host struct {
	Transports []weft.Transport
	Ports      []Port      // These are the RDMA ports that are active.
	Interfaces []Interface // These are the network interfaces that are up and have an address.
}

// Port is a port of an RDMA device.
type Port struct {
	Device string
	Number int
	Driver string // This is the kernel's, such as mlx5_core or efa.
}

func (p Port) String() string { return fmt.Sprint(p.Device, ":", p.Number) }

// Interface is a network interface.
type Interface struct {
	Name      string
	Addresses []netip.Addr
}

// ReadHost describes this host. It fails if one of Weft's own settings is bad.
func ReadHost() (h Host, err error) {
	if h.Transports, err = weft.Transports(weft.Config{}); err != nil {
		return h, err
	}
	h.Ports = activePorts(topology.Self.Root())
	h.Interfaces, err = upInterfaces()
	return h, err
}

func activePorts(root sysfs.Root) (ports []Port) {
	const devices = "sys/class/infiniband"
	for _, device := range root.Names(devices) {
		if verbs.ManagesSwitch(root, device) {
			continue
		}
		driver := path.Base(root.Link(devices, device, "device/driver"))
		for _, number := range root.Numbers("", devices, device, "ports") {
			if strings.HasSuffix(root.Text(devices, device, "ports", strconv.Itoa(number), "state"), ": ACTIVE") {
				ports = append(ports, Port{device, number, driver})
			}
		}
	}
	return ports
}

func upInterfaces() (up []Interface, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("listing the network interfaces: %w", err)
	}
	for _, i := range interfaces {
		found := Interface{Name: i.Name}
		subnets, _ := i.Addrs() // An interface that has just gone has none.
		for _, s := range subnets {
			if p, err := netip.ParsePrefix(s.String()); err == nil {
				found.Addresses = append(found.Addresses, p.Addr())
			}
		}
		if i.Flags&net.FlagUp != 0 && len(found.Addresses) > 0 {
			up = append(up, found)
		}
	}
	return up, nil
}

// deviceNames lists what UCX_NET_DEVICES can name.
func (h Host) deviceNames() (names []string) {
	for _, p := range h.Ports {
		names = append(names, p.String())
	}
	for _, i := range h.Interfaces {
		names = append(names, i.Name)
	}
	return names
}

// whyUnusable returns why one of Weft's transports cannot be used, or "" if it can.
func (h Host) whyUnusable(transport string) string {
	for _, t := range h.Transports {
		if t.Name == transport {
			return t.Reason
		}
	}
	return "this build lacks it"
}
