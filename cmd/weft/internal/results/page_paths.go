package results

import (
	"slices"
	"strings"
)

// pathCard is what the results say of one transport.
type pathCard struct {
	Transport, Meaning string
	Facts              []scopedFact
}

// scopedFact is a fact with the cases for which it holds. Scope is empty if that is every case on its transport.
type scopedFact struct {
	Fact
	Scope string
}

func pathCards(series []Series) (cards []pathCard) {
	meanings := map[string]string{
		"shm": "shared memory", "tcp": "TCP sockets", "verbs": "RDMA through libibverbs", "ofi": "RDMA through libfabric",
	}
	for _, same := range partition(series, func(s Series) string { return s.Cases[0][0].Transport }) {
		transport := same[0].Cases[0][0].Transport
		card := pathCard{Transport: Printable(transport), Meaning: meanings[transport]}
		var all []Fact
		for _, s := range same {
			for _, r := range slices.Concat(s.Cases...) {
				all = append(all, r.pathFacts()...)
			}
		}
		for _, named := range partition(all, func(f Fact) string { return f.Name }) {
			for _, equal := range partition(named, func(f Fact) string { return f.Value }) {
				card.Facts = append(card.Facts, scopedFact{equal[0], scope(same, equal[0])})
			}
		}
		cards = append(cards, card)
	}
	return cards
}

// scope says for which of the series, and at which sizes, a fact holds.
func scope(series []Series, f Fact) string {
	type span struct{ test, series, sizes string }
	var spans []span
	perTest := map[string]int{}
	for _, s := range series {
		test := Printable(s.Cases[0][0].Test)
		perTest[test]++
		if sizes, some := sizesWith(s, f); some {
			spans = append(spans, span{test, s.Name, sizes})
		}
	}
	var parts []string
	for _, same := range partition(spans, func(s span) string { return s.sizes }) {
		if len(same) == len(series) {
			return same[0].sizes
		}
		var names []string
		for _, ofTest := range partition(same, func(s span) string { return s.test }) {
			if test := ofTest[0].test; len(ofTest) == perTest[test] {
				names = append(names, test)
				continue
			}
			for _, s := range ofTest {
				names = append(names, s.series)
			}
		}
		parts = append(parts, joined(" in ", same[0].sizes, strings.Join(names, "; ")))
	}
	return strings.Join(parts, " · ")
}

// sizesWith lists the ranges of a series' sizes at which a fact holds. It lists none if
// that is all of them.
func sizesWith(s Series, f Fact) (sizes string, some bool) {
	var ranges []string
	first, count := 0, 0
	for i, c := range s.Cases {
		switch {
		case !slices.ContainsFunc(c, func(r Result) bool { return slices.Contains(r.pathFacts(), f) }):
			first = i + 1
			continue
		case i == first:
			ranges = append(ranges, c.size())
		default:
			ranges[len(ranges)-1] = s.Cases[first].size() + " to " + c.size()
		}
		count++
	}
	if count == len(s.Cases) {
		return "", true
	}
	return strings.Join(ranges, ", "), count > 0
}
