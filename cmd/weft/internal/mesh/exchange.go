package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

var errCorrupt = errors.New("wrong data arrived")

// The low bits of an exchange's tags. The follower takes the first two with one receive, so the leader
// alone decides when a pass ends.
const (
	tagData  weft.Tag = iota
	tagEnd            // The pass is over.
	tagAck            // The follower has received all of the pass.
	tagReady          // The follower has its buffers ready.
	tagAgain          // Another pass begins.
	tagDone           // No more passes follow.
	tagBits  = 3
)

// exchange is one rank's side of a step on a link. A step has several passes, of which the last is
// timed. Each pass has data of its own, which is checked after the clock has stopped.
type exchange struct {
	*worker
	ep     *weft.Endpoint
	serial uint32
	pass   uint64
	wrong  error // Wrong data is reported only at the end, so that the peer is not left waiting.
}

func (x *exchange) tag(low weft.Tag) weft.Tag { return weft.Tag(x.serial)<<tagBits | low }

// either matches the tag low, which is even, and the tag after it.
func (x *exchange) either(low weft.Tag) weft.Match { return weft.Match{Tag: x.tag(low), Ignore: 1} }

func (x *exchange) signal(ctx context.Context, low weft.Tag) error {
	return x.ep.Send(ctx, x.tag(low), weft.Buffer{})
}

func (x *exchange) await(ctx context.Context, low weft.Tag) error {
	_, err := x.ep.Recv(ctx, x.tag(low), weft.Buffer{})
	return err
}

// seed returns the seed of the pattern that is sent from a slot in this pass.
func (x *exchange) seed(slot int) uint64 { return uint64(x.serial)<<16 | x.pass<<8 | uint64(slot) }

func (x *exchange) verify(p loops.Payload, slot int) {
	if err := p.Check(x.seed(slot)); err != nil {
		x.wrong = cmp.Or(x.wrong, fmt.Errorf("%w: %w", errCorrupt, err))
	}
}

func (x *exchange) verifyLength(st weft.Status, want int) {
	if st.Len != want {
		x.wrong = cmp.Or(x.wrong, fmt.Errorf("%w: a message has %d bytes, not %d", errCorrupt, st.Len, want))
	}
}

// checkLink shows that both directions carry messages.
func (x *exchange) checkLink(ctx context.Context) error {
	if err := x.signal(ctx, tagReady); err != nil {
		return err
	}
	return x.await(ctx, tagReady)
}

// begin starts the leader's next pass, and returns when the follower is ready for it.
func (x *exchange) begin(ctx context.Context, sources ...loops.Payload) error {
	x.pass++
	if err := x.signal(ctx, tagAgain); err != nil {
		return err
	}
	for slot, p := range sources {
		if err := p.Fill(x.seed(slot)); err != nil {
			return err
		}
	}
	return x.await(ctx, tagReady)
}

// follow calls pass for each pass that the leader begins.
func (x *exchange) follow(ctx context.Context, pass func(context.Context) error) error {
	for {
		st, err := x.ep.RecvMatch(ctx, x.either(tagAgain), weft.Buffer{})
		if err == nil && st.Tag == x.tag(tagAgain) {
			x.pass++
			if err = pass(ctx); err == nil {
				continue
			}
		}
		return cmp.Or(x.wrong, err)
	}
}

func (x *exchange) warmup() time.Duration { return x.plan.Duration / 5 }

func (x *exchange) timePings(ctx context.Context) (results.Latency, error) {
	for _, d := range []time.Duration{x.warmup(), x.plan.Duration} {
		if err := x.sendPings(ctx, d); err != nil {
			return results.Latency{}, cmp.Or(x.wrong, err)
		}
	}
	return x.watch.HalfTrips(), cmp.Or(x.wrong, x.signal(ctx, tagDone))
}

// sendPings makes at least two round trips, since the stopwatch checks the time only from the second
// on.
func (x *exchange) sendPings(ctx context.Context, d time.Duration) error {
	if err := x.begin(ctx, x.ping); err != nil {
		return err
	}
	tag, out, in := x.tag(tagData), x.ping.Buffer(), x.pong.Buffer()
	for x.watch.Begin(0, d); x.watch.More(); {
		if err := x.ep.Send(ctx, tag, out); err != nil {
			return err
		}
		x.watch.Lap()
		st, err := x.ep.Recv(ctx, tag, in)
		if err != nil {
			return err
		}
		x.verifyLength(st, x.plan.LatencySize)
	}
	x.watch.End()
	x.verify(x.pong, window)
	return x.signal(ctx, tagEnd)
}

// answerPings is the follower's side of a ping-pong. Its replies have the seed of a slot past the
// window, so that they differ from the pings.
func (x *exchange) answerPings(ctx context.Context) error {
	err := x.ping.Fill(x.seed(window))
	if err == nil {
		err = x.signal(ctx, tagReady)
	}
	match, out, in := x.either(tagData), x.ping.Buffer(), x.pong.Buffer()
	for err == nil {
		var st weft.Status
		st, err = x.ep.RecvMatch(ctx, match, in)
		if err != nil {
			break
		}
		if st.Tag != match.Tag {
			x.verify(x.pong, 0)
			break
		}
		err = x.ep.Send(ctx, match.Tag, out)
		x.verifyLength(st, x.plan.LatencySize)
	}
	return err
}

// timeStream returns the bandwidth in MiB/s. Whatever is sent must arrive before the step's timeout,
// however slow the link is. So the first pass is one message, and the rate of each pass bounds the
// length of the next.
func (x *exchange) timeStream(ctx context.Context) (float64, error) {
	const headroom = 8
	var perSecond float64
	for _, d := range []time.Duration{0, x.warmup(), x.plan.Duration} {
		expected := perSecond * d.Seconds()
		took, err := x.stream(ctx, min(max(int(expected), 1), window), max(int64(math.Ceil(headroom*expected)), 1), d)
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

// stream keeps depth messages outstanding, and returns the time until the follower had them all.
func (x *exchange) stream(ctx context.Context, depth int, most int64, d time.Duration) (time.Duration, error) {
	if err := x.begin(ctx, x.out[:min(most, window)]...); err != nil {
		return 0, err
	}
	defer x.reclaim()
	x.watch.Begin(most, d)
	for i := 0; x.watch.More(); i++ {
		if i >= depth {
			if _, err := x.requests[(i-depth)%window].Wait(ctx); err != nil {
				return 0, err
			}
		}
		if err := x.ep.StartSend(&x.requests[i%window], x.tag(tagData), x.out[i%window].Buffer()); err != nil {
			return 0, err
		}
		x.watch.Lap()
	}
	err := x.signal(ctx, tagEnd)
	if err == nil {
		err = x.await(ctx, tagAck)
	}
	return x.watch.End(), err
}

// sink keeps a window of receives posted. At the end they hold the last messages of the pass.
func (x *exchange) sink(ctx context.Context) error {
	defer x.reclaim()
	post := func(slot int) error {
		return x.ep.StartRecv(&x.requests[slot], x.either(tagData), x.in[slot].Buffer())
	}
	for slot := range window {
		if err := post(slot); err != nil {
			return err
		}
	}
	if err := x.signal(ctx, tagReady); err != nil {
		return err
	}
	count := 0
	for ; ; count++ {
		st, err := x.requests[count%window].Wait(ctx)
		if err != nil {
			return err
		} else if st.Tag == x.tag(tagEnd) {
			break
		}
		x.verifyLength(st, x.plan.BandwidthSize)
		if err := post(count % window); err != nil {
			return err
		}
	}
	if err := x.signal(ctx, tagAck); err != nil {
		return err
	}
	// The leader's clock runs until it has the ack, so the checks must not take its CPU yet.
	if _, err := x.ep.Probe(ctx, x.either(tagAgain)); err != nil {
		return err
	}
	x.reclaim()
	for slot := range min(count, window) {
		x.verify(x.in[slot], slot)
	}
	return nil
}

// reclaim cancels the outstanding requests and waits for them, which needs no help from the peer.
func (x *exchange) reclaim() {
	for i := range x.requests {
		x.requests[i].Cancel()
		_ = weft.WaitAll(context.Background(), &x.requests[i]) // The pass has its outcome already.
	}
}
