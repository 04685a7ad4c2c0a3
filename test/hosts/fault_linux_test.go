package hosts

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// These tests reconfigure the hosts, and restore them.

func TestPortsWithUnequalMTUs(t *testing.T) {
	needLeaveToDisrupt(t)
	p := connect(t, "verbs")
	p.needOwnInterfaces()
	p.close()
	// The dialler has the smaller MTU on the first rail, and the listener on the second.
	for i, rail := range p.rails[:min(len(p.rails), 2)] {
		rail[i].setMTU(t, 1500)
	}
	q := connect(t, "verbs")
	q.requireNative(p.rails)
}

func TestRailGoesDownAndComesBack(t *testing.T) {
	needLeaveToDisrupt(t)
	p := connect(t, "verbs")
	if len(p.rails) < 2 {
		t.Skip("it needs two rails")
	}
	p.needOwnInterfaces()
	p.interrupt(first, p.rails[:1], func() { p.requireNative(p.rails[1:]) })
	// Now the rail that has come back must do all the work.
	p.interrupt(second, p.rails[1:], func() { p.requireNative(p.rails[:1]) })
}

func TestTCPStandsInUntilTheRailsComeBack(t *testing.T) {
	needLeaveToDisrupt(t)
	p := connect(t, "verbs,tcp")
	p.needOwnInterfaces()
	onTCP := func(h host) bool { return slices.Contains(p.state(h).Path.Rails, weft.Transport{Name: "tcp"}) }
	p.interrupt(first, p.rails, func() {
		if !onTCP(first) || !onTCP(second) {
			t.Fatalf("TCP does not stand in: %s", p.paths())
		}
	})
	if onTCP(first) || onTCP(second) {
		t.Fatalf("TCP still stands in: %s", p.paths())
	}
}

// interrupt takes h's ports of some rails down under traffic, calls meanwhile, and brings them up under traffic.
// It requires that all rails then work as before.
func (p *pair) interrupt(h host, rails [][2]port, meanwhile func()) {
	p.Helper()
	others := slices.DeleteFunc(slices.Clone(p.rails), func(r [2]port) bool { return slices.Contains(rails, r) })
	var plugs []func()
	p.during(func() {
		for _, rail := range rails {
			plugs = append(plugs, rail[h].unplug(p.T))
		}
		p.awaitRails(others)
	})
	meanwhile()
	p.during(func() {
		for _, plug := range plugs {
			plug()
		}
		began := time.Now()
		p.awaitRails(p.rails)
		p.Logf("%d of %d rails were in use again %.1f s after the ports of %v came up",
			len(rails), len(p.rails), time.Since(began).Seconds(), h)
	})
	p.requireNative(p.rails)
}

// Each port has a /31, whose other address is its gateway. The far host answers for that address, and so gets the
// packets as a router would. Either port has a route to both of the far host's, but reaches only one.
func TestRoutedSubnets(t *testing.T) {
	needGuests(t, "it would replace the ports' addresses; the check of traffic says which rails are routed")
	for _, h := range bothHosts {
		const forEachPort = "for i in 0 1; do %s || exit; done"
		const change = "ip addr flush dev d$i scope global && ip addr add 10.%[1]d.$i.0/31 dev d$i && " +
			"ip addr add 10.%[2]d.$i.1/32 dev lo && ip route add 10.%[2]d.0.0/16 via 10.%[1]d.$i.1 dev d$i metric $i"
		t.Cleanup(func() {
			h.run(t, forEachPort, "ip addr flush dev d$i scope global")
			h.run(t, "ip addr flush dev lo to 10.0.0.0/8 && "+
				"ip addr add 192.0.2.%d/24 dev d0 && ip addr add 198.51.100.%[1]d/24 dev d1", h+1)
		})
		h.run(t, forEachPort, fmt.Sprintf(change, h+1, 2-h))
	}
	p := connect(t, "verbs")
	for _, rail := range p.rails {
		if p.describeRoute(rail) != routed {
			t.Fatalf("the rail from %v is not routed", rail[first].address)
		}
	}
	p.requireNative(p.rails)
	p.interrupt(first, p.rails[1:], func() {})
}

const bypassesFilters = "a card's packets bypass the kernel's filters, so only a switch could drop them"

// dropLargePackets gives the path to the second guest's first port a small MTU.
func dropLargePackets(t *testing.T) (mend func() int) {
	t.Helper()
	return second.drop(t, "iifname d0 meta length > 1500")
}

// requireOnlySecondRail requires that the second rail does all the work, and that the first's reason names the MTU.
func (p *pair) requireOnlySecondRail() {
	p.Helper()
	last := p.rails[len(p.rails)-1:]
	if len(p.inUse(first)) != 1 || last[0][first].device != "rxe1" ||
		!strings.Contains(p.state(first).Path.String(), "MTU") {
		p.Fatalf("want rxe1 alone, and the MTU as the reason: %s", p.paths())
	}
	p.requireNative(last)
}

func TestPathThatDropsLargePackets(t *testing.T) {
	needGuests(t, bypassesFilters+"; the check of traffic fails on such a path")
	dropLargePackets(t)
	dial(t, "verbs").requireOnlySecondRail()
}

func TestPathThatBeginsToDropLargePackets(t *testing.T) {
	needGuests(t, bypassesFilters)
	t.Setenv("WEFT_RAIL_TIMEOUT", "2s")
	p := connect(t, "verbs")
	var mend func() int
	p.during(func() {
		mend = dropLargePackets(t)
		p.awaitRails(p.rails[1:])
	})
	p.requireOnlySecondRail()

	// The rail is not taken up while the fault lasts, though small packets cross it.
	for packets := p.rails[0][first].packetsSent(t); p.rails[0][first].packetsSent(t) < packets+10; {
		p.ok(p.ctx.Err())
		time.Sleep(50 * time.Millisecond)
	}
	if len(p.inUse(first)) != 1 || p.state(first).RDMA.RailsLost != 1 {
		t.Fatalf("the rail was taken up too soon: %s", p.paths())
	}

	mend()
	p.awaitRails(p.rails)
	p.requireNative(p.rails)
}

func TestPacketLoss(t *testing.T) {
	needGuests(t, bypassesFilters)
	p := connect(t, "verbs")
	var stops []func() int
	for _, h := range bothHosts {
		stops = append(stops, h.drop(t, "numgen random mod 100 < 2"))
	}
	p.requireNative(p.rails)
	for h, stop := range stops {
		if stop() == 0 {
			t.Fatalf("%v dropped no packet", host(h))
		}
	}
	t.Logf("the hosts dropped %d and %d packets", stops[first](), stops[second]())
}
