package doctor

import (
	"maps"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/topology"
)

// route describes how a GPU and a card are connected on the PCIe bus.
type route struct {
	name      string // The card's name.
	gpu, card pciDevice
	distance  topology.Distance
}

func (r route) sharesSwitch() bool { return r.distance.SharesSwitch() }

// located reports whether anything is known of how near the two are.
func (r route) located() bool { return r.sharesSwitch() || r.gpu.Node >= 0 && r.card.Node >= 0 }

func compareRoutes(a, b route) int { return int(a.distance - b.distance) }

// routes lists the routes from a GPU to the active cards, nearest first.
func (h *host) routes(address string) (all []route) {
	gpu, found := h.pci[address]
	for _, c := range h.activeCards() {
		card, onBus := h.pci[c.address]
		if !found || !onBus {
			continue
		}
		all = append(all, route{c.name, gpu, card, h.distances.Distance(gpu.Device, card.Device)})
	}
	slices.SortStableFunc(all, compareRoutes)
	return all
}

func (h *host) judgeTopology() (all []Finding) {
	if len(h.activeCards()) == 0 {
		return h.judgeGPUPairs()
	}
	var nearest []route
	for i, g := range h.gpus {
		routes := h.routes(g.Address)
		all = append(all, h.judgeDistance(gpuName(i), routes))
		nearest = append(nearest, routes[:min(len(routes), 1)]...)
	}
	if len(nearest) == 0 {
		return all
	}
	return append(all, h.judgeIOMMU(nearest), h.judgeACS(nearest))
}

// judgeGPUPairs checks the routes between the GPUs. In each, the second GPU takes the card's place.
func (h *host) judgeGPUPairs() []Finding {
	var pairs []route
	for i, first := range h.gpus {
		for _, second := range h.gpus[:i] {
			a, foundA := h.pci[first.Address]
			b, foundB := h.pci[second.Address]
			if foundA && foundB {
				pairs = append(pairs, route{"", a, b, h.distances.Distance(a.Device, b.Device)})
			}
		}
	}
	if len(pairs) == 0 {
		return nil
	}
	return []Finding{h.judgeIOMMU(pairs), h.judgeACS(pairs)}
}

func (h *host) judgeDistance(gpu string, routes []route) Finding {
	c := check{"gpu-distance", gpu}
	if len(routes) == 0 {
		return c.saw(Unknown, "it or the cards are not on a PCI bus that this process sees")
	}
	best := routes[0]
	var near []string
	for _, r := range routes {
		if compareRoutes(r, best) == 0 {
			near = append(near, r.name)
		}
	}
	names := strings.Join(near, ",")
	switch {
	case best.sharesSwitch():
		return c.saw(OK, "on one PCIe switch with %s", names)
	case best.distance.CrossesSockets():
		return c.saw(Warning, "it is on NUMA node %d and the nearest card, %s, on node %d, at distance %d; "+
			"GPUDirect between sockets is slow or fails, so its bytes are staged",
			best.gpu.Node, best.name, best.card.Node, best.distance-topology.SameNode).
			cure("Use a GPU on node %d, or a card on node %d.", best.card.Node, best.gpu.Node)
	case best.distance > topology.SameNode:
		return c.saw(OK, "on one socket with %s, through the processor", names)
	case best.located():
		return c.saw(OK, "on NUMA node %d with %s, through the processor", best.gpu.Node, names)
	case len(h.distances) <= 1 && !h.virtual:
		return c.saw(OK, "on the only NUMA node with %s, through the processor", names)
	}
	return c.saw(Unknown, "the firmware or the hypervisor does not say where it and the cards are")
}

func (h *host) judgeIOMMU(routes []route) Finding {
	c := check{id: "iommu"}
	for _, r := range routes {
		for _, d := range []pciDevice{r.gpu, r.card} {
			if strings.HasPrefix(d.iommu, "DMA") {
				return c.saw(Warning, "it translates the addresses of %s (%s), which can slow or break GPUDirect",
					d.Address, d.iommu).
					cure("Boot with iommu=pt, or on Arm iommu.passthrough=1. The host then trusts its devices with all memory.")
			}
		}
	}
	if h.virtual {
		return c.saw(Unknown, "a virtual machine cannot see its host's")
	}
	return c.saw(OK, "off, or passing the GPUs and cards through")
}

func (h *host) judgeACS(routes []route) Finding {
	c, bridges := check{id: "acs"}, map[acs]map[string]bool{acsUnread: {}, acsDirect: {}, acsRedirects: {}}
	for _, r := range routes {
		if r.sharesSwitch() {
			shared := topology.SharedBridges(r.gpu.Device, r.card.Device)
			for _, address := range slices.Concat(r.gpu.Bridges[shared:], r.card.Bridges[shared:]) {
				bridges[h.pci[address].acs][address] = true
			}
		}
	}
	switch redirecting := slices.Sorted(maps.Keys(bridges[acsRedirects])); {
	case !slices.ContainsFunc(routes, route.sharesSwitch):
		return c.saw(Skipped, "no GPU shares a PCIe switch with its card or peer")
	case h.virtual:
		return c.saw(Unknown, "a virtual machine cannot see its host's, which needs ACS on, and ATS on the cards")
	case len(redirecting) > 0:
		return c.saw(Warning, "traffic between a GPU and its card or peer is sent round through the processor by %s",
			strings.Join(redirecting, ", ")).
			cure("Unless devices are passed to virtual machines, turn ACS off in the firmware, "+
				"or at each boot for each of them: setpci -s %s ECAP_ACS+6.w=0", redirecting[0])
	case len(bridges[acsUnread]) > 0:
		return c.saw(Unknown, "only root can read the switches' settings").
			cure("Run weft doctor as root, outside any container.")
	}
	return c.saw(OK, "no switch between a GPU and its card or peer redirects their traffic")
}
