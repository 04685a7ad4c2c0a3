package mesh

import "slices"

// edge is an ordered pair of members. As a link, it stands for both directions.
type edge struct{ from, to int }

func (e edge) reverse() edge { return edge{e.to, e.from} }

// members lists the sender and the receiver, in the order of a pair's ends.
func (e edge) members() [2]int { return [2]int{e.from, e.to} }

// schedule returns rounds in which every two ranks meet once, and no rank is in two links of a round.
// That takes n-1 rounds, or n if n is odd.
func schedule(ranks []int) (rounds [][]edge) {
	// The circle method: an odd number of ranks stand in a ring, and meet across a line through
	// one of them. That one meets the rank that is left out of the ring, if there is one.
	ring := len(ranks) - 1 + len(ranks)%2
	for pivot := range ring {
		var round []edge
		if ring < len(ranks) {
			round = append(round, edge{ranks[pivot], ranks[ring]})
		}
		for i := 1; i <= ring/2; i++ {
			a, b := (pivot+i)%ring, (pivot+ring-i)%ring
			round = append(round, edge{ranks[min(a, b)], ranks[max(a, b)]})
		}
		if len(round) > 0 {
			rounds = append(rounds, round)
		}
	}
	return rounds
}

// atMost splits the rounds that have more than that many links.
func atMost(links int, rounds [][]edge) (split [][]edge) {
	for _, round := range rounds {
		split = slices.AppendSeq(split, slices.Chunk(round, links))
	}
	return split
}
