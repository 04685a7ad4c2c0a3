package mesh

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Progress is called with a few words each time that the run begins something.
type Progress func(doing string)

// measurer is what a survey needs of the ranks. The controller implements it, and so does a model in
// the tests.
type measurer interface {
	measure(ctx context.Context, links []edge, both bool) map[edge]*outcome
	drop(rank int, status Status, reason string)
}

// survey decides what is measured, and fills in the report.
type survey struct {
	*Report
	Settings
	measurer measurer
	progress Progress
}

// Run is rank 0's part. It returns the report, also if the context ends early. An error means that
// nothing could be measured. Either way, the other ranks then wait for StopRanks.
func Run(ctx context.Context, job Job, s Settings, progress Progress) (*Report, error) {
	if n := job.Size(); n < 2 || n > MaxRanks {
		return nil, fmt.Errorf("the job has %s, and a mesh needs from 2 to %d", results.Count(n, "rank"), MaxRanks)
	}
	if err := s.Check(); err != nil {
		return nil, err
	}
	c := &controller{worker: &worker{job: job}, report: newReport(job, s), plan: s.Plan}
	defer c.worker.free()
	c.prepare(ctx)
	r := c.report
	if len(r.living()) == 0 {
		return nil, fmt.Errorf("no rank can take part; at rank 0: %s", r.Ranks[0].Reason)
	}
	(&survey{r, s, c, progress}).run(ctx)
	r.Seconds, r.Machine = time.Since(r.Time).Seconds(), results.ThisMachine()
	return r, nil
}

func (r *Report) living() (ranks []int) {
	for rank := range r.Ranks {
		if r.alive(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (s *survey) run(ctx context.Context) {
	rounds := schedule(s.living(), s.Parallel)
	for i, round := range rounds {
		if ctx.Err() != nil {
			break
		}
		s.progress(fmt.Sprintf("round %d of %d", i+1, len(rounds)))
		s.store(s.measurer.measure(ctx, round, true))
		s.dropCutOff(round)
	}
	s.retryFailed(ctx)
	s.Groups = s.group()
	s.findSlow(ctx)
	s.findMisses(ctx)
	s.Interrupted = ctx.Err() != nil
	s.finish()
}

// store records the outcomes of both directions of some links, in place of any earlier ones.
func (s *survey) store(outcomes map[edge]*outcome) {
	for e, o := range outcomes {
		p := s.pair(e)
		*p = Pair{
			From: e.from, To: e.to, Latency: o.latency, Bandwidth: o.bandwidth,
			Status: Skipped, Measurements: p.Measurements,
		}
		if o.transport != "" {
			p.Transport = &o.transport
		}
		if o.bandwidth != nil {
			p.Status = OK
			p.Measurements++
		} else if failure := cmp.Or(o.failure, outcomes[e.reverse()].failure); failure != "" {
			p.Status, p.Reason, p.corrupt = Failed, failure, o.corrupt
		}
	}
}

// minEvidence is how many bad links it takes to conclude that what they have in common is at fault.
const minEvidence = 3

// dropCutOff drops the ranks of a round that reach only rank 0, and so would cost a timeout in each
// round. A failure counts against a rank only if the peer does reach others.
func (s *survey) dropCutOff(round []edge) {
	connected := func(rank int) bool {
		for peer := 1; peer < len(s.Ranks); peer++ {
			if peer != rank && s.Pair(rank, peer).Transport != nil {
				return true
			}
		}
		return false
	}
	for _, e := range round {
		for _, rank := range []int{e.from, e.to} {
			if s.pair(e).Status != Failed || rank == 0 || connected(rank) {
				continue
			}
			var failed []int
			for peer := 1; peer < len(s.Ranks); peer++ {
				if peer != rank && s.Pair(rank, peer).Status == Failed && connected(peer) {
					failed = append(failed, peer)
				}
			}
			if len(failed) >= minEvidence {
				s.measurer.drop(rank, Cut, fmt.Sprintf("it reaches rank 0, but not %s: %s", nameRanks(failed), s.pair(e).Reason))
			}
		}
	}
}

// retryFailed measures each failed link again, alone, until a few have failed twice. A link that gave
// wrong data is not measured again.
func (s *survey) retryFailed(ctx context.Context) {
	dead := 0
	for i := range s.Pairs {
		e := s.Pairs[i].edge()
		first := s.failure(e)
		if e.from > e.to || first == nil || first.corrupt || !s.alive(e.from) || !s.alive(e.to) {
			continue
		}
		if dead == minEvidence || ctx.Err() != nil {
			return
		}
		s.progress("trying " + nameLink(e, Both) + " again")
		reason, again := first.Reason, s.measurer.measure(ctx, []edge{e}, true)
		switch there, back := again[e], again[e.reverse()]; {
		case there.bandwidth != nil && back.bandwidth != nil:
			s.store(again)
			s.note("The link %s failed in its round, and then worked alone. The failure: %s.", nameLink(e, Both), reason)
		case there.corrupt || back.corrupt:
			s.store(again)
		default:
			dead++
		}
	}
}

// failure returns the direction of a link that failed, or nil. One with wrong data comes first.
func (r *Report) failure(link edge) *Pair {
	there, back := r.pair(link), r.pair(link.reverse())
	switch {
	case back.corrupt:
		return back
	case there.Status == Failed:
		return there
	case back.Status == Failed:
		return back
	}
	return nil
}

// remeasure measures one pair while all else is idle, and keeps its best figures. It returns the new
// figures, or nil if there are none.
func (s *survey) remeasure(ctx context.Context, p *Pair) *Pair {
	o := s.measurer.measure(ctx, []edge{p.edge()}, false)[p.edge()]
	if o.bandwidth == nil {
		if o.failure != "" {
			p.Status, p.Reason, p.corrupt = Failed, o.failure, o.corrupt
		}
		return nil
	}
	p.Measurements++
	if *o.bandwidth > *p.Bandwidth {
		p.Bandwidth = o.bandwidth
	}
	if *o.latency.P50 < *p.Latency.P50 {
		p.Latency = o.latency
	}
	return &Pair{From: p.From, To: p.To, Latency: o.latency, Bandwidth: o.bandwidth}
}

func (r *Report) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}
