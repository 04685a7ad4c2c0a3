package mesh

import (
	"cmp"
	"context"
	"slices"
)

// One good measurement shows that an outlier is healthy, since noise only makes things slower. It is
// measured in turn with a healthy pair. It is slow after fewTries if its best figure is worse than
// that pair's worst, and after manyTries if it is worse than that pair's median.
const (
	fewTries  = 6
	manyTries = 11

	// maxRechecks bounds the pairs that are measured again for each metric, and for the thresholds.
	maxRechecks = 100
)

// slowCause is a cause whose pairs were still slow when measured alone.
type slowCause struct {
	cause
	metric          metric
	pairs           []*Pair
	figure, healthy float64 // These are the figures of the worst pair and of a healthy one, each alone.
}

// findSlow names what is slow, if it still is when measured alone.
func (s *survey) findSlow(ctx context.Context) {
	if s.SlowFactor == 0 {
		return
	}
	b := newCauseFinder(s.Report)
	// Bandwidth has a direction, and so comes first. A ping-pong crosses a link both ways.
	for _, m := range []metric{byBandwidth, byLatency} {
		s.addSlowFindings(s.confirmCauses(ctx, b, m))
	}
}

// outliers returns the pairs that look slow and that no finding explains, worst first.
func (s *survey) outliers(m metric) (list []*Pair) {
	for i := range s.Pairs {
		p := &s.Pairs[i]
		if p.Status != OK || !s.usable(p.edge) {
			continue
		}
		factor := s.factor(m, s.kind(p))
		if s.slowness(m, p) < factor {
			continue
		}
		// A pair's acknowledgements travel in the reverse direction, so a far slower reverse explains
		// it.
		back := s.pair(p.edge.reverse())
		if m == byBandwidth && back.measured() && *p.Bandwidth >= factor**back.Bandwidth {
			continue
		}
		list = append(list, p)
	}
	slices.SortStableFunc(list, func(a, b *Pair) int { return cmp.Compare(s.slowness(m, b), s.slowness(m, a)) })
	return list
}

// confirmCauses rechecks the worst few pairs of the likeliest cause, until no outlier is left. Each
// pair that proves healthy can change which cause is the likeliest.
func (s *survey) confirmCauses(ctx context.Context, b *causeFinder, m metric) (confirmed []slowCause) {
	var known []*Pair

	// For each pair that was rechecked, this has a healthy pair's figure if it proved slow, and else
	// 0.
	healthy := map[*Pair]float64{}
	for ctx.Err() == nil {
		outliers := slices.DeleteFunc(s.outliers(m), func(p *Pair) bool {
			figure, tried := healthy[p]
			return tried && figure == 0 || m == byLatency && s.pair(p.edge.reverse()).Status == Slow
		})
		if len(outliers) == 0 {
			break
		}
		// The figures of pairs that shared nothing say the most, so those come first.
		if slices.ContainsFunc(outliers, func(p *Pair) bool { return !p.shared }) {
			outliers = slices.DeleteFunc(outliers, func(p *Pair) bool { return p.shared })
		}
		c, pairs := b.likeliest(outliers, known)
		// Pairs that have proved slow go first, although their best figures may no longer be the
		// worst.
		proven := slices.DeleteFunc(slices.Clone(pairs), func(p *Pair) bool { return healthy[p] == 0 })
		pairs = slices.Concat(proven, slices.DeleteFunc(pairs, func(p *Pair) bool { return healthy[p] != 0 }))
		next := slices.IndexFunc(pairs[:min(len(pairs), minEvidence)], func(p *Pair) bool { return healthy[p] == 0 })
		switch {
		case next < 0 && !s.persists(ctx, m, pairs, healthy[pairs[0]]):
			healthy[pairs[0]] = 0
		case next < 0:
			pairs = append(pairs, b.sharedPairs(c)...)
			for _, p := range pairs {
				p.Status, p.accused = Slow, m == byBandwidth
			}
			known = append(known, pairs...)
			confirmed = append(confirmed, slowCause{c, m, pairs, *m.of(pairs[0]), healthy[pairs[0]]})
		case len(healthy) == maxRechecks:
			s.note("The %s of %d more pairs looked slow in the rounds. They were not measured again, and are not accused.",
				m, len(outliers))
			return confirmed
		default:
			healthy[pairs[next]] = s.recheck(ctx, m, pairs[next])
		}
	}
	return confirmed
}

// persists gives a cause with few pairs as many rechecks as any other, if its margin is narrow. Another program can
// halve a host's speed for the few seconds that one recheck takes.
func (s *survey) persists(ctx context.Context, m metric, pairs []*Pair, healthy float64) bool {
	worst := pairs[0]
	if s.kind(worst).slowness(m, *m.of(worst), healthy) >= s.SlowFactor {
		return true
	}
	for range minEvidence - len(pairs) {
		if s.recheck(ctx, m, worst) == 0 {
			return false
		}
	}
	return true
}

// recheck measures an outlier alone. If it is still slow, the result is a healthy pair's figure, and
// else 0.
func (s *survey) recheck(ctx context.Context, m metric, p *Pair) float64 {
	s.progress("measuring " + s.nameLink(p.edge, Out) + " alone")
	k := s.kind(p)
	slower := func(than float64) bool { return k.slowness(m, *m.of(p), than) >= s.factor(m, k) }
	var others []float64
	for tries := 1; tries <= manyTries; tries++ {
		if s.remeasure(ctx, p) == nil || !slower(s.reference(m, p)) {
			return 0
		}
		other := s.reference(m, p) // The reference stands in if no healthy pair is left alive.
		if baseline := s.baseline(p); baseline != nil {
			if now := s.remeasure(ctx, baseline); now != nil {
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

// baseline returns the healthiest other pair of the outlier's kind, judged by the worse of its two
// metrics. It returns nil if there is none.
func (s *survey) baseline(outlier *Pair) (best *Pair) {
	for i := range s.Pairs {
		p := &s.Pairs[i]
		if p.Status == OK && p != outlier && s.usable(p.edge) && s.kind(p) == s.kind(outlier) &&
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
