package mesh

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// A suspect is cleared by one good measurement, since noise only makes things slower. It is slow
// after fewTries if its best is worse than the worst of a healthy pair, measured in turn with
// it, and after manyTries if it is worse than that pair's median.
const (
	fewTries  = 6
	manyTries = 11

	// maxTrials bounds the pairs that are measured again for each metric, and for the thresholds.
	maxTrials = 100
)

// conviction is a cause whose pairs proved slow.
type conviction struct {
	cause
	metric          metric
	pairs           []*Pair
	figure, healthy float64 // of the worst pair, and of a healthy one, both alone
}

// findSlow names what is slow, if it still is when measured alone.
func (s *survey) findSlow(ctx context.Context) {
	if s.SlowFactor == 0 {
		return
	}
	b := newBlamer(s.Report)
	// Bandwidth has a direction, and so comes first. A ping-pong crosses a link both ways.
	for _, m := range []metric{byBandwidth, byLatency} {
		s.accuse(s.convict(ctx, b, m))
	}
}

// suspects returns the pairs that look slow and that no finding explains, worst first.
func (s *survey) suspects(m metric) (list []*Pair) {
	for i := range s.Pairs {
		p := &s.Pairs[i]
		if p.Status != OK || !s.alive(p.From) || !s.alive(p.To) || s.slowness(m, p) < s.SlowFactor {
			continue
		}
		// A pair's acknowledgements take its reverse, so a far slower reverse explains it.
		back := s.Pair(p.To, p.From)
		if m == byBandwidth && back.measured() && *p.Bandwidth >= s.SlowFactor**back.Bandwidth {
			continue
		}
		list = append(list, p)
	}
	slices.SortStableFunc(list, func(a, b *Pair) int { return cmp.Compare(s.slowness(m, b), s.slowness(m, a)) })
	return list
}

// convict tries the likeliest cause on its worst few pairs, until no suspect is left. Each pair
// that is cleared can change which cause that is.
func (s *survey) convict(ctx context.Context, b *blamer, m metric) (convictions []conviction) {
	var known []*Pair
	healthy := map[*Pair]float64{} // for each pair that was tried, and 0 unless it proved slow
	for ctx.Err() == nil {
		suspects := slices.DeleteFunc(s.suspects(m), func(p *Pair) bool {
			figure, tried := healthy[p]
			return tried && figure == 0 || m == byLatency && s.Pair(p.To, p.From).Status == Slow
		})
		if len(suspects) == 0 {
			break
		}
		c, pairs := b.likeliest(suspects, known)
		// Those that proved slow stay its witnesses, although their best figures are no longer the worst.
		proven := slices.DeleteFunc(slices.Clone(pairs), func(p *Pair) bool { return healthy[p] == 0 })
		pairs = slices.Concat(proven, slices.DeleteFunc(pairs, func(p *Pair) bool { return healthy[p] != 0 }))
		next := slices.IndexFunc(pairs[:min(len(pairs), witnesses)], func(p *Pair) bool { return healthy[p] == 0 })
		switch {
		case next < 0:
			for _, p := range pairs {
				p.Status = Slow
			}
			known, convictions = append(known, pairs...), append(convictions, conviction{c, m, pairs, *m.of(pairs[0]), healthy[pairs[0]]})
		case len(healthy) == maxTrials:
			s.note("The %s of %d more pairs looked slow in the rounds. They were not measured again, and are not accused.", m, len(suspects))
			return convictions
		default:
			healthy[pairs[next]] = s.try(ctx, m, pairs[next])
		}
	}
	return convictions
}

// try measures a suspect alone. If it is slow, the result is a healthy pair's figure, and else 0.
func (s *survey) try(ctx context.Context, m metric, p *Pair) float64 {
	s.progress("measuring " + nameLink(p.edge(), Out) + " alone")
	slower := func(than float64) bool { return s.kind(p).slowness(m, *m.of(p), than) >= s.SlowFactor }
	var others []float64
	for tries := 1; tries <= manyTries; tries++ {
		if s.again(ctx, p) == nil || !slower(s.reference(m, p)) {
			return 0
		}
		other := s.reference(m, p) // which stands in if no healthy pair is left alive
		if control := s.control(p); control != nil {
			if now := s.again(ctx, control); now != nil {
				other = *m.of(now)
			}
		}
		others = append(others, other)
		slices.SortFunc(others, m.bestFirst)
		if median := others[tries/2]; tries >= fewTries && slower(others[tries-1]) || tries == manyTries && slower(median) {
			return median
		}
	}
	return 0
}

// control returns the pair of the suspect's kind that is best in its worse metric.
func (s *survey) control(suspect *Pair) (best *Pair) {
	for i := range s.Pairs {
		p := &s.Pairs[i]
		if p.Status == OK && p != suspect && s.alive(p.From) && s.alive(p.To) && s.kind(p) == s.kind(suspect) &&
			(best == nil || s.worse(p) < s.worse(best)) {
			best = p
		}
	}
	return best
}

// worse is the greater of a measured pair's two slownesses.
func (r *Report) worse(p *Pair) float64 {
	return max(r.slowness(byBandwidth, p), r.slowness(byLatency, p))
}

// A pair misses a threshold if it also does so missTries times alone. After maxMisses of those the
// outcome is certain, and the rest are only counted.
const (
	missTries = 3
	maxMisses = 5
)

// findMisses holds each pair against the thresholds, worst first.
func (s *survey) findMisses(ctx context.Context) {
	var suspects []*Pair
	for i := range s.Pairs {
		if p := &s.Pairs[i]; p.measured() && s.misses(p) != "" {
			suspects = append(suspects, p)
		}
	}
	slices.SortStableFunc(suspects, func(a, b *Pair) int { return cmp.Compare(s.worse(b), s.worse(a)) })
	named, rest := 0, 0
	for i, p := range suspects {
		alone := named < maxMisses && i < maxTrials
		if alone && s.clears(ctx, p) || !p.measured() {
			continue
		}
		if ctx.Err() != nil {
			return
		}
		p.Status, p.Reason = Slow, s.misses(p)
		if alone {
			named++
			s.Findings = append(s.Findings, Finding{
				Kind: Missed, Ranks: []int{p.From, p.To}, Message: "Pair " + s.describeLink(p.edge(), Out) + " misses a threshold: " + p.Reason + ".",
			})
		} else {
			rest++
		}
	}
	if rest > 0 {
		s.Findings = append(s.Findings, Finding{
			Kind: Missed, Message: "A threshold was missed in the rounds by " + results.Count(rest, "other pair") + ", not measured again alone.",
		})
	}
}

// clears reports whether a pair meets the thresholds alone. It then has those figures.
func (s *survey) clears(ctx context.Context, p *Pair) bool {
	s.progress("measuring " + nameLink(p.edge(), Out) + " alone")
	for range missTries {
		now := s.again(ctx, p)
		if now == nil {
			break
		}
		// The measurement with the best median need not have the best mean or tail.
		now.Bandwidth = p.Bandwidth
		if s.misses(now) == "" {
			p.Latency = now.Latency
		}
		if s.misses(p) == "" {
			return true
		}
	}
	return false
}

func (s *survey) misses(p *Pair) string {
	return strings.Join(s.Floors.Misses(perf.Result{Latency: p.Latency, Bandwidth: p.Bandwidth}), "; ")
}
