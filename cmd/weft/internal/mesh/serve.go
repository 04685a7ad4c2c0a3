package mesh

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// ErrLostContact means that rank 0 has stopped sending, and may be going on without this rank.
var ErrLostContact = errors.New("lost touch with rank 0")

// crashWindow is shorter than the time after which a node gives up on a silent host. So if rank 0 is
// lost within it of its last command, its process has ended.
const crashWindow = 3 * time.Second

// Serve runs rank 0's commands until the command to leave. It waits for the first command for wait,
// and for later ones by the timeouts of rank 0's plan. A failed measurement is no error here.
func Serve(ctx context.Context, job Job, wait time.Duration) error {
	w, lastCommand := &worker{job: job}, time.Now()
	defer w.free()
	for {
		cmd, err := w.serveCommand(ctx, wait, &lastCommand)
		switch {
		case cmd.Step == leave && err == nil:
			return nil
		case ctx.Err() != nil:
			return perf.ErrInterrupted
		case errors.Is(err, context.DeadlineExceeded):
			return fmt.Errorf("%w: it has said nothing for %v", ErrLostContact, wait.Round(time.Second))
		case err != nil && time.Since(lastCommand) > crashWindow:
			return fmt.Errorf("%w: %w", ErrLostContact, err)
		case err != nil:
			return fmt.Errorf("rank 0 failed: %w", err)
		}
		// Rank 0 may wait its whole timeout for another rank, and be as slow again itself.
		wait = 2 * w.plan.replyTimeout(cmd.Step)
	}
}

// serveCommand waits for one command, stores the time when it came in lastCommand, runs it and
// replies.
func (w *worker) serveCommand(ctx context.Context, wait time.Duration, lastCommand *time.Time) (command, error) {
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	ep, err := w.job.Endpoint(waiting, 0)
	if err != nil {
		return command{}, err
	}
	cmd, err := recvRecord[command](waiting, ep)
	if err != nil {
		return cmd, err
	}
	*lastCommand = time.Now()
	err = cmd.check(w.job.Rank(), w.job.Size())
	if err != nil || cmd.Step == leave {
		return cmd, err
	}
	r := w.do(ctx, cmd)
	if ctx.Err() != nil {
		return cmd, ctx.Err() // With no reply, rank 0 sees a lost rank, and not a failed link.
	}
	replying, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if err = sendRecord(replying, ep, r); err != nil {
		// Rank 0 may have sent the command to leave, and gone, while this rank was busy.
		if last, bad := recvRecord[command](replying, ep); bad == nil && last.Step == leave {
			return last, nil
		}
	}
	return cmd, err
}
