package mesh

import (
	"cmp"
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// This file has a rank's side of the step flood, in which several streams run at once: one each way on a link, or
// many into one rank. The receiver lets them all begin together, and times them with one clock. So the sum of its
// figures is never more than what it really took in.

// floodOrder is what a command for flood asks.
type floodOrder struct {
	Target  *peer  `json:"target,omitempty"`  // The rank sends a stream to this one.
	Sources []peer `json:"sources,omitempty"` // It receives one from each of these.

	// The stream lasts for Duration. Rate is the messages a second that it is expected to reach, or 0 for one message.
	Duration time.Duration `json:"duration"`
	Rate     float64       `json:"rate"`
}

// inflow is a stream that a rank has received in a flood.
type inflow struct {
	Bandwidth float64 `json:"bandwidth"`
	End       *end    `json:"end"`
}

// flood runs the streams of an order, and fills in the reply.
func (w *worker) flood(ctx context.Context, cmd command, r *reply) error {
	f, err := w.newFlood(ctx, cmd)
	if err != nil {
		return err
	}
	defer f.reclaim()
	if err := f.getReady(ctx); err != nil {
		return err
	}
	took, err := f.run(ctx, cmd.Flood)
	if err == nil {
		err = f.finish(ctx)
	}
	for i, x := range f.sources {
		mebibytes := float64(f.counts[i]) * float64(w.plan.BandwidthSize) / (1 << 20)
		err = cmp.Or(x.wrong, err)
		if err == nil {
			r.Inflows = append(r.Inflows, inflow{mebibytes / took.Seconds(), w.describeEnd(x.ep, x.before)})
		}
	}
	if f.target != nil {
		r.End = w.describeEnd(f.target.ep, f.target.before)
	}
	return err
}

// flooding is the state of a flood at one rank.
type flooding struct {
	target  *exchange
	sources []*exchange
	counts  []int // This has the messages that have come from each source.
}

func (w *worker) newFlood(ctx context.Context, cmd command) (*flooding, error) {
	f := &flooding{counts: make([]int, len(cmd.Flood.Sources))}
	for i, source := range cmd.Flood.Sources {
		x, err := w.exchangeWith(ctx, cmd, source)
		if err != nil {
			return nil, err
		}
		x.inbox = &w.inboxes[i]
		f.sources = append(f.sources, x)
	}
	var err error
	if cmd.Flood.Target != nil {
		f.target, err = w.exchangeWith(ctx, cmd, *cmd.Flood.Target)
	}
	return f, err
}

// getReady returns when this rank's buffers are ready, and so are those of its sources.
func (f *flooding) getReady(ctx context.Context) error {
	for _, x := range f.sources {
		if err := x.postWindow(); err != nil {
			return err
		}
	}
	if x := f.target; x != nil {
		if err := x.fill(x.out[:]); err != nil {
			return err
		}
		if err := x.signal(ctx, tagAgain); err != nil {
			return err
		}
	}
	for _, x := range f.sources {
		if err := x.await(ctx, tagAgain); err != nil {
			return err
		}
	}
	return nil
}

// run returns the time from when the sources could begin until the last has ended.
func (f *flooding) run(ctx context.Context, order *floodOrder) (time.Duration, error) {
	streams, ctx := errgroup.WithContext(ctx)
	began, times := time.Now(), make([]time.Duration, len(f.sources))
	for i, x := range f.sources {
		streams.Go(func() (err error) {
			if err = x.signal(ctx, tagReady); err == nil {
				f.counts[i], err = x.drain(ctx)
			}
			times[i] = time.Since(began)
			return err
		})
	}
	if x := f.target; x != nil {
		streams.Go(func() error {
			if err := x.await(ctx, tagReady); err != nil {
				return err
			}
			depth, most := bounds(order.Rate, order.Duration)
			return x.send(ctx, depth, most, order.Duration)
		})
	}
	err := streams.Wait()
	return slices.Max(append(times, 0)), err
}

// finish checks the data, once no clock is running that the checks could slow.
func (f *flooding) finish(ctx context.Context) error {
	for _, x := range f.sources {
		if err := x.signal(ctx, tagAck); err != nil {
			return err
		}
	}
	if f.target != nil {
		if err := f.target.await(ctx, tagAck); err != nil {
			return err
		}
	}
	for i, x := range f.sources {
		x.verifyStream(f.counts[i])
	}
	return nil
}

func (f *flooding) reclaim() {
	for _, x := range f.sources {
		reclaim(&x.receives)
	}
	if f.target != nil {
		reclaim(&f.target.sends)
	}
}
