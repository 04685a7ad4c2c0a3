package verbs

import (
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/topology"
)

// This file pairs the two sides' addresses. Only a test packet shows whether a pair works, so that takes up to
// maxRounds rounds. The first tries the best pairs: the fastest, and of those the nearest to both processes. A
// fabric may not join those, so the next tries pairs that are likely to be joined. If nothing has worked, the last
// tries the surest pairs, however slow or far they are.

// maxRounds bounds the rounds of one handshake.
const maxRounds = 3

// pair is the two ends of a rail, as indexes of each side's addresses.
type pair struct{ mine, theirs int }

// chooser picks the pairs of one handshake.
type chooser struct {
	mine, theirs []address
	most         int // This is the most rails.

	// spread says that the process has a local rank or a GPU. The handshake's own addresses then get no
	// preference, since all the ranks of a host would share them.
	spread bool

	suspect map[pair]error // These have failed in recent handshakes.

	round           int
	over            bool
	working, failed []pair
}

// next returns the pairs to try in the next round, or none if the choice is over. last says that there is no time
// for another round after it. The caller adds each pair to c.working or to c.failed.
func (c *chooser) next(last bool) []pair {
	first := c.round == 0
	c.round++
	// Once a rail works, the connection waits for just one more round.
	if c.over || c.round > maxRounds || len(c.working) > 0 && (len(c.failed) == 0 || c.round > 2) {
		return nil
	}
	last = last || c.round == maxRounds
	untried, taken := c.untried(), slices.Clone(c.working)
	isSuspect := func(p pair) bool { return c.suspect[p] != nil }
	if first {
		taken = c.fill(nil, c.bestFirst(untried))
		if !slices.ContainsFunc(taken, isSuspect) {
			return taken
		}
		taken = slices.DeleteFunc(taken, isSuspect)
	}
	if len(taken) > 0 || !last {
		likely := slices.DeleteFunc(slices.Clone(untried), func(p pair) bool { return isSuspect(p) || !c.isLikely(p) })
		taken = c.fill(taken, c.bestFirst(likely))
	}
	if len(taken) == 0 {
		// A failure in another handshake may have passed, so it never costs an endpoint its last chance.
		taken = c.fill(nil, c.surestFirst(untried, last))
		c.over = last || len(taken) > 0 && isSuspect(taken[0])
	}
	return taken[len(c.working):]
}

func (c *chooser) untried() (all []pair) {
	for i, a := range c.mine {
		for j, b := range c.theirs {
			if p := (pair{i, j}); a.mayReach(b) && !slices.Contains(c.failed, p) {
				all = append(all, p)
			}
		}
	}
	return all
}

// fill adds pairs to taken, in their order, until there are enough rails. Each link of a port carries one rail.
func (c *chooser) fill(taken, pairs []pair) []pair {
	for _, p := range pairs {
		for len(taken) < c.most && c.fits(p, taken) {
			taken = append(taken, p)
		}
	}
	return taken
}

func (c *chooser) fits(p pair, taken []pair) bool {
	a, b := c.mine[p.mine], c.theirs[p.theirs]
	myLinks, theirLinks := max(a.Links, 1), max(b.Links, 1)
	for _, q := range taken {
		if c.isLastResort(p) || c.isLastResort(q) || isSlow(c.rate(p), c.rate(q)) || isSlow(c.rate(q), c.rate(p)) {
			return false
		}
		myLinks -= count(a.sharesPort(c.mine[q.mine]))
		theirLinks -= count(b.sharesPort(c.theirs[q.theirs]))
	}
	return myLinks > 0 && theirLinks > 0
}

// count returns 1 for true, and 0 for false.
func count(b bool) int {
	if b {
		return 1
	}
	return 0
}

// sortBy sorts pairs by their keys, in which the earlier numbers count more.
func sortBy(pairs []pair, key func(pair) []int) []pair {
	keys := make(map[pair][]int, len(pairs))
	for _, p := range pairs {
		keys[p] = key(p)
	}
	slices.SortStableFunc(pairs, func(p, q pair) int { return slices.Compare(keys[p], keys[q]) })
	return pairs
}

func (c *chooser) bestFirst(pairs []pair) []pair {
	fastest := 0
	for _, p := range pairs {
		if !c.isLastResort(p) {
			fastest = max(fastest, c.rate(p))
		}
	}
	return sortBy(pairs, func(p pair) []int {
		a, b := c.mine[p.mine], c.theirs[p.theirs]
		distance, atomics := int(a.Distance+b.Distance), count(a.Atomics)+count(b.Atomics)
		if atomics > 0 {
			distance = 0 // This pair has to work, or another would become the first rail.
		}
		return []int{
			c.resort(p), count(isSlow(c.rate(p), fastest)), -atomics, distance,
			c.doubt(p, !c.spread), int(a.Kind), c.mismatch(p), a.Order, b.Order,
		}
	})
}

// surestFirst puts the pairs first that are the most likely to work. Unless last is set, that excludes the suspect.
func (c *chooser) surestFirst(pairs []pair, last bool) []pair {
	return sortBy(pairs, func(p pair) []int {
		a, b := c.mine[p.mine], c.theirs[p.theirs]
		failures := 0
		for _, q := range c.failed {
			failures += count(a.sharesPort(c.mine[q.mine])) + count(b.sharesPort(c.theirs[q.theirs]))
		}
		return []int{
			count(!last && c.suspect[p] != nil), c.resort(p), count(!last || c.doubt(p, true) != likeHandshake), failures,
			c.doubt(p, true), c.mismatch(p), -c.rate(p), int(a.Distance + b.Distance), a.Order, b.Order,
		}
	})
}

func (c *chooser) rate(p pair) int { return min(c.mine[p.mine].Rate, c.theirs[p.theirs].Rate) }

// isSlow reports whether a rail adds nothing beside one of the other rate, since rails share the bytes equally.
// A rate of 0 is unknown.
func isSlow(rate, other int) bool { return rate > 0 && rate <= other/2 }

// isLastResort reports whether a pair has addresses that every RoCE port has, and so says nothing of a route.
func (c *chooser) isLastResort(p pair) bool { return c.resort(p) > 0 }

// resort is 0 for routable addresses, 1 for link-local ones, and 2 for RoCE v1.
func (c *chooser) resort(p pair) int { return max(int(c.mine[p.mine].Kind)-int(roceIPv6), 0) }

// These say how sure it is that two addresses reach each other, surest first.
const (
	likeHandshake = iota
	samePort
	sameSubnet
	routed
)

func (c *chooser) doubt(p pair, byHandshake bool) int {
	switch a, b := c.mine[p.mine], c.theirs[p.theirs]; {
	case byHandshake && a.Dialled && b.Dialled:
		return likeHandshake
	case a.GID == b.GID:
		return samePort
	case a.sharesSubnet(b):
		return sameSubnet
	}
	return routed
}

// These say how alike the places of two ports are in their hosts, which are usually cabled alike. The place on the
// bus says more than the name, since the names shift if a card is missing.
const (
	sameSlot = iota
	sameName
	unlike
)

func (c *chooser) mismatch(p pair) int {
	switch a, b := c.mine[p.mine], c.theirs[p.theirs]; {
	case a.Port == b.Port && a.Bus != "" && a.Bus == b.Bus:
		return sameSlot
	case a.sharesPort(b):
		return sameName
	}
	return unlike
}

// isLikely reports whether even a fabric whose rails are apart should join a pair. An InfiniBand subnet is no
// sign of that, since separate fabrics often have the same default prefix.
func (c *chooser) isLikely(p pair) bool {
	near := c.mine[p.mine].Kind != infiniBand && c.doubt(p, true) != routed
	return !c.isLastResort(p) && (near || c.mismatch(p) != unlike)
}

// whyNone says why no pair may be tried.
func (c *chooser) whyNone() error {
	for _, a := range c.mine {
		for _, b := range c.theirs {
			if _, err := a.indexFor(b.partitions); err != nil && a.sharesSubnet(b) {
				return fmt.Errorf("%v: %w", a, err)
			}
		}
	}
	return fmt.Errorf("no address of this side's can reach one of the peer's: this side's best is %v", c.mine[0])
}

// gpuDistance returns how far a rail's two ends are from the GPUs that their processes have opened.
func gpuDistance(a, b address) topology.Distance {
	return a.Distance*topology.Distance(count(a.FromGPU)) + b.Distance*topology.Distance(count(b.FromGPU))
}
