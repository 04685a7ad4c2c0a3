package verbs

import (
	"fmt"
	"net/netip"
	"slices"
)

// address describes one GID of a port, as the two sides tell each other.
type address struct {
	Device string     `json:"device"`
	Port   int        `json:"port"`
	Index  int        `json:"index"`
	GID    netip.Addr `json:"gid"`
	Kind   kind       `json:"kind"`
	Prefix int        `json:"prefix"` // The prefix length of its subnet, if it is a network interface's address.
	LID    uint16     `json:"lid"`
	ByGID  bool       `json:"by_gid"` // Packets need the GID, because the LID is not enough.
	MTU    int32      `json:"mtu"`
	Rate   int        `json:"rate"` // The port's rate in Gb/s.

	// Dialled says that it is this side's address in the handshake.
	Dialled bool `json:"dialled"`

	partitions

	maxMessage   int
	trafficClass uint8
}

// kind is the family of an address. Only addresses of one kind can reach each other. Better kinds come first.
type kind uint8

const (
	infiniBand kind = iota
	roceIPv4
	roceIPv6
	roceLinkLocal
	roceV1
)

func (a address) String() string {
	name := fmt.Sprintf("%s:%d:%d", a.Device, a.Port, a.Index)
	switch a.Kind {
	case infiniBand:
		return fmt.Sprintf("%s, InfiniBand, LID %d", name, a.LID)
	case roceV1:
		return fmt.Sprintf("%s, RoCE v1, %v", name, a.GID.Unmap())
	default:
		return fmt.Sprintf("%s, RoCE v2, %v", name, a.GID.Unmap())
	}
}

// How likely two addresses are to reach each other, best first.
const (
	likeHandshake = iota
	samePort
	sameSubnet
	elsewhere
	unreachable
)

func nearness(a, b address) int {
	subnet, _ := a.GID.Unmap().Prefix(a.Prefix)
	switch {
	case a.Kind != b.Kind:
		return unreachable
	case a.Dialled && b.Dialled:
		return likeHandshake
	case a.GID == b.GID:
		return samePort
	case a.Prefix > 0 && subnet.Contains(b.GID.Unmap()):
		return sameSubnet
	case a.Kind == infiniBand:
		return unreachable
	}
	return elsewhere
}

// pair is the two ends of a rail, as indexes of each side's addresses.
type pair struct{ mine, theirs int }

// choose picks up to most pairs of addresses, no two of which share a port. Only the first may be a guess: a
// pair in different subnets, or of addresses that every port has, such as link-local ones.
func choose(mine, theirs []address, most int) (chosen []pair) {
	var all []pair
	for i := range mine {
		for j := range theirs {
			if nearness(mine[i], theirs[j]) != unreachable {
				all = append(all, pair{i, j})
			}
		}
	}
	rank := func(p pair) int {
		a := mine[p.mine]
		if a.Kind >= roceLinkLocal {
			return 100*int(a.Kind) + nearness(a, theirs[p.theirs])
		}
		return 10*nearness(a, theirs[p.theirs]) + int(a.Kind)
	}
	// Rails share the bytes equally, so one of half the speed adds nothing. The handshake may
	// well have come over such a port.
	rate := func(p pair) int { return min(mine[p.mine].Rate, theirs[p.theirs].Rate) }
	best := 0
	for _, p := range all {
		if rank(p) < 10*elsewhere {
			best = max(best, rate(p))
		}
	}
	all = slices.DeleteFunc(all, func(p pair) bool { return rate(p) > 0 && rate(p) <= best/2 })
	slices.SortStableFunc(all, func(p, q pair) int { return rank(p) - rank(q) })
	same := func(a, b address) bool { return a.Device == b.Device && a.Port == b.Port }
	for _, p := range all {
		taken := slices.ContainsFunc(chosen, func(q pair) bool {
			return same(mine[p.mine], mine[q.mine]) || same(theirs[p.theirs], theirs[q.theirs])
		})
		if !taken && len(chosen) < most && (len(chosen) == 0 || rank(p) < 10*elsewhere) {
			chosen = append(chosen, p)
		}
	}
	return chosen
}
