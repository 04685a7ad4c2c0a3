package mesh

import (
	"net"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/sysfs"
	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// inventory is what a rank says of itself before anything is measured.
type inventory struct {
	CPUs int  `json:"cpus"`
	GPU  *GPU `json:"gpu,omitempty"`

	// Boot tells apart two machines of one name, and Network the network namespaces of one machine.
	Boot    string `json:"boot,omitempty"`
	Network string `json:"network,omitempty"`

	Transports []weft.Transport             `json:"transports,omitempty"` // One that the rank cannot use has a reason.
	Ports      []Port                       `json:"ports,omitempty"`
	Distances  map[string]topology.Distance `json:"distances,omitempty"` // This has each port's distance from the rank.
}

// Port is a port of an RDMA device.
type Port struct {
	Name     string  `json:"device"` // This is DEVICE:PORT, as in WEFT_DEVICES.
	Model    string  `json:"model,omitempty"`
	Layer    string  `json:"link_layer"`
	State    string  `json:"state"`
	Physical string  `json:"physical_state"`
	Rate     float64 `json:"rate_gbit_s"` // It is 0 if the kernel does not say.

	// Configured says that someone means the port to work: WEFT_DEVICES names it, its link is up, or its network
	// interface has an address.
	Configured bool `json:"configured"`
}

func (p Port) active() bool { return p.State == "ACTIVE" }

func (p Port) device() string {
	device, _, _ := strings.Cut(p.Name, ":")
	return device
}

// findPort returns the port of that name, or nil.
func findPort(ports []Port, name string) *Port {
	if i := slices.IndexFunc(ports, func(p Port) bool { return p.Name == name }); i >= 0 {
		return &ports[i]
	}
	return nil
}

const (
	devicesDir = "sys/class/infiniband"
	maxPorts   = 64 // A rank describes no more of its host's ports.
)

// takeInventory describes this rank. A GPU that it uses must be open, since that decides the distances.
func takeInventory() (inv inventory, err error) {
	root := topology.Self.Root()
	inv.CPUs = runtime.GOMAXPROCS(0)
	inv.Boot, inv.Network = root.Text("proc/sys/kernel/random/boot_id"), root.Link("proc/self/ns/net")
	inv.Ports, inv.Distances = readPorts(root, namedDevices(), hasAddress), map[string]topology.Distance{}
	for _, p := range inv.Ports {
		inv.Distances[p.Name] = topology.Order([]string{path.Join("/", devicesDir, p.device())}, 1)[0].Distance
	}
	inv.Transports, err = weft.Transports(NodeConfig())
	return inv, err
}

// lacks says why the rank cannot use a transport. It is empty if the rank can, or has not said.
func (inv *inventory) lacks(transport string) string { return reasonFor(inv.Transports, transport) }

func (inv *inventory) has(transport string) bool {
	return slices.Contains(inv.Transports, weft.Transport{Name: transport})
}

// rulesOut reports whether it is a setting that keeps the rank from a transport, and no fault.
func (inv *inventory) rulesOut(transport string) bool {
	why := inv.lacks(transport)
	return strings.Contains(why, "WEFT_TRANSPORTS") || strings.Contains(why, "WEFT_ENCRYPT")
}

// namedDevices returns the entries of WEFT_DEVICES, which the job's node has found valid.
func namedDevices() []string {
	return strings.Fields(strings.ReplaceAll(os.Getenv("WEFT_DEVICES"), ",", " "))
}

// entryFor returns the first entry of WEFT_DEVICES that names a port.
func entryFor(named []string, port string) (entry string, found bool) {
	for _, entry := range named {
		if strings.HasPrefix(port+":", entry+":") || strings.HasPrefix(entry, port+":") {
			return entry, true
		}
	}
	return "", false
}

// readAgain returns the present state of some ports, without those whose devices have gone.
func readAgain(ports []Port) (now []Port) {
	root := topology.Self.Root()
	for _, p := range ports {
		if device, number, _ := strings.Cut(p.Name, ":"); root.Has(devicesDir, device) {
			now = append(now, readPort(root, device, number))
		}
	}
	return now
}

// readPorts lists the ports that a node would use if they were active.
func readPorts(root sysfs.Root, named []string, hasAddress func(netdev string) bool) (ports []Port) {
	for _, device := range root.Names(devicesDir) {
		iWARP := strings.HasSuffix(root.Text(devicesDir, device, "node_type"), "RNIC")
		if iWARP || len(named) == 0 && verbs.ManagesSwitch(root, device) {
			continue
		}
		for _, number := range root.Numbers("", devicesDir, device, "ports") {
			p := readPort(root, device, strconv.Itoa(number))
			_, isNamed := entryFor(named, p.Name)
			p.Configured = isNamed || p.Physical == "LinkUp" || slices.ContainsFunc(netdevsOf(root, device, number), hasAddress)
			if isNamed || len(named) == 0 {
				ports = append(ports, p)
			}
		}
	}
	return ports[:min(len(ports), maxPorts)]
}

func readPort(root sysfs.Root, device, number string) Port {
	dir := path.Join(devicesDir, device, "ports", number)
	name := func(file string) string { // The file has a value such as "4: ACTIVE".
		_, after, _ := strings.Cut(root.Text(dir, file), ": ")
		return after
	}
	gigabits, _, _ := strings.Cut(root.Text(dir, "rate"), " ")
	rate, _ := strconv.ParseFloat(gigabits, 64) // A rate that cannot be read is 0.
	return Port{
		Name: device + ":" + number, Model: root.Text(devicesDir, device, "board_id"),
		Layer: root.Text(dir, "link_layer"), State: name("state"), Physical: name("phys_state"), Rate: rate,
	}
}

// netdevsOf lists a port's network interfaces. The GID table would name them too, but only while the port is up.
func netdevsOf(root sysfs.Root, device string, port int) (names []string) {
	if parent := root.Text(devicesDir, device, "parent"); parent != "" { // Soft-RoCE has this file.
		return []string{parent}
	}
	for _, name := range root.Names(devicesDir, device, "device/net") {
		if root.Number(0, devicesDir, device, "device/net", name, "dev_port") == port-1 {
			names = append(names, name)
		}
	}
	return names
}

// addressesOf lists a network interface's IP addresses.
func addressesOf(i *net.Interface) (all []net.IP) {
	addresses, _ := i.Addrs() // The interface may have gone since it was listed.
	for _, a := range addresses {
		if subnet, ok := a.(*net.IPNet); ok {
			all = append(all, subnet.IP)
		}
	}
	return all
}

func hasAddress(netdev string) bool {
	i, err := net.InterfaceByName(netdev)
	return err == nil && slices.ContainsFunc(addressesOf(i), net.IP.IsGlobalUnicast)
}
