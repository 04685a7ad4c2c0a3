package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft"
)

// Job is a process's part in a job.
type Job struct {
	rank, size int
	launcher   string

	hub     *hub // at rank 0
	control port
	line    *line
	relay   *relay

	program, own *peers
	turn         chan struct{} // full during a collective call
	written      ledger
	closed       atomic.Bool
}

// Rank returns this process's number, from 0 to Size-1.
func (j *Job) Rank() int { return j.rank }

// Size returns how many ranks the job has.
func (j *Job) Size() int { return j.size }

// Launcher says how the rank was learnt: "pmi", "pmix", "torchrun", "environment",
// "config", or "none".
func (j *Job) Launcher() string { return j.launcher }

// Host returns the name that a rank's host gives itself. It is empty if there is no such
// rank, or the job began without it.
func (j *Job) Host(rank int) string { return j.line.table.host(rank) }

// Node returns the node of the endpoints that Endpoint returns, for handlers, regions and
// receives from any rank. The job closes it. A rank may send as soon as its own Join has
// returned, so set handlers and then call Barrier.
func (j *Job) Node() *weft.Node { return j.program.port.node() }

// Endpoint returns the endpoint to another rank, and connects it if neither has done so. The
// other need call nothing. A pair has one endpoint for the life of the job, also if both ask
// at once, and its errors name the rank. It waits for a rank that is only stopped. If it
// cannot connect, the error is a *RankError, and the next call tries again.
func (j *Job) Endpoint(ctx context.Context, rank int) (*weft.Endpoint, error) {
	err := j.checkRank(rank)
	if rank == j.rank {
		err = fmt.Errorf("rank %d is this one", rank)
	}
	if err == nil {
		var l link
		l, err = j.program.connect(ctx, rank, programLane)
		if err == nil {
			return l.endpoint(), nil
		}
		err = j.explainDial(ctx, rank, err)
	}
	return nil, fmt.Errorf("cluster: endpoint: %w", err)
}

// RankOf returns the rank at the other end of ep, as from a weft.Status or a weft.Message.
// It reports false for an endpoint that is not the job's.
func (j *Job) RankOf(ep *weft.Endpoint) (rank int, ok bool) { return j.program.rankOf(ep) }

func (j *Job) checkRank(rank int) error {
	if rank < 0 || rank >= j.size {
		return fmt.Errorf("there is no rank %d in a job of %d", rank, j.size)
	}
	return nil
}

// explain blames a rank that could not be reached. One that has gone may only have followed
// another, so the job's verdict is added.
func (j *Job) explain(rank int, err error) error {
	if j.closed.Load() {
		return net.ErrClosed
	}
	if errors.Is(err, weft.ErrPeerLost) {
		j.suspect(rank)
	}
	e := blame(rank, err)
	if verdict, ok := errors.AsType[*RankError](j.line.failure(nil)); ok {
		e.text += "; the job has failed: " + verdict.text
		if len(verdict.Ranks) == 1 && verdict.Ranks[0] == rank {
			e.causes = append(e.causes, verdict.causes...)
		}
	}
	return e
}

// Close leaves the job. It hands over what was sent, as weft.Node.Close does, and so waits for
// a rank that is stopped, for up to 10 s more than weft.Config.CloseTimeout. It does not wait for
// the others to close, so call Barrier first if they may still use this rank's regions.
// Symmetric regions keep their memory until Symmetric.Close.
//
// A rank that exits without Close is lost, which fails the job.
func (j *Job) Close() error {
	if j.closed.Swap(true) {
		return fmt.Errorf("cluster: close: %w", net.ErrClosed)
	}
	j.warnOfClose()
	failed := j.line.health.Err() != nil
	j.line.fail(net.ErrClosed)
	own := make(chan error)
	go func() { own <- j.own.close() }()
	err := j.program.close()
	if ownErr := <-own; !failed {
		err = errors.Join(err, ownErr)
	}
	hangUp(j.line, j.control, j.hub)
	if err != nil {
		return fmt.Errorf("cluster: close: %w", err)
	}
	return nil
}

// Abort frees what Close would, and hands nothing over. The others find this rank lost, so it
// is the way to leave after an error. If that came from the loss of another rank, they blame that
// one. Telling them can take 2 s if a rank is stopped. After Close it does nothing.
func (j *Job) Abort() {
	if j.closed.Swap(true) {
		return
	}
	j.warnOfAbort()
	j.line.fail(net.ErrClosed)
	j.line.link.Abort()
	j.own.abort()
	j.program.abort()
	hangUp(j.line, j.control, j.hub)
}

// hangUp takes leave of the hub, which ends if it is this rank's.
func hangUp(ln *line, control port, h *hub) {
	ln.send(ln.progress(kindLeave))
	select {
	case <-ln.ended: // the hub has taken note
	case <-time.After(leaveTimeout):
		ln.link.Abort()
	}
	_ = control.Close() // the hub may have gone first
	<-ln.ended
	if h != nil {
		h.await()
	}
}

// explainDial is explain for a connection that could not be made. A rank that dies during the
// handshake can cause almost any error, so every one is reported but the caller's own.
func (j *Job) explainDial(ctx context.Context, rank int, err error) error {
	if ctx.Err() == nil && !j.closed.Load() && !errors.Is(err, weft.ErrPeerLost) {
		j.suspect(rank)
	}
	return j.explain(rank, err)
}
