package doctor

import (
	"net/netip"
	"path"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

const (
	cardsDir = "sys/class/infiniband"
	verbsDir = "sys/class/infiniband_verbs"

	// maxGIDIndex is the highest GID index that a queue pair can use.
	maxGIDIndex = 255
)

func (f files) cards() (all []card) {
	fileOf := map[string]string{}
	for _, name := range f.Names(verbsDir) {
		fileOf[f.Text(verbsDir, name, "ibdev")] = name
	}
	for _, name := range f.Names(cardsDir) {
		dir := path.Join(cardsDir, name)
		c := card{name: name, file: fileOf[name], iWARP: word(f.Text(dir, "node_type")) == "RNIC"}
		_, c.driver = path.Split(f.Link(dir, "device/driver"))
		c.board, c.firmware = f.Text(dir, "board_id"), f.Text(dir, "fw_ver")
		c.driverVersion = f.Text("sys/module", c.driver, "version")
		c.hasFile = c.file != "" && f.Has("dev/infiniband", c.file)
		c.manages = verbs.ManagesSwitch(f.Root, name)
		c.address = topology.ReadDevice(f.Root, dir).Address
		for _, number := range f.Numbers("", dir, "ports") {
			p := f.port(number, path.Join(dir, "ports", strconv.Itoa(number)))
			p.class, p.hasClass = verbs.PortTrafficClass(f.Root, name, number)
			c.ports = append(c.ports, p)
		}
		all = append(all, c)
	}
	return all
}

// word takes the name from a value such as "4: ACTIVE".
func word(text string) string {
	_, name, _ := strings.Cut(text, ": ")
	return name
}

func (f files) port(number int, dir string) port {
	p := port{
		number: number, state: word(f.Text(dir, "state")), physical: word(f.Text(dir, "phys_state")),
		layer: f.Text(dir, "link_layer"), rate: f.Text(dir, "rate"),
	}
	for _, index := range f.Numbers("", dir, "pkeys") {
		if key, err := verbs.ParseField(f.Text(dir, "pkeys", strconv.Itoa(index))); err == nil {
			p.keys = append(p.keys, uint16(key))
		}
	}
	for _, index := range f.Numbers("", dir, "gids") {
		if index > maxGIDIndex {
			break
		}
		name := strconv.Itoa(index)
		// An unused entry is all zeros, or on InfiniBand the subnet prefix and then zeros. An entry of another
		// network namespace reads as unused.
		address, err := netip.ParseAddr(f.Text(dir, "gids", name))
		raw := address.As16()
		if err != nil || address.IsUnspecified() || !p.ethernet() && [8]byte(raw[8:]) == [8]byte{} {
			continue
		}
		g := gid{index: index, address: address.Unmap(), v2: f.Text(dir, "gid_attrs/types", name) == "RoCE v2"}
		g.netdev = f.Text(dir, "gid_attrs/ndevs", name)
		if g.netdev != "" {
			g.netdevMTU = f.Number(0, "sys/class/net", g.netdev, "mtu")
		}
		p.gids = append(p.gids, g)
	}
	return p
}
