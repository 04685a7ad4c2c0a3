package mesh

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// This file judges what the ranks say of their paths and ports. Those verdicts need no figure, and so know no noise.

// judgePaths makes the findings about transports, ports, rails and copies.
func (s *survey) judgePaths() {
	var pairs []*Pair
	for i := range s.Pairs {
		if p := &s.Pairs[i]; p.measured() {
			pairs = append(pairs, p)
		}
	}
	wantsRDMA := s.judgeTransports(pairs)
	onRDMA := func(p *Pair) bool { return slices.Contains(rdmaTransports, *p.Transport) }
	var badPorts map[*Host]bool
	if wantsRDMA || s.byCard() || slices.ContainsFunc(pairs, onRDMA) {
		badPorts = s.judgePorts()
	}
	for _, like := range s.alike(pairs) {
		s.judgeRails(like, badPorts)
		s.judgeCopies(like)
	}
}

// alike splits pairs by their transport and scope.
func (r *Report) alike(pairs []*Pair) (sets [][]*Pair) {
	index := map[Kind]int{}
	for _, p := range pairs {
		k := Kind{Transport: *p.Transport, Scope: r.scope(p.edge)}
		if _, seen := index[k]; !seen {
			index[k], sets = len(sets), append(sets, nil)
		}
		sets[index[k]] = append(sets[index[k]], p)
	}
	return sets
}

// judgeTransports names what keeps pairs from the transport that they should use. It reports whether that is RDMA for
// any. Settings.Transport holds for the pairs that cross a network, or if there are none, for all.
func (s *survey) judgeTransports(pairs []*Pair) (wantsRDMA bool) {
	offered := map[string]bool{}
	for _, name := range Transports() {
		offered[name] = slices.ContainsFunc(s.Ranks, func(r Rank) bool { return r.inventory.has(name) })
	}
	var near, far []*Pair
	for _, p := range pairs {
		if s.scope(p.edge).crossesNetwork() {
			far = append(far, p)
		} else {
			near = append(near, p)
		}
	}
	for i, set := range [][]*Pair{far, near} {
		var defects []defect
		for _, p := range set {
			want := s.Transport
			if want == "" || i == 1 && len(far) > 0 {
				want = s.bestTransport(p, offered)
			}
			if want != *p.Transport {
				defects = append(defects, s.transportDefects(p, want)...)
				wantsRDMA = wantsRDMA || slices.Contains(rdmaTransports, want)
			}
		}
		s.addDefects(WrongTransport, defects, set)
	}
	return wantsRDMA
}

// bestTransport returns the best transport that a pair should have got: one that any rank of the job can use, or one
// for which either of its ranks has a port.
func (r *Report) bestTransport(p *Pair, offered map[string]bool) string {
	for _, t := range p.ends[0].PassedOver {
		hasPortFor := func(member int) bool {
			inv := r.inventoryOf(member)
			return *p.Transport == tcp && t.Name != shm && !inv.rulesOut(t.Name) &&
				slices.ContainsFunc(inv.Ports, func(p Port) bool { return p.Configured })
		}
		switch {
		case r.byCard(), t.Name == shm && r.scope(p.edge).crossesNetwork():
		case offered[t.Name], hasPortFor(p.edge.from), hasPortFor(p.edge.to):
			return t.Name
		}
	}
	return *p.Transport
}

// transportDefects blames each rank of a pair that cannot use the transport, or if both can, their link.
func (r *Report) transportDefects(p *Pair, want string) (all []defect) {
	d := defect{pair: p, at: unknown, what: fmt.Sprintf("uses %s in place of %s", *p.Transport, want)}
	for side, member := range p.edge.members() {
		if slices.Contains(rdmaTransports, want) {
			for _, port := range r.inventoryOf(member).Ports {
				d.ports[side] = append(d.ports[side], port.Name)
			}
		}
	}
	for _, member := range p.edge.members() {
		if why := r.inventoryOf(member).lacks(want); why != "" {
			d.at, d.why = member, why
			all = append(all, d)
		}
	}
	if all != nil {
		return all
	}
	outranked := *p.Transport + " comes first, unless WEFT_TRANSPORTS leaves it out"
	d.why = cmp.Or(reasonFor(p.ends[0].PassedOver, want), outranked)
	return []defect{d}
}

// judgeRails names the links that have lost a rail, or lack one. A host's bad port explains that for all of its links.
func (r *Report) judgeRails(pairs []*Pair, badPorts map[*Host]bool) {
	most, used := 0, map[*Host]map[string]bool{}
	for _, h := range r.Hosts {
		used[h] = map[string]bool{}
	}
	for _, p := range pairs {
		for side, member := range p.edge.members() {
			most = max(most, p.ends[side].Rails)
			for _, port := range p.ends[side].Ports {
				used[r.hostOf(member)][port] = true
			}
		}
	}
	var defects []defect
	for _, p := range pairs {
		from, to := r.hostOf(p.edge.from), r.hostOf(p.edge.to)
		d, found := railDefect(p, most, func(port string) bool { return used[from][port] && used[to][port] })
		if found && (badPorts[from] || badPorts[to]) {
			p.accuse("it " + d.what)
		} else if found {
			defects = append(defects, d)
		}
	}
	r.addDefects(RailDown, defects, pairs)
}

// railDefect says what is wrong with a pair's rails. A port that has failed in the handshake is no fault by itself:
// where the rails are apart, two ports of different rails are tried in vain. It is one if the same port has failed at
// both ends, and does not work elsewhere.
func railDefect(p *Pair, most int, worksElsewhere func(port string) bool) (d defect, found bool) {
	sender, receiver := p.ends[0], p.ends[1]
	d = defect{pair: p, at: unknown}
	for side, e := range p.ends {
		for _, failed := range e.Failed {
			d.ports[side], d.why = append(d.ports[side], failed.Name), cmp.Or(d.why, failed.Reason)
		}
		if len(e.Failed) == 0 {
			d.ports[side] = e.Ports
		}
	}
	dead := slices.IndexFunc(sender.Failed, func(t weft.Transport) bool {
		return reasonFor(receiver.Failed, t.Name) != "" && !worksElsewhere(t.Name)
	})
	switch rails := min(sender.Rails, receiver.Rails); {
	case sender.Lost || receiver.Lost:
		d.what, d.why = "has lost a rail during the run", cmp.Or(d.why, "it has come back since")
	case dead >= 0:
		port := sender.Failed[dead]
		d.what, d.why, d.ports = "has a rail that does not work", port.Reason, [2][]string{{port.Name}, {port.Name}}
	case rails < most:
		d.what = fmt.Sprintf("has %s where others have %d", results.Count(rails, "rail"), most)
		d.why = cmp.Or(d.why, "no other was tried; compare the ports' rates, WEFT_DEVICES and WEFT_RAILS")
	default:
		return d, false
	}
	return d, true
}

// ownFault reports whether the reason for a copy lies with the rank that gives it. Its peer then gives one too, such as
// that the queue pairs were closed.
func ownFault(why string) bool {
	return strings.Contains(why, "cannot register the memory") || strings.Contains(why, "StageGPU")
}

// judgeCopies names the ranks whose large messages are copied or staged. If that holds for all alike, it is the
// nature of the system, and gets a note.
func (r *Report) judgeCopies(pairs []*Pair) {
	members, copying := map[int]bool{}, map[int]string{}
	for _, p := range pairs {
		for side, member := range p.edge.members() {
			members[member] = true
			if why := p.ends[side].Copied; ownFault(why) {
				copying[member] = why
			}
		}
	}
	var defects []defect
	someDirect := false
	for _, p := range pairs {
		sender, receiver := p.ends[0], p.ends[1]
		d := defect{
			pair: p, at: unknown, ports: [2][]string{sender.Ports, receiver.Ports},
			what: "has its large messages copied", why: cmp.Or(receiver.Copied, sender.Copied),
		}
		if d.why == "" {
			someDirect = someDirect || sender.Direct || receiver.Direct
			continue
		}
		for _, member := range p.edge.members() {
			if why := copying[member]; why != "" {
				d.at, d.why = member, why
			}
		}
		defects = append(defects, d)
	}
	switch {
	case len(defects) == 0:
	case someDirect || len(copying) > 0 && len(copying) < len(members):
		r.addDefects(Copied, defects, pairs)
	default:
		k := Kind{Transport: *pairs[0].Transport, Scope: r.scope(pairs[0].edge)}
		r.note("Over %s, every rank's large messages are copied: %s.", k, defects[0].why)
	}
}
