package mesh

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// IncastResult is what one receiver took in from several senders at once.
type IncastResult struct {
	To       int     `json:"to"`
	ToHost   string  `json:"to_host"`
	ToDevice string  `json:"to_device,omitempty"`
	Senders  int     `json:"senders"`
	Total    float64 `json:"total_mib_s"`
	Slowest  float64 `json:"slowest_mib_s"`
	Fastest  float64 `json:"fastest_mib_s"`
	Alone    float64 `json:"alone_mib_s"` // This is what the fastest of the senders reached by itself.
	Status   Status  `json:"status"`

	member int
}

// incast is the measurements of one receiver.
type incast struct {
	*survey
	pairs  []*Pair
	best   map[*Pair]float64 // This has each pair's greatest part of a total, as a multiple of an equal share.
	result IncastResult      // This is the measurement with the greatest total.
}

// runIncasts has each member in turn receive from several others at once.
func (s *survey) runIncasts(ctx context.Context) {
	confirmed, suspects := 0, 0
	for to := range s.members {
		in := &incast{survey: s, pairs: s.sendersTo(to), best: map[*Pair]float64{}}
		if len(in.pairs) == 0 || ctx.Err() != nil {
			continue
		}
		s.progress(fmt.Sprintf("incast %d of %d", to+1, len(s.members)))
		if !in.measure(ctx) {
			continue
		}
		switch {
		case len(in.findings()) == 0:
		case confirmed == maxMisses:
			suspects++
		default:
			if findings := in.confirm(ctx); len(findings) > 0 {
				confirmed++
				in.result.Status, s.Findings = Slow, append(s.Findings, findings...)
			}
		}
		s.Incasts = append(s.Incasts, in.result)
	}
	if suspects > 0 {
		s.note("The incast into %s looked as bad, and was not measured again.", results.Count(suspects, "other receiver"))
	}
}

// sendersTo chooses the pairs of an incast. They are spread over the job, each has a rank of its own, and they cross a
// network if any can.
func (s *survey) sendersTo(to int) (pairs []*Pair) {
	var far, near []*Pair
	taken := map[int]bool{}
	for i := range s.members {
		p := s.pair(edge{(to + i) % len(s.members), to})
		if p == nil || !p.measured() || !s.usable(p.edge) || taken[p.From] {
			continue
		}
		taken[p.From] = true
		if s.scope(p.edge).crossesNetwork() {
			far = append(far, p)
		} else {
			near = append(near, p)
		}
	}
	if len(far) == 0 {
		far = near
	}
	n := min(len(far), s.Senders)
	for i := range n {
		pairs = append(pairs, far[i*len(far)/n])
	}
	return pairs
}

// measure runs the incast, and reports whether it has figures. It makes a finding of wrong data, and of two failures.
func (in *incast) measure(ctx context.Context) bool {
	edges := make([]edge, len(in.pairs))
	for i, p := range in.pairs {
		edges[i] = p.edge
	}
	for try := 1; ; try++ {
		outcomes := in.measurer.incast(ctx, edges)
		if outcomes[edges[0]].bandwidth != nil {
			in.record(outcomes)
			return true
		}
		var worst outcome
		for _, e := range edges {
			if !in.usable(e) {
				return false
			}
			if o := outcomes[e]; o.corrupt || worst.failure == "" {
				worst = *o
			}
		}
		switch {
		case worst.corrupt:
			in.Findings = append(in.Findings, in.finding(BadData, "is faulty: "+worst.failure))
		case worst.failure != "" && try == 1:
			continue
		case worst.failure != "":
			in.Findings = append(in.Findings, in.finding(FailedIncast, "has failed twice: "+worst.failure))
		}
		return false
	}
}

func (in *incast) record(outcomes map[edge]*outcome) {
	first := in.pairs[0]
	now := IncastResult{
		To: first.To, ToHost: in.host(first.To), ToDevice: first.ToDevice, Senders: len(in.pairs),
		Slowest: mostFigure, Alone: *in.fastestAlone().Bandwidth, Status: OK, member: first.edge.to,
	}
	for _, p := range in.pairs {
		share := *outcomes[p.edge].bandwidth
		now.Total, now.Slowest, now.Fastest = now.Total+share, min(now.Slowest, share), max(now.Fastest, share)
	}
	equal := now.Total / float64(now.Senders)
	for _, p := range in.pairs {
		o := outcomes[p.edge]
		in.best[p] = max(in.best[p], *o.bandwidth/equal)
		p.observe(o.ends)
		if now.Total > in.result.Total {
			p.share, p.equalShare = o.bandwidth, equal
		}
	}
	if now.Total > in.result.Total {
		in.result = now
	}
}

func (in *incast) fastestAlone() *Pair {
	return slices.MaxFunc(in.pairs, func(a, b *Pair) int { return cmp.Compare(*a.Bandwidth, *b.Bandwidth) })
}

// confirm measures the incast again, in turn with its fastest sender alone, and returns the findings that remain.
// The total is then held against that sender's median, in case the whole machine has slowed down.
func (in *incast) confirm(ctx context.Context) []Finding {
	var alone []float64
	for range fewTries {
		single := in.remeasure(ctx, in.fastestAlone())
		if single == nil || !in.measure(ctx) {
			return nil
		}
		alone = append(alone, *single.Bandwidth)
		if len(in.findings()) == 0 {
			return nil
		}
	}
	in.result.Alone = median(alone)
	return in.findings()
}

// findings judges the measurements so far.
func (in *incast) findings() (all []Finding) {
	first, total := in.pairs[0], in.result.Total
	if miss := in.Thresholds.Bandwidth.miss(total, first.ends[1]); miss != "" {
		all = append(all, in.finding(Missed, "misses a threshold: "+miss))
	}
	if in.SlowFactor == 0 {
		return all
	}
	unshared := Kind{Scope: in.scope(first.edge)}
	if factor := in.result.Alone / total; factor >= in.factor(byBandwidth, unshared) {
		f := in.finding(Collapse, fmt.Sprintf("collapses: together they reach %s, and one of them alone %s",
			in.figure(byBandwidth, total), in.figure(byBandwidth, in.result.Alone)))
		f.Metric, f.Factor = byBandwidth, factor
		all = append(all, f)
	}
	var starved []string
	for _, p := range in.pairs {
		// A sender that cannot reach its share even alone is slow, and not starved.
		if in.best[p]*in.SlowFactor <= 1 && *p.Bandwidth >= p.equalShare {
			starved = append(starved, fmt.Sprintf("%s gets at most %.0f%% of an equal share",
				in.describeMember(p.edge.from), 100*in.best[p]))
		}
	}
	if len(starved) > 0 {
		all = append(all, in.finding(Starved, "is unfair: "+strings.Join(starved, ", and ")))
	}
	return all
}

func (in *incast) finding(kind Fault, predicate string) Finding {
	first := in.pairs[0]
	f := in.findingAt(kind, first.edge.to)
	f.Direction, f.Devices = In, first.ends[1].Ports
	f.Message = fmt.Sprintf("The incast of %s into %s%s %s.",
		results.Count(len(in.pairs), "sender"), in.describeMember(first.edge.to), in.through(f.Devices), predicate)
	return f
}

// median returns the middle one of some figures, or the higher of the two there. It sorts them.
func median(figures []float64) float64 {
	slices.Sort(figures)
	return figures[len(figures)/2]
}
