package control

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
)

// A relay spreads the news of a failure from rank to rank, once rank 0 has closed or while it is stopped. Each
// record travels on a connection of its own, and the receiver acknowledges it with a byte. The relay has no
// part in a job that does not fail.
type relay struct {
	control *Client

	// forwarded is closed when this rank has forwarded a failure report, and has failed with it.
	forwarded chan struct{}

	// shared is closed when this rank has finished forwarding the provisional report.
	shared chan struct{}

	mu          sync.Mutex
	report      *record // The first failure report that this rank has made or received.
	provisional *record // The first provisional report. It replaces any later failure report but a timeout's.
}

// neighbours lists the ranks that may notice this one's end: those that it is connected to, and those that a
// collective call would connect it to. The second kind makes the graph of the whole job connected.
func (r *relay) neighbours() []int {
	self, size := r.control.rank, r.control.size
	ranks := map[int]bool{}
	for distance := 1; distance < size; distance *= 2 {
		ranks[(self+distance)%size] = true
		ranks[(self-distance+size)%size] = true
	}
	for _, rank := range append(r.control.Internal.Connected(), r.control.Program.Connected()...) {
		ranks[rank] = true
	}
	delete(ranks, self)
	return slices.Collect(maps.Keys(ranks))
}

// deliverAll returns when each neighbour has acknowledged a record or is gone, or ctx has ended. It leaves out
// the rank that a provisional report blames.
func (r *relay) deliverAll(ctx context.Context, msg record) {
	var all sync.WaitGroup
	for _, rank := range r.neighbours() {
		if msg.Kind != kindProvisional || rank != msg.Ranks[0] {
			all.Go(func() { r.control.Internal.Deliver(ctx, rank, msg.encode()) })
		}
	}
	all.Wait()
}

// read is the peer.Config.ReadRelay of both nodes.
func (r *relay) read(from int, message io.Reader) (handle func(), err error) {
	msg, err := readRecord(message, maxFromRank)
	return func() { r.handle(from, msg) }, err
}

// handle acts on a record from another rank. It returns within replyTimeout.
func (r *relay) handle(from int, msg record) {
	msg.Ranks = inJob(msg.Ranks, r.control.size)
	switch {
	case len(msg.Ranks) == 0: // A ping needs only the acknowledgement.
	case msg.Kind == kindReport:
		r.adopt(msg)
	case msg.Kind == kindProvisional:
		ctx, cancel := context.WithTimeout(r.control.Internal.Context(), replyTimeout)
		defer cancel()
		r.shareProvisional(ctx, msg)
	case msg.Kind == kindCallError:
		r.handleCallError(from, msg)
	}
}

// suspect pings the suspects. If one does not answer, it sends all ranks a provisional report, which says whom
// to blame if the job now fails. It does not fail the job, since a suspect may have aborted its endpoint and
// then closed.
func (r *relay) suspect(ctx context.Context, ranks []int) {
	r.mu.Lock()
	known := r.provisional != nil
	r.mu.Unlock()
	if !known { // Only the first provisional report counts.
		brief, cancel := context.WithTimeout(ctx, replyTimeout/2)
		defer cancel()
		ping := record{Kind: kindPing}.encode()
		silent := slices.IndexFunc(ranks, func(rank int) bool { return !r.control.Internal.Deliver(brief, rank, ping) })
		if silent < 0 {
			return
		}
		provisional := lostBefore(ranks[silent], r.control.rank, r.control.Name)
		provisional.Kind = kindProvisional
		r.shareProvisional(ctx, provisional)
	}
	// Another goroutine may still be forwarding the report, and the program may exit once this call returns.
	select {
	case <-r.shared:
	case <-ctx.Done():
	}
}

// shareProvisional keeps the first provisional report and forwards it. Each rank forwards it before it
// acknowledges it, so the whole job has it when the first rank's call returns.
func (r *relay) shareProvisional(ctx context.Context, provisional record) {
	r.mu.Lock()
	first := r.provisional == nil
	if first {
		r.provisional = &provisional
	}
	r.mu.Unlock()
	if first {
		r.deliverAll(ctx, provisional)
		close(r.shared)
	}
}

// forwardCallError sends a call error to the rank that this one waited for, which may itself be waiting. If
// that rank acknowledges it, forwardCallError waits for the failure report of the rank at the end of the
// chain.
func (r *relay) forwardCallError(ctx context.Context, callErr record) {
	brief, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	if r.control.Internal.Deliver(brief, callErr.Ranks[0], callErr.encode()) {
		select {
		case <-r.forwarded:
		case <-ctx.Done():
		}
	}
}

// handleCallError handles the call error of a rank that has timed out waiting for this one. If this rank is
// inside a call too, it interrupts that call, which then sends its own call error along the chain.
func (r *relay) handleCallError(from int, callErr record) {
	ctl := r.control
	report := record{Kind: kindReport, Cause: causeWaited}
	now := ctl.status(kindStatus)
	switch {
	case now.Inside:
		ctl.interrupt()
		return
	case now.Entered < callErr.Entered:
		report.Ranks = []int{ctl.rank}
		report.Why = fmt.Sprintf("%s has not entered %s, which rank %d gave up",
			ctl.Name(ctl.rank), callErr.describeCall(), from)
	default:
		report.Ranks = []int{from}
		report.Why = gaveUp(ctl.Name(from), callErr)
	}
	r.adopt(report)
}

// publish calls adopt, and waits until the job has failed or this rank closes.
func (r *relay) publish(report record) {
	r.adopt(report)
	select {
	case <-r.forwarded:
	case <-r.control.Internal.Context().Done():
	}
	r.control.fail(report.asError()) // This has an effect only if the rank is closing.
}

// adopt makes a failure report the job's, unless the relay has one already. This rank's calls fail only once
// its neighbours have the report, since its program may then exit. A stopped rank is told when it runs again.
func (r *relay) adopt(report record) {
	r.mu.Lock()
	if r.provisional != nil && report.Cause != causeWaited {
		report = *r.provisional
		report.Kind = kindReport
	}
	first := r.report == nil
	if first {
		r.report = &report
	}
	r.mu.Unlock()
	if first {
		r.control.Internal.Go(func() { r.spread(report) })
	}
}

// spread forwards the failure report, and fails this rank when all neighbours have it or deliveryTimeout has
// passed.
func (r *relay) spread(report record) {
	r.control.send(report) // A coordinator that was only stopped must arrive at the same report.
	brief, cancel := context.WithTimeout(r.control.Internal.Context(), deliveryTimeout)
	defer cancel()
	context.AfterFunc(brief, func() {
		r.control.fail(report.asError())
		close(r.forwarded)
	})
	r.deliverAll(r.control.Internal.Context(), report)
	cancel()
	<-r.forwarded
	r.control.Internal.AbortCollectives()
}
