package compare

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// This file matches the pairs of two runs of weft mesh. Each pair is two cases: its latency and its bandwidth.

const (
	// leastPairs is the fewest pairs of one kind from which their noise is estimated.
	leastPairs = 6

	// The latency of one pair within a host can change by schedulerMicros, and its bandwidth by schedulerFactor, by
	// whether the scheduler gives its ranks one core or two.
	schedulerMicros = 20
	schedulerFactor = 3
)

// meshRun is a run of weft mesh, with the names by which its ranks are matched.
type meshRun struct {
	*results.Mesh
	ranks  []string
	byHost bool
}

// nameRanks names the ranks of two runs by their hosts, since a launcher may number the same hosts in another
// order. If each run has a host that the other lacks, it names them by their numbers.
func nameRanks(before, after *results.Mesh) (a, b meshRun) {
	hostsA, hostsB := ranksOnHosts(before), ranksOnHosts(after)
	all := maps.Clone(hostsA)
	for host, ranks := range hostsB {
		all[host] = max(all[host], ranks)
	}
	byHost := len(all) > 1 && len(all) == max(len(hostsA), len(hostsB))
	name := func(m *results.Mesh) meshRun {
		run, seen := meshRun{Mesh: m, byHost: byHost}, map[string]int{}
		for rank, host := range m.Hosts {
			name := results.Printable(host)
			if !byHost || host == "" {
				name = fmt.Sprint("rank ", rank)
			} else if all[host] > 1 {
				name += fmt.Sprint("/", seen[host])
			}
			seen[host]++
			run.ranks = append(run.ranks, name)
		}
		return run
	}
	return name(before), name(after)
}

// ranksOnHosts counts the ranks of each host.
func ranksOnHosts(m *results.Mesh) map[string]int {
	counts := map[string]int{}
	for _, host := range m.Hosts {
		counts[host]++
	}
	delete(counts, "")
	return counts
}

// end names a rank, with its device if it has one.
func (run meshRun) end(rank int, device string) string {
	if run.byHost && device != "" { // Another of the host's ranks may drive the device in the other run.
		return results.Printable(run.Hosts[rank] + " " + device)
	}
	return strings.TrimSpace(run.ranks[rank] + " " + results.Printable(device))
}

// ends names the sender and the receiver of a pair.
func (run meshRun) ends(p results.MeshPair) [2]string {
	return [2]string{run.end(p.From, p.FromDevice), run.end(p.To, p.ToDevice)}
}

// title names the settings in which two runs must agree to be compared, besides the sizes.
func (run meshRun) title() string {
	title := "mesh"
	if run.Pattern != "one_way" {
		title += ", " + strings.ReplaceAll(run.Pattern, "_", " ")
	}
	if run.Senders > 0 {
		title += fmt.Sprint(" of ", run.Senders)
	}
	if run.By != "rank" {
		title += ", by " + run.By
	}
	if send, recv := cmp.Or(run.SendMemory, "host"), cmp.Or(run.RecvMemory, "host"); send != "host" || recv != "host" {
		title += ", " + send + " to " + recv
	}
	return results.Printable(title)
}

// series names the cases of a metric.
func (run meshRun) series(m results.Metric) Name {
	if m.Speed {
		return Name{Series: run.title(), Size: run.BandwidthSize}
	}
	return Name{Series: run.title(), Size: run.LatencySize}
}

func resultOf(p results.MeshPair) results.Result {
	return results.Result{Protocol: p.Transport, Latency: p.Latency, Bandwidth: p.Bandwidth}
}

// pairMeasured reports whether a pair has a figure that counts. One whose link failed may have some from before.
func pairMeasured(p results.MeshPair, m results.Metric) bool {
	return p.Status != "failed" && hasFigure(resultOf(p), m)
}

// incastReceivers returns the ends whose incasts have figures. An incast's senders are chosen by their numbers, so
// two runs on the same hosts need not have the same.
func (run meshRun) incastReceivers() map[string]bool {
	receivers := map[string]bool{}
	for _, p := range run.Pairs {
		if run.Pattern == "incast" && pairMeasured(p, results.Bandwidth) {
			receivers[run.ends(p)[1]] = true
		}
	}
	return receivers
}

// matchPairs compares each pair that both runs have, and lists the others. Latencies are compared by their
// medians, as weft mesh does.
func (r *Report) matchPairs(before, after *results.Mesh, chosen *results.Metric) {
	metrics := []results.Metric{results.P50, results.Bandwidth}
	if chosen != nil {
		metrics = []results.Metric{*chosen}
	}
	a, b := nameRanks(before, after)
	for _, m := range metrics {
		if a.series(m) == b.series(m) {
			r.matchPairsBy(m, a, b)
			r.matchIncasts(m, a, b)
			continue
		}
		r.LeftOut = append(r.LeftOut,
			Omission{a.series(m), "only in the old file", false}, Omission{b.series(m), "only in the new file", false})
	}
}

func (r *Report) matchPairsBy(m results.Metric, before, after meshRun) {
	series := before.series(m)
	name := func(ends [2]string) Name { return Name{series.Series, series.Size, ends[0] + " → " + ends[1]} }
	unmatched := map[[2]string][]results.MeshPair{}
	for _, p := range after.Pairs {
		unmatched[after.ends(p)] = append(unmatched[after.ends(p)], p)
	}
	receivers := after.incastReceivers()
	kinds := map[string][]int{} // This has the indices of the changes whose pairs are alike.
	for _, old := range before.Pairs {
		ends := before.ends(old)
		var now *results.MeshPair
		if same := unmatched[ends]; len(same) > 0 {
			now, unmatched[ends] = &same[0], same[1:]
		}
		if !pairMeasured(old, m) {
			if now != nil && pairMeasured(*now, m) {
				r.LeftOut = append(r.LeftOut, Omission{name(ends), "not measured in the old file", false})
			}
			continue
		}
		if now != nil && receivers[ends[1]] && !pairMeasured(*now, m) && pairMeasured(*now, results.P50) {
			r.LeftOut = append(r.LeftOut, Omission{name(ends), "the new incast had other senders", false})
			continue
		}
		if reason := whyLost(old, now, m); reason != "" {
			r.LeftOut = append(r.LeftOut, Omission{name(ends), reason, true})
			continue
		}
		c := newChange(name(ends), results.Case{resultOf(old)}, results.Case{resultOf(*now)}, m)
		scope := "between hosts"
		if before.Hosts[old.From] == before.Hosts[old.To] {
			scope, c.erratic = "within a host", schedulerExplains(m, c.Old.Value, c.New.Value)
		}
		kind := fmt.Sprintf("the %s over %s %s", m.Title, results.Printable(old.Transport), scope)
		c.groups = []string{kind, kind + ", at " + ends[0], kind + ", at " + ends[1]}
		kinds[kind] = append(kinds[kind], len(r.Changes))
		r.Changes = append(r.Changes, c)
	}
	for _, p := range after.Pairs {
		if ends := after.ends(p); len(unmatched[ends]) > 0 && pairMeasured(p, m) {
			r.LeftOut = append(r.LeftOut, Omission{name(ends), "only in the new file", false})
		}
	}
	for _, alike := range kinds {
		r.estimateFromPairs(alike)
	}
}

// schedulerExplains reports whether the scheduler alone could so change a figure of one pair within a host.
func schedulerExplains(m results.Metric, old, now float64) bool {
	if m.Speed {
		return max(old, now) < schedulerFactor*min(old, now)
	}
	return math.Abs(now-old) < schedulerMicros
}

// matchIncasts compares the receivers' totals. Where one is missing, the receiver's pairs have been listed as lost.
func (r *Report) matchIncasts(m results.Metric, before, after meshRun) {
	totals := map[string]results.Result{}
	for _, in := range after.Incasts {
		totals[after.end(in.To, in.ToDevice)] = results.Result{Bandwidth: in.Total}
	}
	var alike []int
	for _, in := range before.Incasts {
		receiver, name := before.end(in.To, in.ToDevice), before.series(m)
		old, now := results.Result{Bandwidth: in.Total}, totals[receiver]
		if !hasFigure(old, m) || !hasFigure(now, m) {
			continue
		}
		c := newChange(Name{name.Series, name.Size, "all → " + receiver}, results.Case{old}, results.Case{now}, m)
		c.groups = []string{"the incasts' totals"}
		alike = append(alike, len(r.Changes))
		r.Changes = append(r.Changes, c)
	}
	r.estimateFromPairs(alike)
}

// whyLost says why a pair that the old run measured has no counterpart in the new one, or returns "" if it has.
// The new pair is nil if there is none.
func whyLost(old results.MeshPair, now *results.MeshPair, m results.Metric) string {
	switch {
	case now == nil:
		return "not in the new file"
	case !pairMeasured(*now, m) && now.Reason != "":
		return results.Printable(fmt.Sprintf("%s in the new file (%s)", now.Status, now.Reason))
	case !pairMeasured(*now, m):
		return "no " + m.Title + " in the new file"
	case now.Transport == "tcp" && old.Transport != "tcp":
		return "in the new file it fell back from " + results.Printable(old.Transport) + " to tcp"
	}
	return ""
}

// estimateFromPairs gives the changes with these indices an uncertainty. A mesh has one figure for each pair, so
// its noise shows only in how the changes of pairs that are alike differ from each other.
func (r *Report) estimateFromPairs(indices []int) {
	if len(indices) < leastPairs {
		return
	}
	var shifts []float64
	for _, i := range indices {
		shifts = append(shifts, r.Changes[i].estimate.shift)
	}
	// The two directions of a link are not independent, so each link counts once.
	e := estimate{basis: Pairs, stderr: robustSpread(shifts), degree: float64(len(shifts))/2 - 1}
	margin := e.margin()
	for _, i := range indices {
		c := &r.Changes[i]
		e.shift = c.estimate.shift
		c.estimate, c.Basis = e, Pairs
		c.setInterval(margin)
	}
}
