package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/diag/errs"
)

// One failure causes others: a rank that sees an error aborts or exits, and its peers lose it too.
// The coordinator reads each control connection independently, so the order in which they end does not show
// which rank failed first. Instead, a rank makes the cause known before it shows its program an error, and
// before it ends a connection:
//
//   - If a collective call fails, the rank sends a call error and waits for the failure report.
//   - If a connection is lost, the rank names the peer as a suspect, and waits for the failure report or to
//     hear that the peer is alive. A program may abort an endpoint, so a suspect alone does not fail the job.
//   - If the rank is about to close, it announces that first.
//
// When no coordinator answers, the ranks tell each other through the relay.

// maxSuspects is the most suspects that one record names.
const maxSuspects = 8

// Suspect reports that the connections to these ranks are lost. It returns within replyTimeout.
func (ctl *Client) Suspect(ranks ...int) { ctl.suspect(ctl.relay, ranks...) }

// handleLoss is the peer.Config.OnLoss of both nodes.
func (ctl *Client) handleLoss(rank int, use peer.Purpose) {
	if use == peer.ForProgram {
		ctl.Suspect(rank)
		return
	}
	ctl.suspect(nil, rank) // The relay cannot be used, since it dials from the node that is locked during this call.
}

// suspectLostPeers names every peer whose connection is lost as a suspect. A rank calls it before it fails or
// leaves, since such a loss may be the reason.
func (ctl *Client) suspectLostPeers() {
	lost := append(ctl.Program.Lost(), ctl.Internal.Lost()...)
	slices.Sort(lost)
	ctl.Suspect(slices.Compact(lost)...)
}

// watchPeriod is how often a rank checks its connections once rank 0 has closed.
const watchPeriod = time.Second / 2

// watchWithoutCoordinator detects a lost rank once rank 0 has closed. Without it, WaitUntil would wait for
// that rank for ever. It checks only the internal node's connections, which no program can abort.
func (ctl *Client) watchWithoutCoordinator() {
	select {
	case <-ctl.ended:
	case <-ctl.health.Done():
	}
	for ctl.withoutCoordinator() {
		select {
		case <-time.After(watchPeriod):
		case <-ctl.health.Done():
			return
		}
		lost := ctl.Internal.Lost()
		if len(lost) > 0 {
			rank := slices.Min(lost)
			why := fmt.Sprintf("%s was lost: its connection to rank %d broke", ctl.Name(rank), ctl.rank)
			ctl.relay.adopt(record{Kind: kindReport, Ranks: []int{rank}, Cause: causeLost, Why: why})
			return
		}
	}
}

// FailCall fails the job because a collective call met the error e, and returns the job's error. If the caller
// has cancelled ctx, this rank is to blame, and FailCall does not wait for the failure report.
func (ctl *Client) FailCall(ctx context.Context, e *Error) error {
	ctxErr := errs.Context(ctx)
	cancelled := ctxErr != nil && errors.Is(ctx.Err(), context.Canceled) // The context's cause has no say in this.
	if cancelled {
		ctl.suspectLostPeers()
	}
	if ctl.health.Err() != nil {
		return ctl.Failure(ctxErr)
	}
	callErr := ctl.status(kindCallError)
	callErr.Ranks, callErr.Cause, callErr.Why = e.Ranks, e.asReport().Cause, e.Text
	switch {
	case cancelled:
		callErr.Ranks, callErr.Cause = nil, ""
	case ctxErr != nil || errors.Is(e, context.Canceled): // The second case comes from Client.interrupt.
		callErr.Cause = causeWaited
	}
	ctl.send(callErr)
	if cancelled {
		ctl.fail(&Error{Ranks: []int{ctl.rank}, Text: e.Text, Causes: e.Causes})
		ctl.Internal.Go(func() { ctl.awaitReport(callErr) })
	} else {
		ctl.awaitReport(callErr)
	}
	return ctl.Failure(ctxErr)
}

// awaitReport returns when a failure report has followed this rank's call error, or this rank closes. If none
// comes within decisionTimeout, it makes the report itself and sends it through the relay.
func (ctl *Client) awaitReport(callErr record) {
	ctx, cancel := context.WithTimeout(ctl.Internal.Context(), decisionTimeout)
	defer cancel()
	select {
	case <-ctl.reported:
	case <-ctl.ended:
	case <-ctl.relay.forwarded:
	case <-ctx.Done():
	}
	if closed(ctl.reported) || ctl.Internal.Context().Err() != nil {
		return
	}
	report := record{Kind: kindReport, Ranks: callErr.Ranks, Cause: callErr.Cause}
	report.Why = gaveUp(ctl.Name(ctl.rank), callErr)
	waited := callErr.Cause == causeWaited
	switch {
	case len(callErr.Ranks) == 0:
		report.Ranks = []int{ctl.rank}
	case waited && !ctl.withoutCoordinator():
		report.Ranks = []int{0}
		report.Why = ctl.Name(0) + " does not answer, and may be stopped; " + report.Why
	case waited:
		ctl.relay.forwardCallError(ctx, callErr)
	}
	ctl.relay.publish(report)
}

// Close leaves the job in order, and hands over what was sent to the peers. Only one call of Close or Abort is
// allowed.
func (ctl *Client) Close() error {
	ctl.announceClose()
	failed := ctl.health.Err() != nil
	ctl.fail(net.ErrClosed)
	done := make(chan error)
	go func() { done <- ctl.Internal.Close() }()
	err := ctl.Program.Close()
	ownErr := <-done
	if !failed {
		err = errors.Join(err, ownErr)
	}
	ctl.leave()
	return err
}

// Abort is like Close, but hands nothing over. The other ranks find this one lost.
func (ctl *Client) Abort() {
	ctl.announceAbort()
	ctl.fail(net.ErrClosed)
	ctl.conn.Abort()
	ctl.Internal.Abort()
	ctl.Program.Abort()
	ctl.leave()
}

// leave sends the rank's last record and closes its control connection. At rank 0, it also waits for the
// coordinator to end.
func (ctl *Client) leave() {
	ctl.send(ctl.status(kindLeave))
	select {
	case <-ctl.ended: // The coordinator has read the record and hung up.
	case <-time.After(leaveTimeout):
		ctl.conn.Abort()
	}
	_ = ctl.node.Close() // The coordinator may have gone first.
	<-ctl.ended
	if ctl.coordinator != nil {
		ctl.coordinator.Wait()
	}
}

// announceClose tells the coordinator that this rank is closing. It must run before Close ends any connection.
func (ctl *Client) announceClose() {
	ctl.suspectLostPeers()
	ctx, cancel := context.WithTimeout(context.Background(), replyTimeout)
	defer cancel()
	ctl.request(ctx, ctl.status(kindClosing), ctl.rank)
}

// announceAbort must run before Abort ends any connection. A coordinator sees the abort as the end of the
// control connection, so the abort itself is announced only once rank 0 has closed.
func (ctl *Client) announceAbort() {
	ctl.suspectLostPeers()
	if !ctl.withoutCoordinator() {
		return
	}
	report := record{Kind: kindReport, Ranks: []int{ctl.rank}, Cause: causeLost}
	report.Why = ctl.Name(ctl.rank) + " was lost: it aborted"
	earlier, failed := errors.AsType[*Error](ctl.Failure(nil))
	if failed {
		report = earlier.asReport()
	}
	ctl.relay.publish(report)
}

// replyTimeout bounds the wait for the coordinator's reply to a request. It is long enough for a failure
// report to reach rank 0, and still lets an endpoint return its error within a second of its peer's death.
const replyTimeout = lossPollTimeout + deliveryTimeout + 100*time.Millisecond
