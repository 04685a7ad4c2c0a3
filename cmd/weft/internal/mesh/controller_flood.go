package mesh

import (
	"context"
	"slices"
	"time"
)

// incast measures pairs that have one receiver, and are connected, all at once.
func (c *controller) incast(ctx context.Context, pairs []edge) map[edge]*outcome {
	outcomes := map[edge]*outcome{}
	for _, e := range pairs {
		outcomes[e] = new(outcome)
	}
	c.flood(ctx, [][]edge{pairs}, outcomes)
	return outcomes
}

// flood runs the streams of all the sets at once. A rank is in one set, and sends at most one stream. A set gets
// figures only if all of its streams succeed. The passes are those of a single stream, and the last is timed.
func (c *controller) flood(ctx context.Context, sets [][]edge, outcomes map[edge]*outcome) {
	rates := map[edge]float64{}
	var replies []*reply
	for _, d := range c.plan.passes() {
		commands := map[int]command{}
		for _, set := range sets {
			c.orderFlood(commands, set, d, rates[set[0]])
		}
		if len(commands) == 0 {
			return
		}
		replies = c.step(ctx, flood, commands)
		sets = slices.DeleteFunc(sets, func(set []edge) bool { return !c.floodSucceeded(set, replies, outcomes) })
		// Each stream of a set may expect the mean, so that one which begins slowly is not held to that.
		for _, set := range sets {
			sum := 0.0
			for i := range set {
				sum += c.inflow(set, i, replies).Bandwidth
			}
			rates[set[0]] = sum / float64(len(set)) * (1 << 20) / float64(c.plan.BandwidthSize)
		}
	}
	for _, set := range sets {
		for i, e := range set {
			in, o := c.inflow(set, i, replies), outcomes[e]
			o.bandwidth, o.ends = &in.Bandwidth, c.intern(replies[c.report.rank(e.from)].End, in.End)
		}
	}
}

// orderFlood adds the commands for a set of streams.
func (c *controller) orderFlood(commands map[int]command, set []edge, d time.Duration, rate float64) {
	orderFor := func(m member) *floodOrder {
		if commands[m.Rank].Flood == nil {
			commands[m.Rank] = command{Step: flood, Port: m.Port, Flood: &floodOrder{Duration: d, Rate: rate}}
		}
		return commands[m.Rank].Flood
	}
	for _, e := range set {
		from, to := c.report.members[e.from], c.report.members[e.to]
		orderFor(from).Target = &to.peer
		orderFor(to).Sources = append(orderFor(to).Sources, from.peer)
	}
}

// inflow returns what the receiver has said of a set's stream i.
func (c *controller) inflow(set []edge, i int, replies []*reply) inflow {
	earlier := 0
	for _, e := range set[:i] {
		if e.to == set[i].to {
			earlier++
		}
	}
	return replies[c.report.rank(set[i].to)].Inflows[earlier]
}

// floodSucceeded reports whether every rank of a set has done its part. If not, it records each stream's failure.
func (c *controller) floodSucceeded(set []edge, replies []*reply, outcomes map[edge]*outcome) bool {
	succeeded := true
	for _, e := range set {
		sender, receiver := replies[c.report.rank(e.from)], replies[c.report.rank(e.to)]
		if sender == nil || receiver == nil {
			succeeded = false
			continue
		}
		if outcomes[e].fail(sender, receiver) {
			// A sender checks no data of its own stream, so any wrong data that it has seen belongs to another.
			outcomes[e].corrupt, succeeded = receiver.Corrupt, false
		}
	}
	return succeeded
}
