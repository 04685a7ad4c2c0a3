package cluster

import (
	"fmt"
	"slices"
)

// A suspicion lists the ranks that have lost a link to one rank, which the hub has pinged.
// Only the answer to a ping that left after a report shows that the rank outlived the link.
type suspicion struct {
	beforePing, sincePing []int
}

// suspect takes a rank's report that it has lost its link to another.
func (h *hub) suspect(from, rank int) {
	s := &h.seats[rank]
	switch {
	case h.verdict != nil || s.presence == lost: // The verdict is the reply.
	case s.presence != present:
		h.clear(from, rank)
	case len(s.suspicion.beforePing) == 0:
		s.suspicion.beforePing = []int{from}
		s.offer(record{Kind: kindPing}, maxReplies+1)
	case !slices.Contains(s.suspicion.sincePing, from):
		s.suspicion.sincePing = append(s.suspicion.sincePing, from)
	}
	if from == 0 {
		h.shareExcuse()
	}
}

// shareExcuse tells all ranks whom rank 0 suspects, since its exit would take the hub along.
func (h *hub) shareExcuse() {
	if h.verdict != nil {
		return
	}
	excuse := h.excused(0, record{})
	excuse.Kind = kindExcuse
	for rank := range h.seats {
		h.seats[rank].offer(excuse, maxReplies)
	}
}

// acquit follows a sign that a rank has not been lost: its answer to the ping, or its leave.
func (h *hub) acquit(rank int) {
	reports := h.seats[rank].suspicion
	h.seats[rank].suspicion = suspicion{}
	for _, from := range reports.beforePing {
		h.clear(from, rank)
	}
	for i, from := range reports.sincePing {
		if i == 0 || h.seats[rank].presence != present {
			h.suspect(from, rank)
			continue
		}
		// The new ping follows their reports too.
		s := &h.seats[rank].suspicion
		s.beforePing = append(s.beforePing, from)
	}
	if slices.Contains(reports.beforePing, 0) {
		h.shareExcuse()
	}
}

// clear tells a rank that its report on another, or on itself, has not failed the job.
func (h *hub) clear(to, rank int) {
	h.seats[to].offer(record{Kind: kindCleared, Rank: rank}, maxReplies)
}

// excused returns the verdict for a rank that has failed or left. If it had reported a suspect
// that has not answered since, that failed first: its host is silent, or its line is about to end.
func (h *hub) excused(rank int, verdict record) record {
	for suspect, s := range h.seats {
		if slices.Contains(s.suspicion.beforePing, rank) || slices.Contains(s.suspicion.sincePing, rank) {
			return lostBefore(suspect, rank, h.name)
		}
	}
	return verdict
}

// lostBefore is the verdict on a rank that another had lost before it failed in turn.
func lostBefore(rank, follower int, name func(int) string) record {
	why := fmt.Sprintf("%s was lost: it does not answer, and rank %d lost its endpoint to it", name(rank), follower)
	return record{Kind: kindVerdict, Ranks: []int{rank}, Cause: causeLost, Why: why}
}
