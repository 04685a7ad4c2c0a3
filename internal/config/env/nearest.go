package env

import (
	"math"
	"slices"
	"strings"
)

// nearest returns the real name that is most like an upper-case one. By edit distance alone, WEFT_TIMEOUT would
// match any short name, so beyond a small typo the words that the two names share count too.
func nearest(name string) (best string) {
	name = strings.TrimPrefix(name, prefix)
	least := math.Inf(1)
	for _, full := range Names() {
		candidate := strings.TrimPrefix(full, prefix)
		cost := float64(distance(name, candidate)) / float64(max(len(name), len(candidate)))
		if cost > maxTypoShare {
			cost += 1 - sharedWords(name, candidate)
		}
		if cost < least {
			best, least = full, cost
		}
	}
	return best
}

// maxTypoShare is the share of a name's letters that a mere typo can get wrong.
const maxTypoShare = 0.25

// sharedWords returns the fraction of a's words that b also has.
func sharedWords(a, b string) float64 {
	words, shared := strings.Split(a, "_"), 0
	for _, word := range words {
		if slices.Contains(strings.Split(b, "_"), word) {
			shared++
		}
	}
	return float64(shared) / float64(len(words))
}

// distance counts the insertions, deletions, changes and swaps of neighbours that turn a into b.
func distance(a, b string) int {
	d := make([][]int, len(a)+1) // d[i][j] is the distance between a[:i] and b[:j].
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				d[i][j] = 1 + min(d[i-2][j-2], d[i-1][j], d[i][j-1])
			default:
				d[i][j] = 1 + min(d[i-1][j-1], d[i-1][j], d[i][j-1])
			}
		}
	}
	return d[len(a)][len(b)]
}
