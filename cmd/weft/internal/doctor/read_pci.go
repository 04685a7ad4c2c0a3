package doctor

import (
	"encoding/binary"
	"path"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/topology"
)

const pciDir = topology.PCIDir

// bus reads the GPUs, the cards and the bridges above them.
func (f files) bus(cards []card) (all map[string]pciDevice, nvidia bool) {
	const nvidiaID, mellanoxID, amazonID, display, network = "0x10de", "0x15b3", "0x1d0f", "0x03", "0x02"
	all = map[string]pciDevice{}
	for _, address := range f.Names(pciDir) {
		vendor, class, module := f.Text(pciDir, address, "vendor"), f.Text(pciDir, address, "class"), ""
		_, driver := path.Split(f.Link(pciDir, address, "driver"))
		switch {
		case driver == "vfio-pci": // The device is passed through to a virtual machine.
			continue
		case vendor == nvidiaID && strings.HasPrefix(class, display):
			nvidia = true
		case vendor == mellanoxID && strings.HasPrefix(class, network) && driver == "mlx4_core":
			module = "mlx4_ib"
		case vendor == mellanoxID && strings.HasPrefix(class, network):
			module = "mlx5_ib"
		case vendor == amazonID && strings.HasPrefix(f.Text(pciDir, address, "device"), "0xefa"):
			module = "efa"
		case !slices.ContainsFunc(cards, func(c card) bool { return c.address == address }):
			continue
		}
		d := f.pciDevice(address)
		d.module = module
		all[address] = d
		for _, bridge := range d.Bridges {
			if _, read := all[bridge]; !read {
				all[bridge] = pciDevice{acs: parseACS(f.Bytes(pciDir, bridge, "config"))}
			}
		}
	}
	return all, nvidia
}

func (f files) pciDevice(address string) pciDevice {
	dir := path.Join(pciDir, address)
	return pciDevice{
		Device: topology.ReadDevice(f.Root, address), iommu: f.Text(dir, "iommu_group/type"),
		width: f.Number(0, dir, "current_link_width"), maxWidth: f.Number(0, dir, "max_link_width"),
		speed: strings.TrimSuffix(f.Text(dir, "current_link_speed"), " PCIe"),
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
