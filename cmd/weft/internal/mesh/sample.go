package mesh

import (
	"context"
	"fmt"
	"slices"
)

// The links of a round may share a host's ports, or a fabric that is oversubscribed. A healthy pair then gets a part of
// its bandwidth, and a host at half speed looks like the rest. So those pairs are marked as shared, which makes them a
// kind of their own, and a sample of each member's links is measured again with nothing to share.

// place is what the ranks that share ports have in common.
type place struct {
	host    *Host
	network string
}

func (r *Report) placeOf(member int) place {
	return place{r.hostOf(member), r.inventoryOf(member).Network}
}

func (r *Report) markShared(link edge) {
	r.pair(link).shared, r.pair(link.reverse()).shared = true, true
}

// markSharedHosts marks each link of a round that crosses a network from a host at which another does so too.
func (r *Report) markSharedHosts(round []edge) {
	if r.byCard() {
		return // Each link has its ports to itself.
	}
	links := map[place]int{}
	round = slices.DeleteFunc(slices.Clone(round), func(e edge) bool { return !r.scope(e).crossesNetwork() })
	for _, e := range round {
		links[r.placeOf(e.from)]++
		links[r.placeOf(e.to)]++
	}
	for _, e := range round {
		if links[r.placeOf(e.from)] > 1 || links[r.placeOf(e.to)] > 1 {
			r.markShared(e)
		}
	}
}

// sample measures the samples with each host in one link at a time. If the fabric is then still shared, it measures
// them one by one.
func (s *survey) sample(ctx context.Context) {
	rounds := s.samples()
	s.measureShared(ctx, rounds, s.Config.Parallel)
	if s.Config.Parallel == 1 || !s.sharesFabric(ctx) {
		return
	}
	s.note("Pairs were faster alone than in their rounds, so the links of a round share some part of the network. " +
		"A sample of them was measured one by one.")
	for _, p := range s.networkPairs() {
		s.markShared(p.edge)
	}
	s.measureShared(ctx, rounds, 1)
}

// samples returns rounds in which each member meets minEvidence others, of as many hosts as there are.
func (r *Report) samples() (rounds [][]edge) {
	for _, rail := range r.rails() {
		var sites [][]int // These have the members of each place.
		var numbers []int
		index := map[place]int{}
		for _, m := range rail {
			i, seen := index[r.placeOf(m)]
			if !seen {
				i, index[r.placeOf(m)] = len(sites), len(sites)
				sites, numbers = append(sites, nil), append(numbers, i)
			}
			sites[i] = append(sites[i], m)
		}
		meetings := schedule(numbers)
		for turn := range min(len(meetings), 1) * minEvidence {
			rounds = append(rounds, sampleRounds(sites, meetings[turn%len(meetings)], turn)...)
		}
	}
	return rounds
}

// sampleRounds returns rounds in which each member of the sites that meet takes part. Each turn pairs them differently.
func sampleRounds(sites [][]int, meetings []edge, turn int) (rounds [][]edge) {
	for _, meeting := range meetings {
		here, there := sites[meeting.from], sites[meeting.to]
		for i := range max(len(here), len(there)) {
			if i == len(rounds) {
				rounds = append(rounds, nil)
			}
			rounds[i] = append(rounds[i], edge{here[i%len(here)], there[(i+turn)%len(there)]})
		}
	}
	return rounds
}

// measureShared measures again those links of the rounds that are marked as shared, up to parallel at once.
func (s *survey) measureShared(ctx context.Context, rounds [][]edge, parallel int) {
	for i, round := range rounds {
		round = slices.DeleteFunc(slices.Clone(round), func(e edge) bool {
			p := s.pair(e)
			return p == nil || !p.shared || !p.measured() || !s.pair(e.reverse()).measured()
		})
		for links := range slices.Chunk(round, parallel) {
			if ctx.Err() != nil {
				return
			}
			s.progress(fmt.Sprintf("sample %d of %d", i+1, len(rounds)))
			outcomes := s.measurer.measure(ctx, links, true)
			for _, e := range links { // A link that was cut short keeps its figures.
				there, back := outcomes[e], outcomes[e.reverse()]
				if there.bandwidth != nil && back.bandwidth != nil || there.failure != "" || back.failure != "" {
					s.store(map[edge]*outcome{e: there, e.reverse(): back})
				}
			}
		}
	}
}

// networkPairs lists the measured pairs that cross a network, and are not marked as shared.
func (r *Report) networkPairs() (pairs []*Pair) {
	for i := range r.Pairs {
		if p := &r.Pairs[i]; p.measured() && !p.shared && r.usable(p.edge) && r.scope(p.edge).crossesNetwork() {
			pairs = append(pairs, p)
		}
	}
	return pairs
}

// sharesFabric reports whether two of a few pairs, from the middle of the field, are clearly faster alone.
func (s *survey) sharesFabric(ctx context.Context) bool {
	const tries, gain = 5, 1.2
	pairs, gains := s.networkPairs(), 0
	if len(pairs) < 2*tries {
		return false // So few links hardly ran at once.
	}
	slices.SortStableFunc(pairs, func(a, b *Pair) int { return byBandwidth.bestFirst(*a.Bandwidth, *b.Bandwidth) })
	for i := range tries {
		p := pairs[(2+i)*len(pairs)/(2*tries)]
		s.progress("measuring " + s.nameLink(p.edge, Out) + " alone")
		outcomes := s.measurer.measure(ctx, []edge{p.edge}, true)
		if now := outcomes[p.edge]; now.corrupt || outcomes[p.edge.reverse()].corrupt {
			s.store(outcomes)
			return false
		} else if now.bandwidth != nil && *now.bandwidth >= gain**p.Bandwidth {
			gains++
		}
	}
	return gains >= 2
}
