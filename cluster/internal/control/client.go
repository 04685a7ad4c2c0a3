package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/topology"
)

// decisionTimeout is how long a rank that has sent a call error waits for the failure report. If it then makes
// its own, delivering that takes up to deliveryTimeout more.
const decisionTimeout = pollTimeout + deliveryTimeout + time.Second

// leaveTimeout is how long a rank waits for the coordinator to take its last record.
const leaveTimeout = time.Second

// A Client is one rank's part in the control plane. It has the control connection to the coordinator, and what
// the rank knows of the job: the address table, the count of collective calls, and whether the job has failed.
// It also owns the rank's connections to its peers, because it must tell the others why before those end.
type Client struct {
	Program  *peer.Set // The connections for the program.
	Internal *peer.Set // The connections for collective calls, symmetric regions and the relay.
	relay    *relay

	coordinator *Coordinator // Nil except at rank 0.
	node        peer.Node    // The node of conn.

	conn    peer.Conn
	rank    int
	size    int
	writing sync.Mutex

	// job is the job's random id. It, table and local are set before joined is closed.
	job    string
	table  table
	local  record // Its Rank and Size count the ranks on this host.
	joined chan struct{}

	// health is cancelled with an *Error when the job fails, or with net.ErrClosed when this rank closes.
	health context.Context
	fail   context.CancelCauseFunc

	// callCtx ends with health, or when interrupt is called to make the collective call under way fail.
	callCtx   context.Context
	interrupt context.CancelFunc

	reported chan struct{} // Closed when the failure report has arrived, or rank 0 is lost.
	ended    chan struct{} // Closed when the reader has returned.

	heard  atomic.Bool // The coordinator has sent at least one record.
	inside atomic.Bool // This rank is inside a collective call.

	// unanswered is set when a request times out, and cleared when the coordinator next sends anything.
	unanswered atomic.Bool

	mu         sync.Mutex
	entered    uint64                // How many collective calls this rank has entered.
	call       Call                  // The latest of those calls.
	lastRecord *record               // The coordinator's last record, if rank 0 closed before any failure.
	cleared    map[int]chan struct{} // By suspect, a channel that is closed when the coordinator clears it.
}

// newClient sends hello on a new control connection, and begins to read that.
func (jn *joiner) newClient(c peer.Conn, hello record) *Client {
	ctl := &Client{
		coordinator: jn.Coordinator, node: jn.controlNode, conn: c,
		rank: hello.Rank, size: hello.Size, cleared: map[int]chan struct{}{},
		joined: make(chan struct{}), reported: make(chan struct{}), ended: make(chan struct{}),
	}
	ctl.health, ctl.fail = context.WithCancelCause(context.Background())
	ctl.callCtx, ctl.interrupt = context.WithCancel(ctl.health)
	ctl.send(hello)
	go ctl.read()
	return ctl
}

// send writes a record. It ignores errors, because read meets them too. A rank writes so little that the write
// does not block.
func (ctl *Client) send(r record) {
	ctl.writing.Lock()
	defer ctl.writing.Unlock()
	_, _ = ctl.conn.Write(r.encode())
}

// status returns a record of the given kind that says how far this rank has come in its collective calls.
func (ctl *Client) status(kind string) record {
	ctl.mu.Lock()
	defer ctl.mu.Unlock()
	return record{Kind: kind, Entered: ctl.entered, Call: ctl.call, Inside: ctl.inside.Load()}
}

// read handles the coordinator's records until the connection ends. It runs on its own goroutine.
func (ctl *Client) read() {
	defer close(ctl.ended)
	// If rank 0 is lost after it has named a suspect, this report blames the suspect in its place.
	var provisional record
	for {
		r, err := readRecord(ctl.conn, maxFromCoordinator)
		if err == nil {
			ctl.heard.Store(true)
			ctl.unanswered.Store(false)
		}
		if err == nil && !closed(ctl.joined) {
			err = ctl.prepare(r)
		}
		switch {
		case err != nil && len(provisional.Ranks) > 0:
			ctl.applyReport(provisional)
			return
		case err != nil:
			ctl.applyReport(record{Ranks: []int{0}, Cause: causeLost, Why: lossOf(ctl.Name(0), err)})
			return
		case r.Kind == kindPoll:
			ctl.send(ctl.status(kindStatus))
		case r.Kind == kindPing:
			ctl.send(record{Kind: kindPong})
		case r.Kind == kindCleared:
			ctl.clear(r.Rank)
		case r.Kind == kindProvisional:
			provisional = r
		case r.Kind == kindReport:
			ctl.applyReport(r)
		case r.Kind == kindLeave:
			ctl.mu.Lock()
			defer ctl.mu.Unlock()
			if !closed(ctl.reported) {
				ctl.lastRecord = &r
			}
			ctl.checkLastRecord()
			return
		}
	}
}

// prepare handles the records with which the job begins, and ignores others.
func (ctl *Client) prepare(r record) (err error) {
	switch r.Kind {
	case kindLocal:
		if r.Rank < 0 || r.Rank >= r.Size || r.Size > ctl.size {
			return fmt.Errorf("it calls this rank %d of %d on its host, in a job of %d", r.Rank, r.Size, ctl.size)
		}
		ctl.local = r
		// This record is sent before any peer gets the table, and so can connect. A rank that is alone
		// may share its machine with other jobs or containers, and all would take the same RDMA cards.
		if r.Size > 1 {
			topology.SetLocalRank(r.Rank)
		}
	case kindTable:
		ctl.table, err = unpackTable(r.Table, ctl.size)
		if err == nil {
			ctl.job = r.Job
			close(ctl.joined)
		}
	}
	return err
}

// applyReport fails the job with a failure report that every rank gets on its control connection. The caller
// is the reader, or holds mu after the reader has stored the coordinator's last record.
func (ctl *Client) applyReport(report record) {
	report.Ranks = inJob(report.Ranks, ctl.size)
	ctl.fail(report.asError())
	if !closed(ctl.reported) {
		close(ctl.reported)
	}
}

// request sends a record about some ranks. It waits until the coordinator has cleared them all or sent the
// failure report, or until the connection or ctx has ended.
//
// A request about suspects does not wait if the last one is still unanswered, because a rank that has lost
// many peers would otherwise time out once for each. The announcement of Close always waits: the last request
// may be unanswered only because its suspect is silent.
func (ctl *Client) request(ctx context.Context, r record, about ...int) {
	var replies []chan struct{}
	ctl.mu.Lock()
	for _, rank := range about {
		if ctl.cleared[rank] == nil {
			ctl.cleared[rank] = make(chan struct{})
		}
		replies = append(replies, ctl.cleared[rank])
	}
	ctl.mu.Unlock()
	ctl.send(r)
	if r.Kind == kindSuspect && ctl.unanswered.Load() {
		return
	}
	for _, reply := range replies {
		select {
		case <-reply:
		case <-ctl.reported:
		case <-ctl.ended:
		case <-ctx.Done():
			ctl.unanswered.Store(true)
		}
	}
}

// suspect tells the coordinator that the connections to these ranks are lost. If rank 0 has closed, it has
// the relay tell the other ranks instead, unless that is nil. It returns within replyTimeout.
func (ctl *Client) suspect(others *relay, ranks ...int) {
	if len(ranks) == 0 || ctl.health.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctl.health, replyTimeout)
	defer cancel()
	ranks = ranks[:min(len(ranks), maxSuspects)]
	ctl.request(ctx, record{Kind: kindSuspect, Ranks: ranks}, ranks...)
	if others != nil && ctl.withoutCoordinator() {
		others.suspect(ctx, ranks)
	}
}

// clear wakes the requests that wait for a reply about rank.
func (ctl *Client) clear(rank int) {
	ctl.mu.Lock()
	defer ctl.mu.Unlock()
	reply := ctl.cleared[rank]
	if reply != nil {
		close(reply)
		delete(ctl.cleared, rank)
	}
}

// withoutCoordinator reports whether rank 0 has closed before the job had a failure report.
func (ctl *Client) withoutCoordinator() bool {
	ctl.mu.Lock()
	defer ctl.mu.Unlock()
	return ctl.lastRecord != nil
}

// Name gives a rank and its host for an error. Until joined is closed, only the reader may call it.
func (ctl *Client) Name(rank int) string { return NameRanks([]int{rank}, ctl.table.host) }

// Host returns the name of a rank's host. It is empty if the job has no such rank.
func (ctl *Client) Host(rank int) string { return ctl.table.host(rank) }

// Local returns this rank's number among those on its host, and how many they are.
func (ctl *Client) Local() (rank, size int) { return ctl.local.Rank, ctl.local.Size }

// checkLastRecord fails the job if rank 0 has closed and this rank needs it: this rank has no table yet, or
// has entered a collective call that can no longer end. The caller holds mu.
func (ctl *Client) checkLastRecord() {
	if ctl.lastRecord != nil && (ctl.entered > ctl.lastRecord.Entered || ctl.table.starts == nil) {
		ctl.applyReport(*ctl.lastRecord)
	}
}

// Failure returns why the job has failed, or nil. ctxErr is the error of the caller's context, if any.
func (ctl *Client) Failure(ctxErr error) error {
	if ctl.health.Err() == nil {
		return nil
	}
	if e, ok := errors.AsType[*Error](context.Cause(ctl.health)); ok {
		return e.With(ctxErr)
	}
	return net.ErrClosed
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
