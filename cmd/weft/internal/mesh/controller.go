package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// stopTimeout bounds the sending of the command to leave.
const stopTimeout = time.Second

// controller is the part of rank 0 that sends commands to the ranks and gathers their replies. It
// keeps the ranks' statuses in the report.
type controller struct {
	worker *worker
	report *Report
	plan   Plan
	serial uint32
	ends   map[string]*end // A million pairs have few different ends, and share these.
}

// outcome is one measurement of one direction. It has what was measured before any failure.
type outcome struct {
	transport string
	latency   results.Latency
	bandwidth *float64
	ends      [2]*end // These are the sender's and the receiver's. They come with the bandwidth.
	failure   string
	corrupt   bool
}

// fail records the failure in the replies of a link's two ranks, and reports whether there is one.
func (o *outcome) fail(leader, follower *reply) bool {
	switch {
	case follower.Failure != "" && (follower.Corrupt || leader.Failure == ""):
		o.failure, o.corrupt = follower.Failure, follower.Corrupt
	case leader.Failure != "":
		o.failure, o.corrupt = leader.Failure, leader.Corrupt
	}
	return o.failure != ""
}

func (c *controller) intern(sender, receiver *end) [2]*end {
	ends := [2]*end{sender, receiver}
	for i, e := range ends {
		key := fmt.Sprintf("%#v", *e)
		c.ends[key] = cmp.Or(c.ends[key], e)
		ends[i] = c.ends[key]
	}
	return ends
}

// prepare has every rank allocate its buffers, and describe itself.
func (c *controller) prepare(ctx context.Context) {
	commands, onHost := map[int]command{}, map[string]int{}
	for rank := range c.report.Ranks {
		host := c.report.host(rank)
		commands[rank] = command{Step: prepare, Plan: &c.plan, Local: onHost[host]}
		onHost[host]++
	}
	for rank, r := range c.step(ctx, prepare, commands) {
		if r == nil {
			continue
		}
		if inv := r.Inventory; inv != nil {
			c.report.Ranks[rank].inventory, c.report.Ranks[rank].GPU = *inv, inv.GPU
		}
		if r.Failure != "" {
			c.drop(rank, Unfit, r.Failure)
		}
	}
}

// inspect has the ranks read their ports and counters again, and returns their replies by rank.
func (c *controller) inspect(ctx context.Context) []*reply {
	commands := map[int]command{}
	for rank := range c.report.Ranks {
		commands[rank] = command{Step: inspect}
	}
	return c.step(ctx, inspect, commands)
}

// measure measures disjoint pairs at once, and their reverses too if both is set. It stops measuring a
// link at its first failure, or when one of its ranks dies.
func (c *controller) measure(ctx context.Context, links []edge, both bool) map[edge]*outcome {
	outcomes, reversed := map[edge]*outcome{}, make([]edge, len(links))
	for i, e := range links {
		outcomes[e], outcomes[e.reverse()], reversed[i] = new(outcome), new(outcome), e.reverse()
	}
	eachWay := func(s step) {
		c.stepLinks(ctx, s, links, outcomes)
		if both {
			c.stepLinks(ctx, s, reversed, outcomes)
		}
	}
	c.stepLinks(ctx, connect, links, outcomes)
	eachWay(latency)
	if c.report.Config.Pattern != BothWays {
		eachWay(bandwidth)
		return outcomes
	}
	var sets [][]edge
	for _, e := range links {
		if c.works(e, outcomes) {
			sets = append(sets, []edge{e, e.reverse()})
		}
	}
	c.flood(ctx, sets, outcomes)
	return outcomes
}

// works reports whether a link has come through its steps so far.
func (c *controller) works(e edge, outcomes map[edge]*outcome) bool {
	return c.report.usable(e) && outcomes[e].failure == "" && outcomes[e.reverse()].failure == ""
}

// stepLinks runs one step on each link that has not failed. The link's first rank leads.
func (c *controller) stepLinks(ctx context.Context, s step, links []edge, outcomes map[edge]*outcome) {
	links = slices.DeleteFunc(slices.Clone(links), func(e edge) bool { return !c.works(e, outcomes) })
	if len(links) == 0 {
		return
	}
	commands := map[int]command{}
	for _, e := range links {
		from, to := c.report.members[e.from], c.report.members[e.to]
		commands[from.Rank] = command{Step: s, Port: from.Port, Peer: to.Rank, PeerPort: to.Port, Leads: true}
		commands[to.Rank] = command{Step: s, Port: to.Port, Peer: from.Rank, PeerPort: from.Port}
	}
	replies := c.step(ctx, s, commands)
	for _, e := range links {
		leader, follower, o := replies[c.report.rank(e.from)], replies[c.report.rank(e.to)], outcomes[e]
		switch {
		case leader == nil || follower == nil || o.fail(leader, follower):
		case s == connect:
			o.transport, outcomes[e.reverse()].transport = leader.Transport, leader.Transport
		case s == latency:
			o.latency = leader.Latency
		default:
			o.bandwidth, o.ends = &leader.Bandwidth, c.intern(leader.End, follower.End)
		}
	}
}

// step sends each live rank its command, or else the command to be idle, and returns the replies by
// rank. So rank 0 and every other rank exchange a message in each step. A rank that fails to reply is
// dropped. If the context ends, there are no replies.
func (c *controller) step(run context.Context, s step, commands map[int]command) []*reply {
	n := len(c.report.Ranks)
	replies, errs := make([]*reply, n), make([]error, n)
	if run.Err() != nil {
		return replies
	}
	c.serial++
	commandFor := func(rank int) command {
		cmd, busy := commands[rank]
		cmd.Version, cmd.Serial = recordVersion, c.serial
		if !busy {
			cmd.Step = idle
		}
		return cmd
	}
	ctx, cancel := context.WithTimeout(run, c.plan.replyTimeout(s))
	defer cancel()
	c.toEach(ctx, errs, func(rank int, ep *weft.Endpoint) error { return sendRecord(ctx, ep, commandFor(rank)) })
	// Nothing else waits on the node meanwhile, so rank 0 measures as any rank does.
	if c.report.alive(0) {
		replies[0] = new(c.worker.do(run, commandFor(0)))
	}
	// If rank 0 was itself held up, it still waits a second for the replies.
	deadline, _ := ctx.Deadline()
	late, cancel := context.WithTimeout(run, max(time.Until(deadline), time.Second))
	defer cancel()
	c.toEach(late, errs, func(rank int, ep *weft.Endpoint) error {
		r, err := recvRecord[reply](late, ep)
		if err == nil {
			if err = r.check(commandFor(rank)); err == nil {
				replies[rank] = &r
			}
		}
		return err
	})
	if run.Err() != nil {
		return make([]*reply, n)
	}
	// Telling a dropped rank to leave may take all of stopTimeout, so the ranks are dropped at once,
	// and the live ones wait for that only once.
	var drops sync.WaitGroup
	drop := func(rank int, status Status, reason string) { drops.Go(func() { c.drop(rank, status, reason) }) }
	for rank, err := range errs {
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			waited := c.plan.replyTimeout(s).Round(100 * time.Millisecond)
			drop(rank, Silent, fmt.Sprintf("it did not answer rank 0 for %v", waited))
		case errors.Is(err, io.EOF):
			drop(rank, Lost, "it left the job")
		case err != nil:
			drop(rank, Lost, errorText(err))
		}
	}
	drops.Wait()
	return replies
}

// toEach calls f at once for every other live rank that has no error yet, and stores its error in
// errs.
func (c *controller) toEach(ctx context.Context, errs []error, f func(int, *weft.Endpoint) error) {
	var all sync.WaitGroup
	for rank := 1; rank < len(errs); rank++ {
		if !c.report.alive(rank) || errs[rank] != nil {
			continue
		}
		all.Go(func() {
			var ep *weft.Endpoint
			ep, errs[rank] = c.worker.job.Endpoint(ctx, rank)
			if errs[rank] == nil {
				errs[rank] = f(rank, ep)
			}
		})
	}
	all.Wait()
}

// drop marks a rank as dead, and tells it to leave.
func (c *controller) drop(rank int, status Status, reason string) {
	c.report.Ranks[rank].Status, c.report.Ranks[rank].Reason = status, reason
	if rank != 0 {
		stopRank(c.worker.job, rank)
	}
}

// StopRanks tells every other rank to leave, at which its Serve returns nil.
func StopRanks(job Job) {
	var all sync.WaitGroup
	for rank := 1; rank < job.Size(); rank++ {
		if job.Host(rank) != "" {
			all.Go(func() { stopRank(job, rank) })
		}
	}
	all.Wait()
}

func stopRank(job Job, rank int) {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	if ep, err := job.Endpoint(ctx, rank); err == nil {
		_ = sendRecord(ctx, ep, command{Version: recordVersion, Step: leave}) // A rank that misses this ends by itself.
	}
}
