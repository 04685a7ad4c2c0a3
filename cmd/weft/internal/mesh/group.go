package mesh

import (
	"cmp"
	"maps"
	"slices"
)

// metric is a figure by which pairs are compared.
type metric string

const (
	byBandwidth metric = "bandwidth"
	byLatency   metric = "latency" // This is the median latency.
	byShare     metric = "share"   // This is the bandwidth in an incast, which only the maps compare.
)

func (m metric) of(p *Pair) *float64 {
	switch m {
	case byLatency:
		return p.Latency.P50
	case byShare:
		return p.share
	default:
		return cmp.Or(p.OneWay, p.Bandwidth)
	}
}

// bestFirst compares two figures, to sort the better one first.
func (m metric) bestFirst(a, b float64) int {
	if m == byLatency {
		return cmp.Compare(a, b)
	}
	return cmp.Compare(b, a)
}

// Latencies are compared after these microseconds are added to both. Within a host, whether the
// scheduler gives two ranks one core or two changes their latency many times over.
const (
	slackBetweenHosts = 0.5
	slackWithinHost   = 100
)

// slowness says how many times worse than the reference a figure is, for a pair of this kind.
func (k Kind) slowness(m metric, figure, reference float64) float64 {
	switch {
	case m == byBandwidth:
		return reference / figure
	case k.Scope == BetweenHosts:
		return (figure + slackBetweenHosts) / (reference + slackBetweenHosts)
	}
	return (figure + slackWithinHost) / (reference + slackWithinHost)
}

// factor returns the slowness at which a pair of this kind is slow, or 0 if none is.
func (r *Report) factor(m metric, k Kind) float64 {
	switch c := r.Config; {
	case c.SlowFactor == nil:
		return 0
	case m == byBandwidth && (k.Scope.crossesNetwork() || r.byCard()) && !k.Shared:
		return *c.NetworkFactor
	default:
		return *c.SlowFactor
	}
}

func (r *Report) scope(e edge) Scope {
	switch a, b := r.inventoryOf(e.from), r.inventoryOf(e.to); {
	case r.hostOf(e.from) != r.hostOf(e.to):
		return BetweenHosts
	case a.Network != b.Network:
		return BetweenNamespaces
	case a.GPU != nil && b.GPU != nil && a.GPU.Address == b.GPU.Address:
		return SameGPU
	}
	return SameHost
}

// kind returns the kind of a pair that has connected.
func (r *Report) kind(p *Pair) Kind {
	return Kind{*p.Transport, r.scope(p.edge), p.shared, min(r.members[p.edge.from].rate, r.members[p.edge.to].rate)}
}

// group sorts the measured pairs by kind. The reference is the better quartile and not the
// median, because one slow host of three slows two thirds of the pairs between them.
func (r *Report) group() []Group {
	members := map[Kind][]*Pair{}
	for i := range r.Pairs {
		if p := &r.Pairs[i]; p.measured() {
			members[r.kind(p)] = append(members[r.kind(p)], p)
		}
	}
	groups := []Group{}
	byName := func(a, b Kind) int { return cmp.Compare(a.String(), b.String()) }
	for _, k := range slices.SortedFunc(maps.Keys(members), byName) {
		quartile := func(m metric) float64 {
			slices.SortFunc(members[k], func(a, b *Pair) int { return m.bestFirst(*m.of(a), *m.of(b)) })
			return *m.of(members[k][len(members[k])/4])
		}
		groups = append(groups, Group{k, len(members[k]), quartile(byLatency), quartile(byBandwidth)})
	}
	return groups
}

// reference returns the figure that a measured pair is compared with.
func (r *Report) reference(m metric, p *Pair) float64 {
	k := r.kind(p)
	g := r.Groups[slices.IndexFunc(r.Groups, func(g Group) bool { return g.Kind == k })]
	if m == byLatency {
		return g.Latency
	}
	return g.Bandwidth
}

// slowness says how many times worse than its group's reference a measured pair is.
func (r *Report) slowness(m metric, p *Pair) float64 {
	return r.kind(p).slowness(m, *m.of(p), r.reference(m, p))
}
