package mesh

import (
	"cmp"
	"maps"
	"slices"
)

// cause is something whose slowness would slow a set of pairs of one kind.
type cause struct {
	fault     Fault
	direction Direction // This is Out or In, or Both for the pairs within a host.
	a, b      int       // These are ranks. A host is named by its lowest rank.
	kind      Kind
}

// causeFinder finds the fewest causes that explain a set of slow pairs.
type causeFinder struct {
	*Report
	lowest []int         // For each rank, this has the lowest rank on its host.
	sizes  map[cause]int // This has how many measured pairs each cause would slow, except for links.
}

func newCauseFinder(r *Report) *causeFinder {
	b, first := &causeFinder{Report: r, sizes: map[cause]int{}}, map[string]int{}
	for rank := range r.Ranks {
		if _, seen := first[r.host(rank)]; !seen {
			first[r.host(rank)] = rank
		}
		b.lowest = append(b.lowest, first[r.host(rank)])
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
	k, from, to := b.kind(p), b.lowest[p.From], b.lowest[p.To]
	all := []cause{{SlowLink, Out, p.From, p.To, k}, {SlowRank, Out, p.From, p.From, k}, {SlowRank, In, p.To, p.To, k}}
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
	width := []Fault{SlowLink, SlowRank, SlowRoute, SlowHost}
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

// mirror returns the cause that would slow the reverse of each of c's pairs.
func (c cause) mirror() cause {
	if c.a != c.b {
		c.a, c.b = c.b, c.a
	} else if c.direction != Both {
		c.direction = map[Direction]Direction{In: Out, Out: In}[c.direction]
	}
	return c
}
