package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// judgePorts lists the findings by check, so that ports can be compared at a glance.
func (h *host) judgePorts() []Finding {
	var states, gids, mtus, marks []Finding
	cards := h.cardsInUse()
	// A port that is down or has no GID is only a warning if another port works, unless WEFT_DEVICES is set.
	down := Failure
	hasActivePort := func(c card) bool { return slices.ContainsFunc(c.ports, port.active) }
	if len(h.devices()) == 0 && slices.ContainsFunc(cards, hasActivePort) {
		down = Warning
	}
	empty := Failure
	if len(h.devices()) == 0 && h.pathsErr == nil && h.whyUnusable("verbs") == "" {
		empty = Warning
	}
	for _, c := range cards {
		for _, p := range c.ports {
			name := fmt.Sprintf("%s:%d", c.name, p.number)
			states = append(states, judgeState(name, p, down))
			if p.active() && c.overVerbs() {
				gids = append(gids, judgeGIDs(name, p, empty))
				mtus = append(mtus, judgeMTU(name, p, h.verbs[c.name].mtus[p.number]))
				marks = append(marks, h.judgeMarks(name, p))
			}
		}
	}
	return slices.Concat(states, gids, mtus, marks)
}

func judgeState(name string, p port, down Status) Finding {
	c := check{"port-state", name}
	if p.state == "" {
		return c.saw(Unknown, "the kernel does not say")
	} else if p.active() {
		return c.saw(OK, "active, %s, %s", p.layer, p.rate)
	}
	cure := "Check the cable, the transceiver and the switch's port."
	switch {
	case p.ethernet():
		netdev := "NETDEV"
		if len(p.gids) > 0 {
			netdev = cmp.Or(p.gids[0].netdev, netdev)
		}
		cure = "Run ip link set " + netdev + " up; rdma link names the interface. " +
			"If it is up, check the cable and the switch's port."
	case p.physical == "LinkUp":
		cure = "The link is up, and no subnet manager has configured it. Start opensm on one host, or the switch's own."
	case p.physical == "Disabled":
		cure = "The port is switched off. Enable it with ibportstate, or restart the driver."
	}
	if down == Warning {
		cure += " If the port is a spare, list the others in WEFT_DEVICES."
	}
	return c.saw(down, "%s, and its physical state is %s", p.state, p.physical).cure("%s", cure)
}

// maxShownGIDs is the most GIDs that are listed for a port.
const maxShownGIDs = 4

func judgeGIDs(name string, p port, empty Status) Finding {
	c := check{"gids", name}
	switch {
	case len(p.gids) == 0 && p.ethernet():
		return c.saw(empty, "it has no address in this network namespace").
			cure("Give its interface an IP address. A container needs the host's network, " +
				"or an interface of its own on this card.")
	case len(p.gids) == 0:
		return c.saw(empty, "it has no GID").
			cure("Have the subnet manager give the port a GUID; a virtual function needs one set on the host.")
	case !p.ethernet():
		return c.saw(OK, "%v", p.gids[0].address)
	}
	var routable []string
	for _, g := range p.gids {
		if g.v2 && !g.address.IsLinkLocalUnicast() {
			routable = append(routable, fmt.Sprintf("%v on %s (index %d)", g.address, g.netdev, g.index))
		}
	}
	switch {
	case len(routable) > maxShownGIDs:
		return c.saw(OK, "RoCE v2: %s, and %d more", strings.Join(routable[:maxShownGIDs], ", "), len(routable)-maxShownGIDs)
	case len(routable) > 0:
		return c.saw(OK, "RoCE v2: %s", strings.Join(routable, ", "))
	case slices.ContainsFunc(p.gids, func(g gid) bool { return g.v2 }):
		return c.saw(Warning, "its RoCE v2 addresses are all link-local, and cross no router").
			cure("Give %s an IP address in the fabric's subnet.", cmp.Or(p.gids[0].netdev, "its interface"))
	}
	return c.saw(Warning, "it has only RoCE v1, which crosses no router and cannot talk to v2").
		cure("Turn RoCE v2 on in the card's driver or firmware.")
}

const (
	// roceHeaders is the least that a write adds to its payload: IPv4, UDP, two transport headers and a checksum.
	roceHeaders = 20 + 8 + 12 + 16 + 4

	// roceRoom is more than any driver reserves for those headers.
	roceRoom = 104
)

func judgeMTU(name string, p port, m mtu) Finding {
	c := check{"mtu", name}
	if m.active == 0 {
		return c.saw(Unknown, "only an open device tells it")
	}
	netdev := gid{netdev: "its interface"}
	for _, g := range p.gids {
		if g.netdevMTU > 0 && (netdev.netdevMTU == 0 || g.netdevMTU < netdev.netdevMTU) {
			netdev = g
		}
	}
	const everywhere = "Set the MTU of %s to %d or more, and the same on the switches and the peers."
	switch known := p.ethernet() && netdev.netdevMTU > 0; {
	case known && m.active+roceHeaders > netdev.netdevMTU:
		return c.saw(Warning, "%d, and %s has %d, which such a packet does not fit; "+
			"small messages may pass and large ones stall", m.active, netdev.netdev, netdev.netdevMTU).
			cure(everywhere, netdev.netdev, m.active+roceRoom)
	case m.active >= m.most:
		return c.saw(OK, "%d, the most that the port can do", m.active)
	case known:
		return c.saw(Note, "%d of a possible %d, as %s has %d; that costs some bandwidth",
			m.active, m.most, netdev.netdev, netdev.netdevMTU).
			cure(everywhere, netdev.netdev, m.most+roceRoom)
	case p.ethernet():
		return c.saw(Note, "%d of a possible %d; that costs some bandwidth", m.active, m.most).
			cure(everywhere, netdev.netdev, m.most+roceRoom)
	}
	return c.saw(Note, "%d of a possible %d; that costs some bandwidth", m.active, m.most).
		cure("Raise the MTU of the switch's port, and have the subnet manager sweep again.")
}
