package doctor

import (
	"net/netip"
	"path"
	"strconv"
	"strings"
)

const (
	cardsDir = "sys/class/infiniband"
	verbsDir = "sys/class/infiniband_verbs"

	// maxGIDIndex is the highest GID index that a queue pair can use.
	maxGIDIndex = 255
)

func (f files) cards() (all []card) {
	fileOf := map[string]string{}
	for _, name := range f.names(verbsDir) {
		fileOf[f.text(verbsDir, name, "ibdev")] = name
	}
	for _, name := range f.names(cardsDir) {
		dir := path.Join(cardsDir, name)
		c := card{name: name, file: fileOf[name], iWARP: word(f.text(dir, "node_type")) == "RNIC"}
		_, c.driver = path.Split(f.link(dir, "device/driver"))
		c.hasFile = c.file != "" && f.has("dev/infiniband", c.file)
		if chain := pciChain(f.link(dir)); len(chain) > 0 {
			c.address = chain[len(chain)-1]
		}
		for _, number := range f.numbers("", dir, "ports") {
			c.ports = append(c.ports, f.port(number, path.Join(dir, "ports", strconv.Itoa(number))))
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
		number: number, state: word(f.text(dir, "state")), physical: word(f.text(dir, "phys_state")),
		layer: f.text(dir, "link_layer"), rate: f.text(dir, "rate"),
	}
	for _, index := range f.numbers("", dir, "gids") {
		if index > maxGIDIndex {
			break
		}
		name := strconv.Itoa(index)
		// An unused entry is all zeros, or on InfiniBand the subnet prefix and then zeros. An entry of another
		// network namespace reads as unused.
		address, err := netip.ParseAddr(f.text(dir, "gids", name))
		raw := address.As16()
		if err != nil || address.IsUnspecified() || !p.ethernet() && [8]byte(raw[8:]) == [8]byte{} {
			continue
		}
		g := gid{index: index, address: address.Unmap(), v2: f.text(dir, "gid_attrs/types", name) == "RoCE v2"}
		g.netdev = f.text(dir, "gid_attrs/ndevs", name)
		if g.netdev != "" {
			g.netdevMTU = f.number(0, "sys/class/net", g.netdev, "mtu")
		}
		p.gids = append(p.gids, g)
	}
	return p
}
