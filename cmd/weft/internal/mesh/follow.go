package mesh

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// ErrOutOfTouch means that rank 0 fell silent, and may be going on without this rank.
var ErrOutOfTouch = errors.New("lost touch with rank 0")

// promptly is sooner than a node gives up on a silent host, so a loss within it is a process's end.
const promptly = 3 * time.Second

// Follow does as rank 0 says, until that dismisses the rank. It waits for the first order for
// as long as given, and after that by rank 0's plan. A failed measurement is no error here.
func Follow(ctx context.Context, job Job, wait time.Duration) error {
	b, heard := &bench{job: job}, time.Now()
	defer b.free()
	for {
		o, err := b.obey(ctx, wait, &heard)
		switch {
		case o.Step == leave && err == nil:
			return nil
		case ctx.Err() != nil:
			return perf.ErrInterrupted
		case errors.Is(err, context.DeadlineExceeded):
			return fmt.Errorf("%w: it has said nothing for %v", ErrOutOfTouch, wait.Round(time.Second))
		case err != nil && time.Since(heard) > promptly:
			return fmt.Errorf("%w: %w", ErrOutOfTouch, err)
		case err != nil:
			return fmt.Errorf("rank 0 failed: %w", err)
		}
		// Rank 0 may spend its patience on another rank, and as much again on being slow itself.
		wait = 2 * b.plan.patience(o.Step)
	}
}

// obey waits for one order, notes when it came, carries it out and replies.
func (b *bench) obey(ctx context.Context, wait time.Duration, heard *time.Time) (order, error) {
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	ep, err := b.job.Endpoint(waiting, 0)
	if err != nil {
		return order{}, err
	}
	o, err := hear[order](waiting, ep)
	if err != nil {
		return o, err
	}
	*heard = time.Now()
	err = o.check(b.job.Rank(), b.job.Size())
	if err != nil || o.Step == leave {
		return o, err
	}
	r := b.do(ctx, o)
	if ctx.Err() != nil {
		return o, ctx.Err() // rank 0 is to see a rank that has gone, and not a link that has failed
	}
	replying, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if err = tell(replying, ep, r); err != nil {
		// Rank 0 may have dismissed the rank, and left, while that was busy.
		if last, bad := hear[order](replying, ep); bad == nil && last.Step == leave {
			return last, nil
		}
	}
	return o, err
}
