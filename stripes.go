package weft

import (
	"context"
	"sync"

	"github.com/weftcomm/weft/internal/bulk/stripe"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/wire"
)

// stripeMovers finds the endpoint that a caller of a Listener is a stripe of.
type stripeMovers struct {
	byID sync.Map // Each value is a *stripe.Mover.
}

func (s *stripeMovers) accept(g wire.Stripe, caller *auth.PendingConn) error {
	mover, ok := s.byID.Load(string(g.ID))
	if !ok {
		return stripe.ErrUnknown
	}
	return mover.(*stripe.Mover).Accept(g, caller)
}

// useStripes gives a new endpoint its mover. The endpoint came from l, or was dialled if that is nil.
func (ep *Endpoint) useStripes(plan stripe.Plan, l *Listener) {
	listening := context.Background()
	if l != nil {
		listening = l.life
	}
	mover := stripe.New(listening, plan, &ep.member)
	ep.conn.UseMover(mover)
	ep.path.Stripes, ep.member.FreeMover = plan.Stripes, mover.Close
	if l == nil {
		return
	}
	movers, id := l.movers, string(mover.ID())
	movers.byID.Store(id, mover)
	ep.member.FreeMover = func() {
		movers.byID.Delete(id)
		mover.Close()
	}
}
