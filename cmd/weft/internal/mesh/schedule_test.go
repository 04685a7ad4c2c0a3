package mesh

import (
	"cmp"
	"testing"
)

func TestScheduleHasEachLinkOnceInDisjointRounds(t *testing.T) {
	for n := range 82 {
		for _, parallel := range []int{0, 1, 3} {
			ranks := make([]int, n)
			for i := range ranks {
				ranks[i] = 2*i + 1 // The even ranks are absent.
			}
			rounds, seen := atMost(cmp.Or(parallel, MaxRanks), schedule(ranks)), map[edge]bool{}
			for _, round := range rounds {
				busy := map[int]bool{}
				for _, e := range round {
					if e.from >= e.to || e.from*e.to%2 == 0 || e.to > 2*n || seen[e] || busy[e.from] || busy[e.to] {
						t.Fatalf("%d ranks: %v is wrong in %v", n, e, round)
					}
					seen[e], busy[e.from], busy[e.to] = true, true, true
				}
				if len(round) == 0 || parallel > 0 && len(round) > parallel {
					t.Fatalf("%d ranks, %d at once: a round has %d links", n, parallel, len(round))
				}
			}
			if len(seen) != n*(n-1)/2 || parallel == 0 && n > 1 && len(rounds) != n-1+n%2 {
				t.Errorf("%d ranks have %d links in %d rounds", n, len(seen), len(rounds))
			}
		}
	}
}
