package perftest

import (
	"fmt"
	"math/rand/v2"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file has what is particular to XRC, whose connections carry requests one way.

// hasInboundQP reports whether each of the -q has a second QP, for the peer's requests. In perftest, every latency
// test has.
func (s *Settings) hasInboundQP() bool {
	return s.Service == ibverbs.XRC && (s.Bidirectional || s.Latency)
}

// describedPairs returns the number of QPs that each end describes to the other.
func (s *Settings) describedPairs() int { return s.Pairs << bit(s.hasInboundQP()) }

// openXRC creates the group's domain and its shared receive queue, which even reads and writes must name.
func (g *qpGroup) openXRC(d *ibverbs.Device) (err error) {
	if g.xrc, err = d.NewXRCDomain(); err != nil {
		return fmt.Errorf("%s has no XRC (-c): %w; the nearest is -c RC, with --use-srq for sends", d.Name, err)
	}
	depth := max(g.receiveDepth(), 1)
	if g.srq, g.srqNumber, err = d.NewXRCSRQ(g.xrc, g.cq, depth); err != nil {
		return fmt.Errorf("making XRC's shared queue for %d receives (-r): %w", depth, err)
	}
	return nil
}

// createInboundQP creates the second QP of QP i. Its description differs only in its number and its PSN.
func (x *session) createInboundQP(i int) error {
	q, p := x.qps[i], x.portOf(i)
	target, err := p.NewXRCTarget(x.groupOf(i).qpShape(p.number, 0))
	if err != nil {
		return x.cannotCreate(i, err)
	}
	q.inbound = &queuePair{QP: target, mine: q.mine}
	q.inbound.mine.QP, q.inbound.mine.PSN = target.Number, rand.Uint32N(1<<24)
	return nil
}
