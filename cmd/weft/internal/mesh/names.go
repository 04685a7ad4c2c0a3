package mesh

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// This file has the words for ranks, cards, links and figures. All that it returns is safe to print.

func (s Status) words() string { return strings.ReplaceAll(string(s), "_", " ") }

func (k Kind) String() string {
	text := k.Transport + map[Scope]string{
		SameGPU: " on one GPU", SameHost: " within a host",
		BetweenNamespaces: " between network namespaces", BetweenHosts: " between hosts",
	}[k.Scope]
	if k.Rate > 0 {
		text += fmt.Sprintf(" at %g Gb/s", k.Rate)
	}
	if k.Shared {
		text += ", several links at once"
	}
	return text
}

func arrow(d Direction) string {
	if d == Both {
		return " ↔ "
	}
	return " → "
}

// nameMember returns a rank's number, or a card's host and port. In a job of one host, the rank stands for the host.
func (r *Report) nameMember(member int) string {
	switch m := r.members[member]; {
	case m.Port == "":
		return strconv.Itoa(m.Rank)
	case len(r.Hosts) == 1:
		return m.Port + " of rank " + strconv.Itoa(m.Rank)
	default:
		return results.Printable(r.host(m.Rank)) + " " + m.Port
	}
}

// describeMember returns "rank 3 on HOST" or "card HOST PORT".
func (r *Report) describeMember(member int) string {
	if r.byCard() {
		return "card " + r.nameMember(member)
	}
	return "rank " + r.describeRank(r.rank(member))
}

func (r *Report) nameLink(e edge, d Direction) string {
	return r.nameMember(e.from) + arrow(d) + r.nameMember(e.to)
}

// describeLink names a link, with the hosts of its ranks if they differ.
func (r *Report) describeLink(e edge, d Direction) string {
	if from, to := r.host(r.rank(e.from)), r.host(r.rank(e.to)); from != to && !r.byCard() {
		return r.nameLink(e, d) + " (" + results.Printable(from+arrow(d)+to) + ")"
	}
	return r.nameLink(e, d)
}

func (r *Report) describeRank(rank int) string {
	return strconv.Itoa(rank) + " on " + results.Printable(r.host(rank))
}

// through returns the words that follow a subject to name its ports. A card's name has its port already.
func (r *Report) through(ports []string) string {
	if len(ports) == 0 || r.byCard() {
		return ""
	}
	return ", with " + some(ports) + ","
}

// some lists the first few of many names.
func some(names []string) string {
	const most = 8
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

// capital begins a sentence with words whose first letter is in ASCII.
func capital(words string) string { return strings.ToUpper(words[:1]) + words[1:] }

// findingAt returns a finding that lists the ranks, hosts and cards of some members, in their order.
func (r *Report) findingAt(kind Fault, members ...int) Finding {
	f := Finding{Kind: kind}
	for _, member := range members {
		m := r.members[member]
		f.Ranks, f.Hosts = appendNew(f.Ranks, m.Rank), appendNew(f.Hosts, r.host(m.Rank))
		if m.Port != "" {
			f.Devices = appendNew(f.Devices, m.Port)
		}
	}
	return f
}

// appendNew appends those of the values that the list lacks.
func appendNew[T comparable](list []T, values ...T) []T {
	for _, v := range values {
		if !slices.Contains(list, v) {
			list = append(list, v)
		}
	}
	return list
}

// number converts a figure to the unit in which it is shown.
func (r *Report) number(m metric, v float64) float64 {
	if m == byLatency {
		return v
	}
	return r.unit.Of(v)
}

func (r *Report) unitOf(m metric) string {
	if m == byLatency {
		return "µs"
	}
	return r.unit.Name
}

func (r *Report) bare(m metric, v float64) string { return results.Figure(r.number(m, v)) }

func (r *Report) figure(m metric, v float64) string { return r.bare(m, v) + " " + r.unitOf(m) }

// nameRanks writes ascending ranks as "rank 3" or "ranks 0-3, 7".
func nameRanks(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	var runs []string
	for i := 0; i < len(ranks); i++ {
		first := i
		for i+1 < len(ranks) && ranks[i+1] == ranks[i]+1 {
			i++
		}
		runs = append(runs, strconv.Itoa(ranks[first]))
		if i > first {
			runs[len(runs)-1] += "-" + strconv.Itoa(ranks[i])
		}
	}
	return "ranks " + strings.Join(runs, ", ")
}

// times writes a ratio, with a decimal if it is small.
func times(ratio float64) string {
	if ratio < 10 {
		return strconv.FormatFloat(ratio, 'f', 1, 64)
	}
	return strconv.FormatFloat(math.Round(ratio), 'f', 0, 64)
}
