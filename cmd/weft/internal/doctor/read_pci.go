package doctor

import (
	"encoding/binary"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const pciDir = "sys/bus/pci/devices"

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// pciChain returns the PCI addresses in a device's path, from the root port down.
func pciChain(link string) []string {
	return slices.DeleteFunc(strings.Split(link, "/"), func(part string) bool { return !pciAddress.MatchString(part) })
}

// bus reads the GPUs, the cards and the bridges above them.
func (f files) bus(cards []card) (all map[string]pciDevice, nvidia bool) {
	const nvidiaID, mellanoxID, amazonID, display, network = "0x10de", "0x15b3", "0x1d0f", "0x03", "0x02"
	all = map[string]pciDevice{}
	for _, address := range f.names(pciDir) {
		vendor, class, module := f.text(pciDir, address, "vendor"), f.text(pciDir, address, "class"), ""
		_, driver := path.Split(f.link(pciDir, address, "driver"))
		switch {
		case driver == "vfio-pci": // The device is passed through to a virtual machine.
			continue
		case vendor == nvidiaID && strings.HasPrefix(class, display):
			nvidia = true
		case vendor == mellanoxID && strings.HasPrefix(class, network) && driver == "mlx4_core":
			module = "mlx4_ib"
		case vendor == mellanoxID && strings.HasPrefix(class, network):
			module = "mlx5_ib"
		case vendor == amazonID && strings.HasPrefix(f.text(pciDir, address, "device"), "0xefa"):
			module = "efa"
		case !slices.ContainsFunc(cards, func(c card) bool { return c.address == address }):
			continue
		}
		d := f.pciDevice(address)
		d.module = module
		all[address] = d
		for _, bridge := range d.chain {
			if _, read := all[bridge]; !read {
				all[bridge] = pciDevice{address: bridge, acs: parseACS(f.bytes(pciDir, bridge, "config"))}
			}
		}
	}
	return all, nvidia
}

func (f files) pciDevice(address string) pciDevice {
	dir := path.Join(pciDir, address)
	chain := pciChain(f.link(dir))
	return pciDevice{
		address: address, chain: chain[:max(len(chain)-1, 0)],
		node: f.number(-1, dir, "numa_node"), cpus: mask(f.text(dir, "local_cpus")), iommu: f.text(dir, "iommu_group/type"),
		width: f.number(0, dir, "current_link_width"), maxWidth: f.number(0, dir, "max_link_width"),
	}
}

// parseACS looks for Access Control Services in a bridge's configuration space. Only
// root can read as far as the extended capabilities.
func parseACS(config []byte) acs {
	// The two bits of redirects are P2P Request Redirect and P2P Completion Redirect.
	const first, size, acsID, control, redirects = 0x100, 0x1000, 0x0d, 6, 0x04 | 0x08
	if len(config) < size {
		return acsUnread
	}
	// left bounds the walk, in case the list of capabilities has a cycle.
	for at, left := first, size/4; at >= first && at+control+2 <= size && left > 0; left-- {
		header := binary.LittleEndian.Uint32(config[at:])
		if header&0xffff == acsID && binary.LittleEndian.Uint16(config[at+control:])&redirects != 0 {
			return acsRedirects
		}
		at = int(header>>20) &^ 3
	}
	return acsDirect
}

func (f files) distances() map[[2]int]int {
	const dir = "sys/devices/system/node"
	all, nodes := map[[2]int]int{}, f.numbers("node", dir)
	for _, from := range nodes {
		row := strings.Fields(f.text(dir, "node"+strconv.Itoa(from), "distance"))
		for i, text := range row[:min(len(row), len(nodes))] {
			all[[2]int{from, nodes[i]}], _ = strconv.Atoi(text)
		}
	}
	return all
}
