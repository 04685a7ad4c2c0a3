package mesh

import (
	"context"
	"math"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
)

// window is the most messages of a stream that are outstanding. Each has a buffer of its own.
const window = 4

// inbox has the buffers that one stream is received into.
type inbox [window]loops.Payload

// bounds returns how many messages a pass may have outstanding, and how many in all. Whatever is sent must arrive
// before the step's timeout, however slow the link is. So the rate of each pass bounds the length of the next.
func bounds(perSecond float64, d time.Duration) (depth int, most int64) {
	const headroom = 8
	expected := perSecond * d.Seconds()
	return min(max(int(expected), 1), window), max(int64(math.Ceil(headroom*expected)), 1)
}

// timeStream returns the bandwidth in MiB/s.
func (x *exchange) timeStream(ctx context.Context) (float64, error) {
	var perSecond float64
	for _, d := range x.plan.passes() {
		took, err := x.stream(ctx, perSecond, d)
		if err != nil {
			return 0, err
		}
		perSecond = float64(x.watch.Count()) / took.Seconds()
		if took > x.plan.Duration+x.plan.Timeout/4 {
			break // There is no time for another pass, and so slow a link needs no warm-up.
		}
	}
	return perSecond * float64(x.plan.BandwidthSize) / (1 << 20), x.signal(ctx, tagDone)
}

// stream runs a pass, and returns the time until the follower had all of its messages.
func (x *exchange) stream(ctx context.Context, perSecond float64, d time.Duration) (time.Duration, error) {
	depth, most := bounds(perSecond, d)
	if err := x.begin(ctx, x.out[:min(most, window)]...); err != nil {
		return 0, err
	}
	defer reclaim(&x.sends)
	err := x.send(ctx, depth, most, d)
	if err == nil {
		err = x.await(ctx, tagAck)
	}
	return x.watch.End(), err
}

// send starts the stopwatch, keeps depth messages outstanding until a bound is reached, and then marks the end.
func (x *exchange) send(ctx context.Context, depth int, most int64, d time.Duration) error {
	x.watch.Begin(most, d)
	for i := 0; x.watch.More(); i++ {
		if i >= depth {
			if _, err := x.sends[(i-depth)%window].Wait(ctx); err != nil {
				return err
			}
		}
		if err := x.ep.StartSend(&x.sends[i%window], x.tag(tagData), x.out[i%window].Buffer()); err != nil {
			return err
		}
		x.watch.Lap()
	}
	return x.signal(ctx, tagEnd)
}

// sink is the follower's side of a pass.
func (x *exchange) sink(ctx context.Context) error {
	defer reclaim(&x.receives)
	if err := x.postWindow(); err != nil {
		return err
	}
	if err := x.signal(ctx, tagReady); err != nil {
		return err
	}
	count, err := x.drain(ctx)
	if err != nil {
		return err
	}
	if err := x.signal(ctx, tagAck); err != nil {
		return err
	}
	// The leader's clock runs until it has the ack, so the checks must not take its CPU yet.
	if _, err := x.ep.Probe(ctx, x.either(tagAgain)); err != nil {
		return err
	}
	x.verifyStream(count)
	return nil
}

func (x *exchange) post(slot int) error {
	return x.ep.StartRecv(&x.receives[slot], x.either(tagData), x.inbox[slot].Buffer())
}

func (x *exchange) postWindow() error {
	for slot := range window {
		if err := x.post(slot); err != nil {
			return err
		}
	}
	return nil
}

// drain keeps a window of receives posted until the end of the pass, and counts its messages.
func (x *exchange) drain(ctx context.Context) (count int, err error) {
	for ; ; count++ {
		st, err := x.receives[count%window].Wait(ctx)
		if err != nil || st.Tag == x.tag(tagEnd) {
			return count, err
		}
		x.verifyLength(st, x.plan.BandwidthSize)
		if err := x.post(count % window); err != nil {
			return count, err
		}
	}
}

// verifyStream checks the last messages of a pass, which the inbox still holds.
func (x *exchange) verifyStream(count int) {
	reclaim(&x.receives)
	for slot := range min(count, window) {
		x.verify(x.inbox[slot], slot)
	}
}

// reclaim cancels the outstanding requests and waits for them, which needs no help from the peer.
func reclaim(requests *[window]weft.Request) {
	for i := range requests {
		requests[i].Cancel()
		_ = weft.WaitAll(context.Background(), &requests[i]) // The pass has its outcome already.
	}
}
