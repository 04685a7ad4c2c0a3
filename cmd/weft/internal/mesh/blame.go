package mesh

import (
	"cmp"
	"maps"
	"slices"
)

// cause is something whose slowness would slow a set of pairs of one kind.
type cause struct {
	fault     Fault
	direction Direction // Out or In; Both for the pairs within a host
	a, b      int       // ranks; a host goes by its lowest
	kind      Kind
}

// blamer finds the fewest causes that explain a set of slow pairs.
type blamer struct {
	*Report
	lowest []int         // for each rank, the lowest on its host
	sizes  map[cause]int // how many measured pairs each cause but a link would slow
}

func newBlamer(r *Report) *blamer {
	b, first := &blamer{Report: r, sizes: map[cause]int{}}, map[string]int{}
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
func (b *blamer) causes(p *Pair) []cause {
	k, from, to := b.kind(p), b.lowest[p.From], b.lowest[p.To]
	all := []cause{{SlowLink, Out, p.From, p.To, k}, {SlowRank, Out, p.From, p.From, k}, {SlowRank, In, p.To, p.To, k}}
	if from == to {
		return append(all, cause{SlowHost, Both, from, from, k})
	}
	return append(all, cause{SlowRoute, Out, from, to, k}, cause{SlowHost, Out, from, from, k}, cause{SlowHost, In, to, to, k})
}

// likeliest returns the cause that explains the most of the suspects, and those in their order.
// Of two that explain as many it takes the narrower. A cause is plausible if most of its pairs are
// slow, which those in known also are: a pair that one cause explains does not clear another.
func (b *blamer) likeliest(suspects, known []*Pair) (cause, []*Pair) {
	explains, slow := map[cause][]*Pair{}, map[cause]int{}
	for i, p := range slices.Concat(suspects, known) {
		for _, c := range b.causes(p) {
			slow[c]++
			if i < len(suspects) {
				explains[c] = append(explains[c], p)
			}
		}
	}
	maps.DeleteFunc(explains, func(c cause, _ []*Pair) bool { return 10*slow[c] < 7*b.sizes[c] })
	place := make(map[*Pair]int, len(suspects))
	for i, p := range suspects {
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
