package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// farewell bounds the sending of a rank's dismissal.
const farewell = time.Second

// conductor is rank 0's hold on the ranks. It keeps their statuses in the report.
type conductor struct {
	bench  *bench
	report *Report
	plan   Plan
	serial uint32
}

// outcome is one measurement of one direction. It has what was measured before any failure.
type outcome struct {
	transport string
	latency   results.Latency
	bandwidth *float64
	failure   string
	corrupt   bool
}

// prepare has every rank allocate its buffers.
func (c *conductor) prepare(ctx context.Context) {
	orders, onHost := map[int]order{}, map[string]int{}
	for rank := range c.report.Ranks {
		host := c.report.host(rank)
		orders[rank] = order{Step: prepare, Plan: &c.plan, Local: onHost[host]}
		onHost[host]++
	}
	for rank, r := range c.step(ctx, prepare, orders) {
		if r == nil {
			continue
		}
		c.report.Ranks[rank].cpus, c.report.Ranks[rank].GPU = r.CPUs, r.GPU
		if r.Failure != "" {
			c.drop(rank, Unfit, r.Failure)
		}
	}
}

// measure measures disjoint pairs at once, and with both set their reverses too. It leaves out
// a link at its first failure, or when one of its ranks dies.
func (c *conductor) measure(ctx context.Context, links []edge, both bool) map[edge]*outcome {
	outcomes := map[edge]*outcome{}
	for _, e := range links {
		outcomes[e], outcomes[e.reverse()] = new(outcome), new(outcome)
	}
	for _, s := range []step{connect, latency, bandwidth} {
		c.stepLinks(ctx, s, links, outcomes)
		if both && s != connect {
			reversed := make([]edge, len(links))
			for i, e := range links {
				reversed[i] = e.reverse()
			}
			c.stepLinks(ctx, s, reversed, outcomes)
		}
	}
	return outcomes
}

// stepLinks takes one step on each link that is still sound, led by its first rank.
func (c *conductor) stepLinks(ctx context.Context, s step, links []edge, outcomes map[edge]*outcome) {
	orders := map[int]order{}
	for _, e := range links {
		if c.report.alive(e.from) && c.report.alive(e.to) && outcomes[e].failure == "" && outcomes[e.reverse()].failure == "" {
			orders[e.from], orders[e.to] = order{Step: s, Peer: e.to, Leads: true}, order{Step: s, Peer: e.from}
		}
	}
	if len(orders) == 0 {
		return
	}
	replies := c.step(ctx, s, orders)
	for _, e := range links {
		leader, follower, o := replies[e.from], replies[e.to], outcomes[e]
		switch _, ordered := orders[e.from]; {
		case !ordered || leader == nil || follower == nil:
		case follower.Failure != "" && (follower.Corrupt || leader.Failure == ""):
			o.failure, o.corrupt = follower.Failure, follower.Corrupt
		case leader.Failure != "":
			o.failure, o.corrupt = leader.Failure, leader.Corrupt
		case s == connect:
			o.transport, outcomes[e.reverse()].transport = leader.Transport, leader.Transport
		case s == latency:
			o.latency = leader.Latency
		default:
			o.bandwidth = &leader.Bandwidth
		}
	}
}

// step gives each live rank its order, or else one to be idle, and returns the replies by rank.
// So every rank hears from rank 0, and is heard from, in each step. One that fails to reply is
// dropped. If the context ends, there are no replies.
func (c *conductor) step(run context.Context, s step, orders map[int]order) []*reply {
	n := len(c.report.Ranks)
	replies, errs := make([]*reply, n), make([]error, n)
	if run.Err() != nil {
		return replies
	}
	c.serial++
	orderOf := func(rank int) order {
		o, busy := orders[rank]
		o.Version, o.Serial = recordVersion, c.serial
		if !busy {
			o.Step = idle
		}
		return o
	}
	ctx, cancel := context.WithTimeout(run, c.plan.patience(s))
	defer cancel()
	c.toEach(ctx, errs, func(rank int, ep *weft.Endpoint) error { return tell(ctx, ep, orderOf(rank)) })
	// Nothing else waits on the node meanwhile, so rank 0 measures as any rank does.
	if c.report.alive(0) {
		replies[0] = new(c.bench.do(run, orderOf(0)))
	}
	// If rank 0 was itself held up, the others still get time to be heard.
	deadline, _ := ctx.Deadline()
	late, cancel := context.WithTimeout(run, max(time.Until(deadline), time.Second))
	defer cancel()
	c.toEach(late, errs, func(rank int, ep *weft.Endpoint) error {
		r, err := hear[reply](late, ep)
		if err == nil {
			if err = r.check(orderOf(rank)); err == nil {
				replies[rank] = &r
			}
		}
		return err
	})
	if run.Err() != nil {
		return make([]*reply, n)
	}
	// A dismissal may take all of its time, and the living do not wait for many of those in turn.
	var drops sync.WaitGroup
	drop := func(rank int, status Status, reason string) { drops.Go(func() { c.drop(rank, status, reason) }) }
	for rank, err := range errs {
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			drop(rank, Silent, fmt.Sprintf("it did not answer rank 0 for %v", c.plan.patience(s).Round(100*time.Millisecond)))
		case errors.Is(err, io.EOF):
			drop(rank, Lost, "it left the job")
		case err != nil:
			drop(rank, Lost, inWords(err))
		}
	}
	drops.Wait()
	return replies
}

// toEach calls f at once for each other live rank that has no error yet, and notes its error.
func (c *conductor) toEach(ctx context.Context, errs []error, f func(int, *weft.Endpoint) error) {
	var all sync.WaitGroup
	for rank := 1; rank < len(errs); rank++ {
		if !c.report.alive(rank) || errs[rank] != nil {
			continue
		}
		all.Go(func() {
			var ep *weft.Endpoint
			ep, errs[rank] = c.bench.job.Endpoint(ctx, rank)
			if errs[rank] == nil {
				errs[rank] = f(rank, ep)
			}
		})
	}
	all.Wait()
}

// drop goes on without a rank.
func (c *conductor) drop(rank int, status Status, reason string) {
	c.report.Ranks[rank].Status, c.report.Ranks[rank].Reason = status, reason
	if rank != 0 {
		dismiss(c.bench.job, rank)
	}
}

// Dismiss is rank 0's last word to the others, at which Follow returns nil.
func Dismiss(job Job) {
	var all sync.WaitGroup
	for rank := 1; rank < job.Size(); rank++ {
		if job.Host(rank) != "" {
			all.Go(func() { dismiss(job, rank) })
		}
	}
	all.Wait()
}

func dismiss(job Job, rank int) {
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	if ep, err := job.Endpoint(ctx, rank); err == nil {
		_ = tell(ctx, ep, order{Version: recordVersion, Step: leave}) // a rank that misses it ends by itself
	}
}
