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
)

func (m metric) of(p *Pair) *float64 {
	if m == byLatency {
		return p.Latency.P50
	}
	return p.Bandwidth
}

func (m metric) unit() string {
	if m == byLatency {
		return "µs"
	}
	return "MiB/s"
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
	slackWithinHost   = 20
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

// kind returns the kind of a pair that has connected.
func (r *Report) kind(p *Pair) Kind {
	k := Kind{*p.Transport, SameHost}
	if a, b := r.Ranks[p.From].GPU, r.Ranks[p.To].GPU; r.host(p.From) != r.host(p.To) {
		k.Scope = BetweenHosts
	} else if a != nil && b != nil && a.Address == b.Address {
		k.Scope = SameGPU
	}
	return k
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
