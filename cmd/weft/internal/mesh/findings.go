package mesh

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// addSlowFindings makes a finding of each slow cause, or one finding of two causes that mirror each
// other.
func (r *Report) addSlowFindings(confirmed []slowCause) {
	for i, c := range confirmed {
		j := slices.IndexFunc(confirmed, func(other slowCause) bool { return other.cause == c.mirror() })
		if j >= 0 && j < i {
			continue
		}
		factor := max(c.figure/c.healthy, c.healthy/c.figure)
		f := Finding{Kind: c.fault, Direction: c.direction, Metric: c.metric, Factor: factor}
		if j > i {
			c.pairs = slices.Concat(c.pairs, confirmed[j].pairs)
		}
		if j > i || c.metric == byLatency {
			f.Direction = Both
		}
		ends := slices.Compact([]int{c.a, c.b})
		if f.Direction == Both {
			slices.Sort(ends)
		}
		if c.fault == SlowLink || c.fault == SlowRank {
			f.Ranks = ends
		} else {
			for _, rank := range ends {
				f.Hosts = append(f.Hosts, r.host(rank))
			}
		}
		worst := ""
		if len(c.pairs) > 1 {
			worst = fmt.Sprintf(" Of its %d slow pairs, one is %s.", len(c.pairs), nameLink(c.pairs[0].edge(), Out))
		}
		const format = "%s.%s Measured alone, its %s is %s %s, where a healthy pair over %s has %s: %s times worse."
		figure, healthy := results.Figure(c.figure), results.Figure(c.healthy)
		f.Message = fmt.Sprintf(format,
			r.subject(f, c.kind), worst, c.metric, figure, c.metric.unit(), c.kind, healthy, times(f.Factor))
		r.Findings = append(r.Findings, f)
	}
}

// subject returns the start of a finding's message, which says what is slow.
func (r *Report) subject(f Finding, k Kind) string {
	doing := map[Direction]string{Out: "sending", In: "receiving", Both: "in both directions"}[f.Direction]
	switch {
	case f.Kind == SlowLink:
		return "Link " + r.describeLink(edge{f.Ranks[0], f.Ranks[1]}, f.Direction) + " is slow"
	case f.Kind == SlowRank:
		return "Rank " + r.describeRank(f.Ranks[0]) + " is slow " + doing
	case f.Kind == SlowRoute:
		return results.Printable("The route " + f.Hosts[0] + arrow(f.Direction) + f.Hosts[1] + " is slow")
	case k.Scope != BetweenHosts:
		doing = "between its own ranks"
	}
	return "Host " + results.Printable(f.Hosts[0]) + " is slow " + doing
}

// finish completes the report. It puts the findings of dead ranks and links before the others, and
// adds the notes.
func (r *Report) finish() {
	var dead []Finding
	var absent []int
	for _, rank := range r.Ranks {
		if rank.Status == Absent {
			absent = append(absent, rank.Rank)
		} else if rank.Status != OK {
			dead = append(dead, Finding{Kind: DeadRank, Ranks: []int{rank.Rank}, Message: fmt.Sprintf("Rank %s is %s: %s.",
				r.describeRank(rank.Rank), rank.Status.words(), rank.Reason)})
		}
	}
	if len(absent) > 0 {
		message := "R" + nameRanks(absent)[1:] + " never joined the job."
		dead = append(dead, Finding{Kind: DeadRank, Ranks: absent, Message: message})
	}
	for i := range r.Pairs {
		e := r.Pairs[i].edge()
		switch p := r.failure(e); {
		case e.from > e.to || p == nil:
		case p.corrupt:
			message := "Link " + r.describeLink(e, Both) + " is faulty: " + p.Reason + "."
			dead = append(dead, Finding{Kind: BadData, Ranks: []int{p.From, p.To}, Message: message})
		case r.alive(e.from) && r.alive(e.to):
			message := "Link " + r.describeLink(e, Both) + " is dead: " + p.Reason + "."
			dead = append(dead, Finding{Kind: DeadLink, Ranks: []int{e.from, e.to}, Message: message})
		}
		if p := &r.Pairs[i]; p.Status == Skipped {
			p.Reason = r.whySkipped(e)
		}
	}
	r.Findings = append(append([]Finding{}, dead...), r.Findings...)
	r.Healthy = len(r.Findings) == 0 && !r.Interrupted
	r.noteCrowding()
}

func (r *Report) whySkipped(e edge) string {
	for _, rank := range []int{e.from, e.to} {
		if !r.alive(rank) {
			return fmt.Sprintf("rank %d is %s", rank, r.Ranks[rank].Status.words())
		}
	}
	return "the run was interrupted"
}

// noteCrowding warns of the first host whose ranks had to share its CPUs in a round. A rank that
// is bound to one CPU tells nothing of how many its host has.
func (r *Report) noteCrowding() {
	ranks, cpus := map[string]int{}, map[string]int{}
	for _, rank := range r.Ranks {
		host := r.host(rank.Rank)
		ranks[host], cpus[host] = ranks[host]+1, max(cpus[host], rank.cpus)
	}
	for rank := range r.Ranks {
		if host := r.host(rank); cpus[host] > 1 && min(ranks[host], 2*r.Config.Parallel) > cpus[host] {
			r.note("%d ranks shared %d CPUs on %s, which slows them all. With --parallel %d they take turns.",
				ranks[host], cpus[host], results.Printable(host), cpus[host]/2)
			return
		}
	}
}

// verdict is the outcome in one sentence.
func (r *Report) verdict() string {
	measured := 0
	for i := range r.Pairs {
		if r.Pairs[i].measured() {
			measured++
		}
	}
	count := fmt.Sprintf("%d of %d pairs measured", measured, len(r.Pairs))
	switch {
	case r.Interrupted:
		return "Interrupted, with " + count + " and " + results.Count(len(r.Findings), "finding") + " so far."
	case r.Healthy:
		return "Healthy: " + count + ", and no fault found."
	}
	return "Not healthy: " + results.Count(len(r.Findings), "finding") + ", with " + count + "."
}

func (s Status) words() string { return strings.ReplaceAll(string(s), "_", " ") }

func (k Kind) String() string {
	scopes := map[Scope]string{SameGPU: " on one GPU", SameHost: " within a host", BetweenHosts: " between hosts"}
	return k.Transport + scopes[k.Scope]
}

func arrow(d Direction) string {
	if d == Both {
		return " ↔ "
	}
	return " → "
}

func nameLink(e edge, d Direction) string {
	return strconv.Itoa(e.from) + arrow(d) + strconv.Itoa(e.to)
}

// describeLink names a link, with its hosts if they differ.
func (r *Report) describeLink(e edge, d Direction) string {
	if from, to := r.host(e.from), r.host(e.to); from != to {
		return nameLink(e, d) + " (" + results.Printable(from+arrow(d)+to) + ")"
	}
	return nameLink(e, d)
}

func (r *Report) describeRank(rank int) string {
	return strconv.Itoa(rank) + " on " + results.Printable(r.host(rank))
}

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
