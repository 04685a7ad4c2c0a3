package mesh

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Progress is told, in a few words, each thing that the run begins.
type Progress func(doing string)

// fabric is the ranks, as a survey uses them. A conductor is the real one.
type fabric interface {
	measure(ctx context.Context, links []edge, both bool) map[edge]*outcome
	drop(rank int, status Status, reason string)
}

// survey decides what is measured, and fills in the report.
type survey struct {
	*Report
	Settings
	fabric   fabric
	progress Progress
}

// Conduct is rank 0's part. It returns the report, also if the context ends early; an error
// means that nothing could be measured. Either way, the others then wait for Dismiss.
func Conduct(ctx context.Context, job Job, s Settings, progress Progress) (*Report, error) {
	if n := job.Size(); n < 2 || n > MaxRanks {
		return nil, fmt.Errorf("the job has %s, and a mesh needs from 2 to %d", results.Count(n, "rank"), MaxRanks)
	}
	if err := s.Check(); err != nil {
		return nil, err
	}
	c := &conductor{bench: &bench{job: job}, report: newReport(job, s), plan: s.Plan}
	defer c.bench.free()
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
		s.store(s.fabric.measure(ctx, round, true))
		s.dropCutOff(round)
	}
	s.retryFailed(ctx)
	s.Groups = s.group()
	s.findSlow(ctx)
	s.findMisses(ctx)
	s.Interrupted = ctx.Err() != nil
	s.conclude()
}

// store takes the outcomes of whole links, in place of any that were there.
func (s *survey) store(outcomes map[edge]*outcome) {
	for e, o := range outcomes {
		p := s.pair(e)
		*p = Pair{From: e.from, To: e.to, Latency: o.latency, Bandwidth: o.bandwidth, Status: Skipped, Measurements: p.Measurements}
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

// witnesses is how many links it takes to blame what they have in common.
const witnesses = 3

// dropCutOff drops the ranks of a round that reach none but rank 0, and so would cost a timeout in
// each round. Only a failure with a rank that reaches others counts against one.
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
			if len(failed) >= witnesses {
				s.fabric.drop(rank, Cut, fmt.Sprintf("it reaches rank 0, but not %s: %s", nameRanks(failed), s.pair(e).Reason))
			}
		}
	}
}

// retryFailed gives each link that failed a second chance, alone, until a few have failed twice.
// Wrong data gets none.
func (s *survey) retryFailed(ctx context.Context) {
	dead := 0
	for i := range s.Pairs {
		e := s.Pairs[i].edge()
		first := s.failure(e)
		if e.from > e.to || first == nil || first.corrupt || !s.alive(e.from) || !s.alive(e.to) {
			continue
		}
		if dead == witnesses || ctx.Err() != nil {
			return
		}
		s.progress("trying " + nameLink(e, Both) + " again")
		reason, again := first.Reason, s.fabric.measure(ctx, []edge{e}, true)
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

// again measures one pair while all else is idle, and keeps its best figures. It returns the new
// ones, or nil if there are none.
func (s *survey) again(ctx context.Context, p *Pair) *Pair {
	o := s.fabric.measure(ctx, []edge{p.edge()}, false)[p.edge()]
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
