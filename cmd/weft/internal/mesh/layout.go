package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sort"
)

// member is a row and a column of the maps: a rank, or in a run that goes card by card, a port that a rank drives.
type member struct {
	peer
	site int     // Cards meet only those of other sites. A site is a host, or in a job of one host, a rank.
	rail string  // The cards of one rail have the same port name here.
	rate float64 // This is the card's rate in Gb/s.
	cut  string  // If the card is tried no further, this says why.
}

// maxPairs bounds a report.
const maxPairs = MaxRanks * (MaxRanks - 1)

// arrange lays out the hosts, the members and the pairs, once the ranks have described themselves.
func (r *Report) arrange() error {
	r.findHosts()
	if r.byCard() {
		r.dealCards()
	} else {
		for rank := range r.Ranks {
			r.members = append(r.members, member{peer: peer{Rank: rank}, site: rank})
		}
	}
	for from := range r.members {
		for to := range r.members {
			if e := (edge{from, to}); r.meets(e) {
				r.Pairs = append(r.Pairs, r.newPair(e))
			}
		}
		if len(r.Pairs) > maxPairs {
			return fmt.Errorf("--by %s makes more than %d pairs of the job's %d cards; "+
				"take fewer hosts, or name fewer cards in WEFT_DEVICES", r.Config.By, maxPairs, len(r.members))
		}
	}
	switch {
	case len(r.members) == 0:
		return fmt.Errorf("--by %s measures RDMA ports, and no rank has one that is active; "+
			"weft doctor says what a host has", r.Config.By)
	case len(r.Pairs) == 0:
		return errors.New("no two of the job's active RDMA ports can make a pair; weft doctor says what a host has")
	}
	return nil
}

func (r *Report) byCard() bool { return r.Config.By != ByRank }

func (r *Report) meets(e edge) bool {
	from, to := &r.members[e.from], &r.members[e.to]
	return from.site != to.site && (r.Config.By != ByRail || from.rail == to.rail)
}

func (r *Report) newPair(e edge) Pair {
	from, to := r.members[e.from], r.members[e.to]
	return Pair{
		From: from.Rank, To: to.Rank, FromHost: r.Ranks[from.Rank].Host, ToHost: r.Ranks[to.Rank].Host,
		FromDevice: from.Port, ToDevice: to.Port, Status: Skipped, edge: e,
	}
}

// findHosts lists the hosts of the ranks that joined, in the order of their lowest ranks.
func (r *Report) findHosts() {
	for i := range r.Ranks {
		rank := &r.Ranks[i]
		if rank.Host == nil {
			continue
		}
		boot := rank.inventory.Boot
		at := slices.IndexFunc(r.Hosts, func(h *Host) bool {
			return h.Name == *rank.Host && (h.boot == boot || h.boot == "" || boot == "")
		})
		if at < 0 {
			at, r.Hosts = len(r.Hosts), append(r.Hosts, &Host{Name: *rank.Host, Ports: []HostPort{}})
		}
		h := r.Hosts[at]
		rank.on, h.Ranks, h.boot = h, append(h.Ranks, i), cmp.Or(h.boot, boot)
		for _, p := range rank.inventory.Ports {
			if h.port(p.Name) == nil {
				h.Ports = append(h.Ports, HostPort{Port: p})
			}
		}
	}
}

// dealCards makes a member of each active port of each site, and sorts them by rail.
func (r *Report) dealCards() {
	var sites [][]int
	for _, h := range r.Hosts {
		if ranks := slices.DeleteFunc(slices.Clone(h.Ranks), func(rank int) bool { return !r.alive(rank) }); len(ranks) > 0 {
			sites = append(sites, ranks)
		}
	}
	if len(sites) == 1 {
		sites = slices.Collect(slices.Chunk(sites[0], 1))
	}
	for site, ranks := range sites {
		h, load := r.Ranks[ranks[0]].on, map[int]int{}
		for position, p := range h.Ports {
			if rank, found := r.driverOf(p.Name, ranks, load); found && p.active() {
				load[rank]++
				card := member{peer: peer{rank, p.Name}, site: site, rail: r.railOf(h, position), rate: p.Rate}
				r.members = append(r.members, card)
			}
		}
	}
	slices.SortStableFunc(r.members, func(a, b member) int { return cmp.Compare(a.rail, b.rail) })
}

// driverOf chooses the rank that drives a port: of those that may use it, the nearest, and then the least loaded.
func (r *Report) driverOf(port string, ranks []int, load map[int]int) (rank int, found bool) {
	ranks = slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool {
		return findPort(r.Ranks[rank].inventory.Ports, port) == nil
	})
	if len(ranks) == 0 {
		return 0, false
	}
	return slices.MinFunc(ranks, func(a, b int) int {
		nearer := cmp.Compare(r.Ranks[a].inventory.Distances[port], r.Ranks[b].inventory.Distances[port])
		return cmp.Or(nearer, cmp.Compare(load[a], load[b]))
	}), true
}

// railOf names the rail of a host's port after that port. If the first host that has ports names them otherwise, and
// has as many, its port at the same position gives the name.
func (r *Report) railOf(h *Host, position int) string {
	first := r.Hosts[slices.IndexFunc(r.Hosts, func(h *Host) bool { return len(h.Ports) > 0 })]
	name := h.Ports[position].Name
	if len(first.Ports) == len(h.Ports) && first.port(name) == nil && h.port(first.Ports[position].Name) == nil {
		return first.Ports[position].Name
	}
	return name
}

// pair returns the entry for two members, or nil if they do not meet.
func (r *Report) pair(e edge) *Pair {
	i := sort.Search(len(r.Pairs), func(i int) bool {
		at := r.Pairs[i].edge
		return at.from > e.from || at.from == e.from && at.to >= e.to
	})
	if i == len(r.Pairs) || r.Pairs[i].edge != e {
		return nil
	}
	return &r.Pairs[i]
}

func (r *Report) rank(member int) int { return r.members[member].Rank }

// hostOf returns a member's host, or nil if its rank never joined.
func (r *Report) hostOf(member int) *Host { return r.Ranks[r.rank(member)].on }

func (r *Report) inventoryOf(member int) *inventory { return &r.Ranks[r.rank(member)].inventory }

func (r *Report) inPlay(member int) bool {
	return r.alive(r.rank(member)) && r.members[member].cut == ""
}

// usable reports whether both members of a pair can still be measured.
func (r *Report) usable(e edge) bool { return r.inPlay(e.from) && r.inPlay(e.to) }

// rails lists the members that are in play, for each rail. Ranks are all on one.
func (r *Report) rails() (rails [][]int) {
	for i, m := range r.members {
		if i == 0 || m.rail != r.members[i-1].rail {
			rails = append(rails, nil)
		}
		if r.inPlay(i) {
			rails[len(rails)-1] = append(rails[len(rails)-1], i)
		}
	}
	return rails
}

// rounds returns rounds in which each link is measured once, and no rank is in two links.
func (r *Report) rounds() (rounds [][]edge) {
	switch rails := r.rails(); r.Config.By {
	case ByRank:
		rounds = schedule(rails[0])
	case ByRail:
		rounds = r.pack(rails)
	case ByCard:
		rounds = r.pack([][]int{slices.Concat(rails...)})
	}
	return atMost(r.Config.Parallel, rounds)
}

// pack schedules each set of cards. A rank may drive several, so each link goes in the first round after those in
// which either of its ranks is busy.
func (r *Report) pack(sets [][]int) (rounds [][]edge) {
	next := make([]int, len(r.Ranks))
	for _, set := range sets {
		for _, e := range slices.Concat(schedule(set)...) {
			if !r.meets(e) {
				continue
			}
			a, b := r.rank(e.from), r.rank(e.to)
			at := max(next[a], next[b])
			if at == len(rounds) {
				rounds = append(rounds, nil)
			}
			rounds[at], next[a], next[b] = append(rounds[at], e), at+1, at+1
		}
	}
	return rounds
}
