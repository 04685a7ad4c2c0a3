package weft

import (
	"errors"
	"fmt"
	"io"

	"github.com/weftcomm/weft/internal/diag/errs"
)

// Done returns a channel that is closed when nothing more can come from the peer: this side has
// closed or aborted, the peer has closed and handed over all that it sent, or the peer is lost.
// No call has to be waiting for that. In the last two cases, messages and stream bytes that
// have arrived can still be received, and the endpoint is kept until Close or Abort.
func (ep *Endpoint) Done() <-chan struct{} { return ep.done }

// Err is nil until Done is closed. From then on it returns one error, which names the peer and
// matches net.ErrClosed, io.EOF or ErrPeerLost, whichever came first. It never waits.
func (ep *Endpoint) Err() error {
	select {
	case <-ep.done:
		reportLoss(ep, ep.err)
		return ep.err
	default:
		return nil
	}
}

// onOver is the connection's OnOver, and so runs under the lock.
func (ep *Endpoint) onOver(why error) {
	if errors.Is(why, io.EOF) && !errors.Is(why, ErrPeerLost) {
		why = fmt.Errorf("the peer has closed it: %w", why)
	}
	ep.logDeparture(why)
	ep.err = errs.Wrap("weft: endpoint to "+ep.String(), why)
	close(ep.done)
}
