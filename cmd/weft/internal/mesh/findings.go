package mesh

import (
	"fmt"
	"slices"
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
		direction := c.direction
		if j > i {
			c.pairs = slices.Concat(c.pairs, confirmed[j].pairs)
		}
		if j > i || c.metric == byLatency {
			direction = Both
		}
		f := r.slowFinding(c, direction)
		f.Direction, f.Metric, f.Factor = direction, c.metric, factor
		worst := ""
		if len(c.pairs) > 1 {
			worst = fmt.Sprintf(" Of its %d slow pairs, one is %s.", len(c.pairs), r.nameLink(c.pairs[0].edge, Out))
		}
		f.Message += fmt.Sprintf(".%s Measured alone, its %s is %s, where a healthy pair over %s has %s: %s times worse.",
			worst, c.metric, r.figure(c.metric, c.figure), Kind{Transport: c.kind.Transport, Scope: c.kind.Scope},
			r.figure(c.metric, c.healthy), times(factor))
		r.Findings = append(r.Findings, f)
	}
}

// slowFinding returns a finding that says what is slow, with the start of its message.
func (r *Report) slowFinding(c slowCause, d Direction) Finding {
	ends := slices.Compact([]int{c.a, c.b})
	if d == Both {
		slices.Sort(ends)
	}
	f := r.findingAt(c.fault, ends...)
	f.Devices = r.slowPorts(c)
	doing := map[Direction]string{Out: "sending", In: "receiving", Both: "in both directions"}[d]
	var subject string
	switch c.fault {
	case SlowLink:
		subject, doing = "Link "+r.describeLink(edge{ends[0], ends[1]}, d), ""
	case SlowRank:
		subject = capital(r.describeMember(c.a))
		if r.byCard() {
			f.Kind = SlowCard
		}
	case SlowRail:
		f.Ranks, f.Hosts = nil, r.hostsOf(c.pairs)
		subject, doing = "Rail "+r.members[c.a].rail+" of "+results.Printable(some(f.Hosts)), ""
	case SlowRoute:
		f.Ranks, f.Hosts = nil, []string{r.hostOf(ends[0]).Name, r.hostOf(ends[1]).Name}
		subject, doing = results.Printable("The route "+f.Hosts[0]+arrow(d)+f.Hosts[1]), ""
	default:
		subject, f.Ranks = "Host "+results.Printable(f.Hosts[0]), nil
		if c.kind.Scope != BetweenHosts {
			doing = "between its own ranks"
		}
	}
	f.Message = strings.TrimSpace(subject + r.through(f.Devices) + " is slow " + doing)
	return f
}

// hostsOf lists the hosts at either end of some pairs, in the order of their lowest ranks.
func (r *Report) hostsOf(pairs []*Pair) (names []string) {
	has := map[*Host]bool{}
	for _, p := range pairs {
		has[r.hostOf(p.edge.from)], has[r.hostOf(p.edge.to)] = true, true
	}
	for _, h := range r.Hosts {
		if has[h] {
			names = append(names, h.Name)
		}
	}
	return names
}

// slowPorts lists the ports through which a cause's pairs go, at the end that is at fault if there is one.
func (r *Report) slowPorts(c slowCause) (ports []string) {
	for _, p := range c.pairs {
		for side, member := range p.edge.members() {
			if c.fault == SlowRank && member != c.a || c.fault == SlowHost && r.hostOf(member) != r.hostOf(c.a) {
				continue
			}
			ports = appendNew(ports, p.ends[side].Ports...)
		}
	}
	slices.Sort(ports)
	return ports
}

// finish completes the report. It puts the findings of what is dead before the others, and adds the notes.
func (r *Report) finish() {
	r.Findings = append([]Finding{}, slices.Concat(r.deadMembers(), r.deadLinks(), r.Findings)...)
	r.Healthy = len(r.Findings) == 0 && !r.Interrupted
	for i := range r.Pairs {
		r.finishPair(&r.Pairs[i])
	}
	if r.byCard() {
		r.listCards()
		r.noteLoneCards()
	}
	r.noteCrowding()
}

func (r *Report) finishPair(p *Pair) {
	if p.Status == Skipped {
		p.Reason = r.whySkipped(p.edge)
	}
	if p.ends[0] != nil {
		p.FromPorts, p.ToPorts, p.PortRate = p.ends[0].Ports, p.ends[1].Ports, p.slowerEnd().Rate
	}
	if r.Config.Pattern == Incast {
		p.OneWay, p.Bandwidth = p.Bandwidth, p.share
	}
}

func (r *Report) deadMembers() (dead []Finding) {
	var absent []int
	for _, rank := range r.Ranks {
		if rank.Status == Absent {
			absent = append(absent, rank.Rank)
		} else if rank.Status != OK {
			message := fmt.Sprintf("Rank %s is %s: %s.", r.describeRank(rank.Rank), rank.Status.words(), rank.Reason)
			dead = append(dead, Finding{Kind: DeadRank, Ranks: []int{rank.Rank}, Hosts: []string{*rank.Host}, Message: message})
		}
	}
	if len(absent) > 0 {
		message := capital(nameRanks(absent)) + " never joined the job."
		dead = append(dead, Finding{Kind: DeadRank, Ranks: absent, Message: message})
	}
	for i, m := range r.members {
		if m.cut != "" {
			f := r.findingAt(DeadCard, i)
			f.Message = capital(r.describeMember(i)) + " is dead: " + m.cut + "."
			dead = append(dead, f)
		}
	}
	return dead
}

func (r *Report) deadLinks() (dead []Finding) {
	for i := range r.Pairs {
		e := r.Pairs[i].edge
		var f Finding
		switch p := r.failure(e); {
		case e.from > e.to || p == nil || !p.corrupt && !r.usable(e):
			continue
		case p.corrupt:
			f = r.findingAt(BadData, p.edge.from, p.edge.to)
			f.Message = "Link " + r.describeLink(e, Both) + " is faulty: " + p.Reason + "."
		default:
			f = r.findingAt(DeadLink, e.from, e.to)
			f.Message = "Link " + r.describeLink(e, Both) + " is dead: " + p.Reason + "."
		}
		dead = append(dead, f)
	}
	return dead
}

func (r *Report) whySkipped(e edge) string {
	for _, member := range e.members() {
		if rank := r.rank(member); !r.alive(rank) {
			return fmt.Sprintf("rank %d is %s", rank, r.Ranks[rank].Status.words())
		}
		if !r.inPlay(member) {
			return r.describeMember(member) + " is dead"
		}
	}
	return "the run was interrupted"
}

// noteLoneCards names the cards that are in no pair.
func (r *Report) noteLoneCards() {
	paired := map[int]bool{}
	for i := range r.Pairs {
		paired[r.Pairs[i].edge.from] = true
	}
	var lone []string
	for member := range r.members {
		if !paired[member] {
			lone = append(lone, r.nameMember(member))
		}
	}
	if len(lone) > 0 {
		r.note("These cards were not measured, since no other is active on their rail: %s.", some(lone))
	}
}

// noteCrowding warns of the first host whose ranks had to share its CPUs in a round. A rank that
// is bound to one CPU tells nothing of how many its host has.
func (r *Report) noteCrowding() {
	ranks, cpus := map[string]int{}, map[string]int{}
	for _, rank := range r.Ranks {
		host := r.host(rank.Rank)
		ranks[host], cpus[host] = ranks[host]+1, max(cpus[host], rank.inventory.CPUs)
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
