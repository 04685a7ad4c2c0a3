package control

import (
	"fmt"
	"slices"
)

// A suspicion lists the ranks that have named one rank as a suspect, to which the coordinator has sent a ping.
// A pong shows that the suspect outlived a lost connection only if the ping was sent after that loss. So the
// ranks in beforePing are cleared by the pong, and those in sincePing need another ping.
type suspicion struct {
	beforePing, sincePing []int
}

// suspect handles the news from one rank that it has lost its connection to another.
func (co *Coordinator) suspect(from, rank int) {
	m := &co.members[rank]
	switch {
	case co.report != nil || m.presence == lost: // The failure report serves as the reply.
	case m.presence != present:
		co.clear(from, rank)
	case len(m.suspicion.beforePing) == 0:
		m.suspicion.beforePing = []int{from}
		m.offer(record{Kind: kindPing}, maxReplies+1)
	case !slices.Contains(m.suspicion.sincePing, from):
		m.suspicion.sincePing = append(m.suspicion.sincePing, from)
	}
	if from == 0 {
		co.shareProvisional()
	}
}

// shareProvisional tells all ranks whom rank 0 suspects, if anyone. They need to know in advance, because the
// coordinator ends if rank 0 exits.
func (co *Coordinator) shareProvisional() {
	if co.report != nil {
		return
	}
	provisional := co.rootCause(0, record{})
	provisional.Kind = kindProvisional
	for rank := range co.members {
		co.members[rank].offer(provisional, maxReplies)
	}
}

// clearSuspicion handles a sign that a rank has not been lost: it has answered the ping, or has left in order.
func (co *Coordinator) clearSuspicion(rank int) {
	earlier := co.members[rank].suspicion
	co.members[rank].suspicion = suspicion{}
	for _, from := range earlier.beforePing {
		co.clear(from, rank)
	}
	for i, from := range earlier.sincePing {
		if i == 0 || co.members[rank].presence != present {
			co.suspect(from, rank)
			continue
		}
		// The ping that the first iteration has sent also covers the other ranks.
		s := &co.members[rank].suspicion
		s.beforePing = append(s.beforePing, from)
	}
	if slices.Contains(earlier.beforePing, 0) {
		co.shareProvisional()
	}
}

// clear replies to a rank's request about a suspect, or about its own closing, that the job has not failed.
func (co *Coordinator) clear(to, rank int) {
	co.members[to].offer(record{Kind: kindCleared, Rank: rank}, maxReplies)
}

// rootCause returns the failure report to use for a rank that has failed or left. That is the given one,
// unless the rank had named a suspect that has not answered since. Such a suspect failed first: its host is
// silent, or its control connection is about to end.
func (co *Coordinator) rootCause(rank int, report record) record {
	for suspect, m := range co.members {
		if slices.Contains(m.suspicion.beforePing, rank) || slices.Contains(m.suspicion.sincePing, rank) {
			return lostBefore(suspect, rank, co.name)
		}
	}
	return report
}

// lostBefore returns the failure report for a rank that follower had lost before it failed in turn.
func lostBefore(rank, follower int, name func(int) string) record {
	why := fmt.Sprintf("%s was lost: it does not answer, and rank %d lost its endpoint to it", name(rank), follower)
	return record{Kind: kindReport, Ranks: []int{rank}, Cause: causeLost, Why: why}
}
