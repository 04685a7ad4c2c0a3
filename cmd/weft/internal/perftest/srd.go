package perftest

import (
	"fmt"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file has what is particular to SRD, the reliable datagram of EFA devices.

// largestOverSRD returns the size of the largest message that the device takes for the test's verb.
func (p *port) largestOverSRD(s *Settings) (int, error) {
	efa, err := p.EFA()
	switch {
	case err != nil:
		return 0, fmt.Errorf("-c SRD: %w", err)
	case s.Verb == Send:
		return int(p.MaxMessage), nil
	case s.Verb == Read && !efa.Reads, s.Verb == Write && !efa.Writes:
		return 0, fmt.Errorf("%s has no RDMA %vs; every EFA device runs the send programs", p.Name, s.Verb)
	}
	return efa.MaxRDMA, nil
}

// usesBuilder reports whether the work requests must be posted through the ibv_wr_ functions.
func (s *Settings) usesBuilder() bool { return s.Service == ibverbs.SRD && s.Verb != Send }

// postByBuilder is post for a group that usesBuilder.
func (g *qpGroup) postByBuilder(index, lists int) error {
	q := g.qps[index]
	g.nextPosts(index, lists)
	b := ibverbs.Builder{QP: q.QP, AH: q.ah, PeerQP: q.peer.QP, QueueKey: q.queueKey}
	for i := len(q.sends) - lists*g.PostList; i < len(q.sends); i += g.PostList {
		if err := b.Post(&q.sends[i].SendWR); err != nil {
			return err
		}
	}
	return nil
}
