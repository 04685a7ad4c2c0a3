package mesh

import (
	"cmp"
	"maps"
	"slices"
)

// cause is something whose slowness would slow a set of pairs of one kind.
type cause struct {
	fault     Fault
	direction Direction // This is Out or In, or Both for a rail, and for the pairs within a host.
	a, b      int       // These are members. A host or a rail is named by its lowest member.
	kind      Kind
}

// causeFinder finds the fewest causes that explain a set of slow pairs.
type causeFinder struct {
	*Report
	lowest []int          // For each member, this has the lowest member on its host.
	onRail map[string]int // This has the lowest member of each rail.
	sizes  map[cause]int  // This has how many measured pairs each cause would slow, except for links.
}

func newCauseFinder(r *Report) *causeFinder {
	b, onHost := &causeFinder{Report: r, onRail: map[string]int{}, sizes: map[cause]int{}}, map[*Host]int{}
	for i, m := range slices.Backward(r.members) {
		onHost[r.hostOf(i)], b.onRail[m.rail] = i, i
	}
	for i := range r.members {
		b.lowest = append(b.lowest, onHost[r.hostOf(i)])
	}
	for i := range r.Pairs {
		if p := &r.Pairs[i]; p.measured() {
			for _, c := range b.causes(p)[1:] {
				b.sizes[c]++
			}
		}
	}
	return b
}

// causes lists what could slow a pair, beginning with its own link.
func (b *causeFinder) causes(p *Pair) []cause {
	e, k := p.edge, b.kind(p)
	all := []cause{{SlowLink, Out, e.from, e.to, k}, {SlowRank, Out, e.from, e.from, k}, {SlowRank, In, e.to, e.to, k}}
	if rail := b.members[e.from].rail; b.byCard() && rail == b.members[e.to].rail {
		all = append(all, cause{SlowRail, Both, b.onRail[rail], b.onRail[rail], k})
	}
	from, to := b.lowest[e.from], b.lowest[e.to]
	if from == to {
		return append(all, cause{SlowHost, Both, from, from, k})
	}
	return append(all,
		cause{SlowRoute, Out, from, to, k}, cause{SlowHost, Out, from, from, k}, cause{SlowHost, In, to, to, k})
}

// likeliest returns the cause that explains the most outliers, and those outliers in their order. Of
// two causes that explain as many, it takes the narrower. A cause is considered only if 70% of its
// pairs are slow. The pairs in known, which earlier causes explain, count as slow too, since one cause
// for a pair does not rule out another.
func (b *causeFinder) likeliest(outliers, known []*Pair) (cause, []*Pair) {
	explains, slow := map[cause][]*Pair{}, map[cause]int{}
	for i, p := range slices.Concat(outliers, known) {
		for _, c := range b.causes(p) {
			slow[c]++
			if i < len(outliers) {
				explains[c] = append(explains[c], p)
			}
		}
	}
	maps.DeleteFunc(explains, func(c cause, _ []*Pair) bool { return 10*slow[c] < 7*b.sizes[c] })
	place := make(map[*Pair]int, len(outliers))
	for i, p := range outliers {
		place[p] = i
	}
	width := []Fault{SlowLink, SlowRank, SlowRoute, SlowHost, SlowRail}
	best := slices.MinFunc(slices.Collect(maps.Keys(explains)), func(x, y cause) int {
		return cmp.Or(
			cmp.Compare(len(explains[y]), len(explains[x])),
			cmp.Compare(slices.Index(width, x.fault), slices.Index(width, y.fault)),
			cmp.Compare(place[explains[x][0]], place[explains[y][0]]),
			cmp.Compare(y.direction, x.direction),
		)
	})
	return best, explains[best]
}

// sharedPairs lists the healthy-looking pairs that a cause would slow, and that were measured beside other links.
func (b *causeFinder) sharedPairs(c cause) (pairs []*Pair) {
	if c.kind.Shared || c.fault == SlowLink {
		return nil
	}
	c.kind.Shared = true
	for i := range b.Pairs {
		if p := &b.Pairs[i]; p.shared && p.Status == OK && slices.Contains(b.causes(p), c) {
			pairs = append(pairs, p)
		}
	}
	return pairs
}

// mirror returns the cause that would slow the reverse of each of c's pairs.
func (c cause) mirror() cause {
	if c.a != c.b {
		c.a, c.b = c.b, c.a
	} else if c.direction != Both {
		c.direction = map[Direction]Direction{In: Out, Out: In}[c.direction]
	}
	return c
}
