package topology

import "slices"

// Card is an entry of the list that Order returns.
type Card struct {
	Index    int // Its index in the list that Order was given.
	Distance Distance
}

// Order returns the cards in the order in which this process should take them: nearest to its GPU first, or if it
// has none, to its NUMA node. Among cards that are equally near, each local rank begins at another one. If there
// are enough of those, processes that each take the first width cards share none.
//
// A card is named by its PCI address, or by its link in sysfs, such as /sys/class/infiniband/mlx5_0. One that is
// not found is at the distance SameNode. The processes of a host should list the cards in the same order.
func Order(cards []string, width int) []Card { return Self.Order(cards, width) }

// Order is the function of that name, for p.
func (p *Process) Order(cards []string, width int) []Card {
	rank := p.localRank()
	gpus := p.gpus(rank)
	places := p.places(gpus)
	order := make([]Card, len(cards))
	for i, name := range cards {
		order[i] = Card{Index: i, Distance: p.nearest(places, p.Device(name))}
	}
	slices.SortStableFunc(order, func(a, b Card) int { return int(a.Distance - b.Distance) })
	turn := p.turn(rank, gpus)
	if rank < 0 && !slices.ContainsFunc(cards, func(name string) bool { return p.Device(name).Address != "" }) {
		turn = 0 // Software devices have no bandwidth of their own, so a guess at a rank gains nothing.
	}
	for rest := order; len(rest) > 0; {
		ties := 1
		for ties < len(rest) && rest[ties].Distance == rest[0].Distance {
			ties++
		}
		first := start(turn, ties, max(width, 1))
		copy(rest, slices.Concat(rest[first:ties], rest[:first]))
		rest = rest[ties:]
	}
	return order
}

// nearest returns a card's distance from the nearest of the places.
func (p *Process) nearest(places []Device, card Device) Distance {
	least := SameNode
	for i, place := range places {
		if d := p.nodes().Distance(place, card); i == 0 || d < least {
			least = d
		}
	}
	return least
}

// start returns at which of n equal cards a process begins, if it takes width of them.
func start(turn, n, width int) int {
	if n == 1 {
		return 0
	}
	// The ranks that share a NUMA node may be 0 to 3, or 0, 2, 4 and 6. The sum of the digits to the base n tells
	// them apart in both cases, which the remainder does not.
	slot := 0
	for ; turn > 0; turn /= n {
		slot = (slot + turn) % n
	}
	// Steps of width come back to the first card after some number of them. Each such lap begins one card later.
	lap := 1
	for lap*width%n != 0 {
		lap++
	}
	return (slot*width + slot/lap) % n
}
