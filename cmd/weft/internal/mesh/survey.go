package mesh

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Progress is called with a few words each time that the run begins something.
type Progress func(doing string)

// measurer is what a survey needs of the ranks. The controller implements it, and so does a model in
// the tests.
type measurer interface {
	measure(ctx context.Context, links []edge, both bool) map[edge]*outcome
	incast(ctx context.Context, pairs []edge) map[edge]*outcome
	inspect(ctx context.Context) []*reply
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
	s.Senders = min(s.Senders, job.Size()-1)
	if s.By != ByRank {
		s.Secret = rand.Text() + rand.Text()
	}
	c := &controller{worker: &worker{job: job}, report: newReport(job, s), plan: s.Plan, ends: map[string]*end{}}
	defer c.worker.free()
	c.prepare(ctx)
	r := c.report
	if len(r.living()) == 0 {
		return nil, fmt.Errorf("no rank can take part; at rank 0: %s", r.Ranks[0].Reason)
	}
	if err := r.arrange(); err != nil && ctx.Err() != nil {
		return nil, perf.ErrInterrupted // The ranks may not have named their ports.
	} else if err != nil {
		return nil, err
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
	rounds := s.rounds()
	for i, round := range rounds {
		if ctx.Err() != nil {
			break
		}
		s.progress(fmt.Sprintf("round %d of %d", i+1, len(rounds)))
		s.store(s.measurer.measure(ctx, round, true))
		s.markSharedHosts(round)
		s.dropCutOff(round)
	}
	s.sample(ctx)
	s.retryFailed(ctx)
	s.Groups = s.group()
	s.findSlow(ctx)
	s.findMisses(ctx)
	if s.Pattern == Incast {
		s.runIncasts(ctx)
	}
	s.addInspection(s.measurer.inspect(ctx))
	// A fault of a path often explains a slow figure, and so comes first.
	measured := s.Findings
	s.Findings = nil
	s.judgePaths()
	s.Findings = append(s.Findings, measured...)
	s.Interrupted = ctx.Err() != nil
	s.finish()
}

// store records the outcomes of both directions of some links, in place of any earlier ones.
func (s *survey) store(outcomes map[edge]*outcome) {
	for e, o := range outcomes {
		p := s.pair(e)
		old := *p
		*p = s.newPair(e)
		p.Latency, p.Bandwidth, p.Measurements, p.ends = o.latency, o.bandwidth, old.Measurements, old.ends
		if o.transport != "" {
			p.Transport = &o.transport
		}
		if o.bandwidth != nil {
			p.Status = OK
			p.Measurements++
			p.observe(o.ends)
		} else if failure := cmp.Or(o.failure, outcomes[e.reverse()].failure); failure != "" {
			p.Status, p.Reason, p.corrupt = Failed, failure, o.corrupt
		}
	}
}

// minEvidence is how many bad links it takes to conclude that what they have in common is at fault.
const minEvidence = 3

// dropCutOff drops the members of a round that reach no other, and so would cost a timeout in each round. A failure
// counts against a member only if the peer does reach others. Every rank that lives reaches rank 0, which is left out.
func (s *survey) dropCutOff(round []edge) {
	first := 1
	if s.byCard() {
		first = 0
	}
	connected := func(member int) bool {
		for peer := first; peer < len(s.members); peer++ {
			if p := s.pair(edge{member, peer}); p != nil && p.Transport != nil {
				return true
			}
		}
		return false
	}
	for _, e := range round {
		for _, member := range e.members() {
			if s.pair(e).Status != Failed || member < first || connected(member) {
				continue
			}
			var failed []int
			for peer := first; peer < len(s.members); peer++ {
				if p := s.pair(edge{member, peer}); p != nil && p.Status == Failed && connected(peer) {
					failed = append(failed, peer)
				}
			}
			if len(failed) >= minEvidence {
				s.cutOff(member, failed, s.pair(e).Reason)
			}
		}
	}
}

func (s *survey) cutOff(member int, unreached []int, why string) {
	if s.byCard() {
		s.members[member].cut = fmt.Sprintf("it has reached none of %d cards that work: %s", len(unreached), why)
	} else {
		s.measurer.drop(s.rank(member), Cut, fmt.Sprintf("it reaches rank 0, but not %s: %s", nameRanks(unreached), why))
	}
}

// retryFailed measures each failed link again, alone, until a few have failed twice. A link that gave
// wrong data is not measured again.
func (s *survey) retryFailed(ctx context.Context) {
	dead := 0
	for i := range s.Pairs {
		e := s.Pairs[i].edge
		first := s.failure(e)
		if e.from > e.to || first == nil || first.corrupt || !s.usable(e) {
			continue
		}
		if dead == minEvidence || ctx.Err() != nil {
			return
		}
		s.progress("trying " + s.nameLink(e, Both) + " again")
		reason, again := first.Reason, s.measurer.measure(ctx, []edge{e}, true)
		switch there, back := again[e], again[e.reverse()]; {
		case there.bandwidth != nil && back.bandwidth != nil:
			s.store(again)
			s.note("The link %s failed in its round, and then worked alone. The failure: %s.", s.nameLink(e, Both), reason)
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
	outcomes := s.measurer.measure(ctx, []edge{p.edge}, false)
	o := outcomes[p.edge]
	if o.bandwidth == nil {
		if back := outcomes[p.edge.reverse()]; back.corrupt || o.failure == "" { // Both ways may have run.
			o = back
		}
		if o.failure != "" {
			p.Status, p.Reason, p.corrupt = Failed, o.failure, o.corrupt
		}
		return nil
	}
	p.Measurements++
	p.observe(o.ends)
	if *o.bandwidth > *p.Bandwidth {
		p.Bandwidth = o.bandwidth
	}
	if *o.latency.P50 < *p.Latency.P50 {
		p.Latency = o.latency
	}
	return &Pair{Latency: o.latency, Bandwidth: o.bandwidth, ends: o.ends}
}

func (r *Report) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}
