package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
	before weft.Stats // These are the endpoint's counts at the start of the step.
	inbox  *inbox     // A stream is received into this.
	serial uint32
	pass   uint64
	wrong  error // Wrong data is reported only at the end, so that the peer is not left waiting.

	sends, receives [window]weft.Request // A request keeps to one node, and a rank may have several.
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
	if err := x.fill(sources); err != nil {
		return err
	}
	return x.await(ctx, tagReady)
}

func (x *exchange) fill(sources []loops.Payload) error {
	for slot, p := range sources {
		if err := p.Fill(x.seed(slot)); err != nil {
			return err
		}
	}
	return nil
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

func (x *exchange) timePings(ctx context.Context) (results.Latency, error) {
	for _, d := range []time.Duration{x.plan.warmup(), x.plan.Duration} {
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
