package mesh

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// defect is something that is wrong with a pair's path.
type defect struct {
	pair      *Pair
	at        int         // This is the member at fault, or unknown.
	ports     [2][]string // These are the ports concerned, at the sender and at the receiver.
	what, why string      // The first is a predicate, whose subject is whatever is at fault.
}

const unknown = -1

// culprit is what several defects have in common: a link, a member, a host, or with none of these, the whole job.
type culprit struct {
	link   edge
	member int // This is unknown unless the culprit is one.
	host   *Host

	what, why string // Defects that differ in these make findings of their own.
}

// addDefects makes a finding for each culprit of the defects, which were found among those pairs.
func (r *Report) addDefects(kind Fault, defects []defect, among []*Pair) {
	if len(defects) == 0 {
		return
	}
	blame := r.newBlame(defects, among)
	var order []culprit
	explained := map[culprit][]defect{}
	for _, d := range defects {
		c := blame.culpritOf(d)
		if explained[c] == nil {
			order = append(order, c)
		}
		explained[c] = append(explained[c], d)
		d.pair.accuse("it " + d.what)
	}
	for _, c := range order {
		r.Findings = append(r.Findings, r.defectFinding(kind, c, explained[c]))
	}
}

// blame finds the culprits of some defects.
type blame struct {
	*Report
	everywhere bool
	pairs      map[culprit]int // This counts the pairs of each member and host, and of those the defective ones.
	defective  map[culprit]int
}

func (r *Report) newBlame(defects []defect, among []*Pair) *blame {
	b := &blame{Report: r, pairs: map[culprit]int{}, defective: map[culprit]int{}}
	for _, p := range among {
		for _, c := range b.suspects(p) {
			b.pairs[c]++
		}
	}
	unplaced := 0
	for _, d := range defects {
		if d.at == unknown {
			unplaced++
			for _, c := range b.suspects(d.pair) {
				b.defective[c]++
			}
		}
	}
	b.everywhere = unplaced == len(among) && len(among) > 2
	return b
}

// suspects lists a pair's members, and then its hosts if those differ.
func (b *blame) suspects(p *Pair) []culprit {
	all := []culprit{{member: p.edge.from}, {member: p.edge.to}}
	if from, to := b.hostOf(p.edge.from), b.hostOf(p.edge.to); from != to {
		all = append(all, culprit{member: unknown, host: from}, culprit{member: unknown, host: to})
	}
	return all
}

// culpritOf returns the member or host that explains the most defects, if that is more than a link does and 70% of its
// pairs have one. Members of one host that give the same reason make one culprit.
func (b *blame) culpritOf(d defect) culprit {
	e := d.pair.edge
	switch {
	case d.at != unknown:
		return culprit{member: unknown, host: b.hostOf(d.at), what: d.what, why: d.why}
	case b.everywhere:
		return culprit{member: unknown, what: d.what}
	}
	best, most := culprit{link: edge{min(e.from, e.to), max(e.from, e.to)}, member: unknown}, 2
	for _, c := range b.suspects(d.pair) {
		if n := b.defective[c]; n > most && 10*n >= 7*b.pairs[c] {
			best, most = c, n
		}
	}
	best.what = d.what
	return best
}

// covers reports whether a member of a defect's pair is a part of the culprit.
func (c culprit) covers(r *Report, d defect, member int) bool {
	switch {
	case d.at != unknown:
		return member == d.at
	case c.member != unknown:
		return member == c.member
	}
	return c.host == nil || c.host == r.hostOf(member)
}

func (r *Report) defectFinding(kind Fault, c culprit, defects []defect) Finding {
	members, ports, pairs := map[int]bool{}, map[string]bool{}, map[*Pair]bool{}
	for _, d := range defects {
		pairs[d.pair] = true
		for side, member := range d.pair.edge.members() {
			if c.covers(r, d, member) {
				members[member] = true
				for _, port := range d.ports[side] {
					ports[port] = true
				}
			}
		}
	}
	at := slices.Sorted(maps.Keys(members))
	f := r.findingAt(kind, at...)
	f.Devices = slices.Sorted(maps.Keys(ports))
	var subject string
	switch {
	case c.link != edge{}:
		subject = "Link " + r.describeLink(c.link, Both)
	case len(at) == 1:
		subject = capital(r.describeMember(at[0]))
	case c.host != nil:
		subject = fmt.Sprintf("Host %s (%s)", results.Printable(c.host.Name), nameRanks(f.Ranks))
	default:
		subject = "Every link of " + results.Printable(some(f.Hosts))
	}
	f.Message = fmt.Sprintf("%s%s %s, in %s: %s.", subject, r.through(f.Devices), c.what,
		results.Count(len(pairs), "pair"), cmp.Or(c.why, defects[0].why))
	return f
}

// accuse marks a measured pair as part of a finding about its bandwidth or its path.
func (p *Pair) accuse(reason string) {
	p.Status, p.accused = Slow, true
	if !strings.Contains(p.Reason, reason) {
		p.Reason = strings.TrimPrefix(p.Reason+"; "+reason, "; ")
	}
}
