package doctor

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/jsonmsg"
)

// examineRank runs one rank's checks, and passes their records to tell. Every rank checks its own process and
// devices. Of the ranks that share a host, their GPUs and their settings, only one runs the trials, so that a
// host with many ranks is not swamped.
func examineRank(ctx context.Context, o Options, localRank int, tell func(record) answer) {
	report := func(f Finding) { tell(record{Version: recordVersion, Finding: &f}) }
	if h := inspect(ctx, o, report); h != nil {
		list := h.properties(localRank)
		list.addOfRank(sameDriver, "weft", o.Version)
		for _, p := range list {
			tell(record{Version: recordVersion, Property: new(p.printable())})
		}
		if tell(record{Version: recordVersion, Setup: new(h.setup())}).Try {
			h.runTrials(ctx, o, report)
		}
	}
	if ctx.Err() == nil {
		tell(record{Version: recordVersion, Done: true})
	}
}

// setup names what decides the outcome of the trials, besides the host.
func (h *host) setup() string {
	var settings properties
	h.addSettings(&settings, 0)
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, settings, h.gpus)))
}

// ErrLostContact means that rank 0 has stopped answering, and may be going on without this rank.
var ErrLostContact = errors.New("lost touch with rank 0")

const (
	// crashWindow is shorter than the time after which a node gives up on a silent host. So if rank 0 is lost
	// within it of its last answer, its process has ended.
	crashWindow = 3 * time.Second

	maxHeartbeatPeriod = time.Second
)

// reporter is a rank's connection to rank 0.
type reporter struct {
	job  Job
	fail context.CancelCauseFunc

	mu       sync.Mutex // It is held for a record and its answer.
	timeout  time.Duration
	answered time.Time
	done     bool // Rank 0 has answered the last record, and takes no more.
}

// Serve is the part of every rank but 0. It runs this rank's checks with rank 0's timeout, and sends their outcome
// there. A check that fails is no error here.
func Serve(ctx context.Context, job Job, o Options) error {
	checking, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	r := &reporter{job: job, fail: fail, timeout: o.Timeout, answered: time.Now()}
	tell := func(rec record) answer { return r.tell(checking, rec) }
	o.Timeout = tell(record{Version: recordVersion}).Timeout
	if checking.Err() != nil {
		return context.Cause(checking)
	}

	// A step may take longer than rank 0 waits for a record.
	var heartbeat sync.WaitGroup
	heartbeat.Go(func() {
		for {
			select {
			case <-checking.Done():
				return
			case <-time.After(min(o.Timeout/4, maxHeartbeatPeriod)):
				tell(record{Version: recordVersion})
			}
		}
	})
	examineRank(checking, o, job.LocalRank(), tell)
	err := context.Cause(checking)
	fail(nil)
	heartbeat.Wait()
	return err
}

// tell sends a record, and returns the answer. If there is none, it ends the checks with the reason.
func (r *reporter) tell(ctx context.Context, rec record) answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.done {
		return answer{}
	}
	a, err := r.exchange(ctx, rec)
	switch {
	case err == nil:
		r.timeout, r.answered, r.done = a.Timeout, time.Now(), rec.Done
	case errors.Is(err, context.DeadlineExceeded) || time.Since(r.answered) > crashWindow:
		r.fail(fmt.Errorf("%w: %w", ErrLostContact, err))
	default:
		r.fail(fmt.Errorf("rank 0 failed: %w", err))
	}
	return a
}

func (r *reporter) exchange(ctx context.Context, rec record) (a answer, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*r.timeout)
	defer cancel()
	ep, err := r.job.Endpoint(ctx, 0)
	if err != nil {
		return a, err
	}
	if err := jsonmsg.Send(ctx, ep, tagRecord, rec); err != nil {
		return a, err
	}
	const maxAnswer = 256
	if _, err := jsonmsg.Recv(ctx, ep, weft.Match{Tag: tagRecord}, make([]byte, maxAnswer), &a); err != nil {
		return answer{}, err
	}
	return a, CheckTimeout(a.Timeout)
}
