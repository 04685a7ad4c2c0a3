package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/cluster/internal/peer"
)

// Job is a process's part in a job.
type Job struct {
	rank, size int
	launcher   string

	control  *control.Client
	callLock chan struct{} // Full during a collective call.
	written  writeTracker
	closed   atomic.Bool
}

// Rank returns this process's number, from 0 to Size-1.
func (j *Job) Rank() int { return j.rank }

// Size returns how many ranks the job has.
func (j *Job) Size() int { return j.size }

// LocalRank returns this process's number among the ranks on its host, from 0 to LocalSize-1
// and in the order of their ranks. Use it to choose a GPU. Ranks share a host if they have
// the same host name and kernel, or if the launcher has put the whole job on one host.
func (j *Job) LocalRank() int {
	rank, _ := j.control.Local()
	return rank
}

// LocalSize returns how many of the job's ranks are on this host. It and LocalRank do not
// count the ranks that the job began without.
func (j *Job) LocalSize() int {
	_, size := j.control.Local()
	return size
}

// Launcher says how the rank was learnt: "pmi", "pmix", "torchrun", "environment",
// "config", or "none".
func (j *Job) Launcher() string { return j.launcher }

// Host returns the name that a rank's host gives itself. It is empty if there is no such
// rank, or the job began without it.
func (j *Job) Host(rank int) string { return j.control.Host(rank) }

// Node returns the node of the endpoints that Endpoint returns, for handlers, regions and
// receives from any rank. The job closes it. A rank may send as soon as its own Join has
// returned, so set handlers and then call Barrier.
func (j *Job) Node() *weft.Node { return j.control.Program.Node.Weft() }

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
		var c peer.Conn
		c, err = j.control.Program.Connect(ctx, rank, peer.ForProgram)
		if err == nil {
			return c.Weft(), nil
		}
		err = j.explainDial(ctx, rank, err)
	}
	return nil, failed("endpoint", err)
}

// RankOf returns the rank at the other end of ep, as from a weft.Status or a weft.Message.
// It reports false for an endpoint that is not the job's.
func (j *Job) RankOf(ep *weft.Endpoint) (rank int, ok bool) { return j.control.Program.RankOf(ep) }

func (j *Job) checkRank(rank int) error {
	if rank < 0 || rank >= j.size {
		return fmt.Errorf("there is no rank %d in a job of %d", rank, j.size)
	}
	return nil
}

// explain makes a *RankError for a rank that could not be reached. That rank may have gone only because
// another failed, so the job's failure report is added if there is one.
func (j *Job) explain(rank int, err error) error {
	if j.closed.Load() {
		return net.ErrClosed
	}
	if errors.Is(err, weft.ErrPeerLost) {
		j.control.Suspect(rank)
	}
	e := blame(rank, err)
	if report, ok := errors.AsType[*control.Error](j.control.Failure(nil)); ok {
		e.Text += "; the job has failed: " + report.Text
		if len(report.Ranks) == 1 && report.Ranks[0] == rank {
			e.Causes = append(e.Causes, report.Causes...)
		}
	}
	return rankError(e)
}

// Close leaves the job. It hands over what was sent, as weft.Node.Close does, and so waits for
// a rank that is stopped, for up to 10 s more than weft.Config.CloseTimeout. It does not wait for
// the others to close, so call Barrier first if they may still use this rank's regions.
// Symmetric regions keep their memory until Symmetric.Close.
//
// A rank that exits without Close is lost, which fails the job.
func (j *Job) Close() error {
	if j.closed.Swap(true) {
		return failed("close", net.ErrClosed)
	}
	return failed("close", j.control.Close())
}

// Abort frees what Close would, and hands nothing over. The others find this rank lost, so it
// is the way to leave after an error. If that came from the loss of another rank, they blame that
// one. Telling them can take 2 s if a rank is stopped. After Close it does nothing.
func (j *Job) Abort() {
	if !j.closed.Swap(true) {
		j.control.Abort()
	}
}

// explainDial is explain for a connection that could not be made. A rank that dies during the handshake can
// cause almost any error, so every error makes it a suspect, unless the caller's context has ended or
// either side has reached a limit.
func (j *Job) explainDial(ctx context.Context, rank int, err error) error {
	ownDoing := ctx.Err() != nil || j.closed.Load() || errors.Is(err, weft.ErrLimit)
	if !ownDoing && !errors.Is(err, weft.ErrPeerLost) { // For that error, explain reports the rank.
		j.control.Suspect(rank)
	}
	return j.explain(rank, err)
}
