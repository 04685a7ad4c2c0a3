package mesh

import (
	"cmp"
	"context"
	"slices"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// A pair misses a threshold if it also does so missTries times alone. After maxMisses of those the
// outcome is certain, and the rest are only counted.
const (
	missTries = 3
	maxMisses = 5
)

// findMisses checks each pair against the thresholds, worst first.
func (s *survey) findMisses(ctx context.Context) {
	var outliers []*Pair
	for i := range s.Pairs {
		if p := &s.Pairs[i]; p.measured() && s.Thresholds.misses(p) != "" {
			outliers = append(outliers, p)
		}
	}
	slices.SortStableFunc(outliers, func(a, b *Pair) int { return cmp.Compare(s.worse(b), s.worse(a)) })
	s.checkShareApplies()
	named, rest := 0, 0
	for i, p := range outliers {
		alone := named < maxMisses && i < maxRechecks
		if alone && s.passesAlone(ctx, p) || !p.measured() {
			continue
		}
		if ctx.Err() != nil {
			return
		}
		p.Status, p.Reason = Slow, s.Thresholds.misses(p)
		p.accused = p.accused || s.Thresholds.Bandwidth.miss(*p.Bandwidth, p.slowerEnd()) != ""
		if alone {
			named++
			f := s.findingAt(Missed, p.edge.from, p.edge.to)
			f.Devices = p.ports()
			f.Message = "Pair " + s.describeLink(p.edge, Out) + " misses a threshold: " + p.Reason + "."
			s.Findings = append(s.Findings, f)
		} else {
			rest++
		}
	}
	if rest > 0 {
		others := results.Count(rest, "other pair")
		message := "A threshold was missed in the rounds by " + others + ", not measured again alone."
		s.Findings = append(s.Findings, Finding{Kind: Missed, Message: message})
	}
}

// passesAlone reports whether a pair meets the thresholds when it is measured alone. If so, it keeps
// those figures.
func (s *survey) passesAlone(ctx context.Context, p *Pair) bool {
	s.progress("measuring " + s.nameLink(p.edge, Out) + " alone")
	for range missTries {
		now := s.remeasure(ctx, p)
		if now == nil {
			break
		}
		// The measurement with the best median need not have the best mean or tail.
		now.Bandwidth = p.Bandwidth
		if s.Thresholds.misses(now) == "" {
			p.Latency = now.Latency
		}
		if s.Thresholds.misses(p) == "" {
			return true
		}
	}
	return false
}

// checkShareApplies fails a run whose floor is a share of the port's rate, if it has held for no pair.
func (s *survey) checkShareApplies() {
	measured := slices.ContainsFunc(s.Pairs, func(p Pair) bool { return p.measured() })
	hasPort := slices.ContainsFunc(s.Pairs, func(p Pair) bool { return p.measured() && len(p.ports()) > 0 })
	if floor := s.Thresholds.Bandwidth; floor.Percent > 0 && measured && !hasPort {
		message := "No pair goes through a port, and --min-bandwidth is " + floor.String() + "."
		s.Findings = append(s.Findings, Finding{Kind: Missed, Message: message})
	}
}
