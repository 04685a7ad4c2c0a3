package mesh

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// window is the most messages of a stream that are under way. Each has a buffer of its own.
const window = 4

// bench is one rank's means of measuring. It carries out orders, one at a time.
type bench struct {
	job   Job
	plan  Plan
	ready bool // its buffers are allocated
	watch perf.Stopwatch

	ping, pong perf.Payload // what a ping-pong sends, and what it receives
	out, in    [window]perf.Payload
	allocated  []perf.Payload
	requests   [window]weft.Request
}

// do carries out an order that has been checked, within the plan's limit for it.
func (b *bench) do(ctx context.Context, o order) reply {
	if o.Step == prepare {
		b.plan = *o.Plan
	}
	ctx, cancel := context.WithTimeout(ctx, b.plan.limit(o.Step))
	defer cancel()
	r := reply{Serial: o.Serial}
	var err error
	switch o.Step {
	case prepare:
		r.CPUs = runtime.GOMAXPROCS(0)
		r.GPU, err = b.prepare(o.Local)
	case connect, latency, bandwidth:
		err = b.meet(ctx, o, &r)
	default:
	}
	r.Corrupt = errors.Is(err, errCorrupt)
	if !r.Corrupt && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%s did not finish in %v", map[step]string{
			connect: "connecting", latency: "the ping-pong", bandwidth: "the stream",
		}[o.Step], b.plan.limit(o.Step).Round(100*time.Millisecond))
	}
	if err != nil {
		r.Failure = inWords(err)
	}
	return r
}

// meet carries out this side of a step on a link.
func (b *bench) meet(ctx context.Context, o order, r *reply) error {
	if !b.ready {
		return errors.New("the rank has no buffers")
	}
	ep, err := b.job.Endpoint(ctx, o.Peer)
	if err != nil {
		return err
	}
	x := &exchange{bench: b, ep: ep, serial: o.Serial}
	switch {
	case o.Step == connect:
		r.Transport, err = ep.Path().Transport, x.greet(ctx)
	case o.Step == latency && o.Leads:
		r.Latency, err = x.timePings(ctx)
	case o.Step == latency:
		err = x.follow(ctx, x.answerPings)
	case o.Leads:
		r.Bandwidth, err = x.timeStream(ctx)
	default:
		err = x.follow(ctx, x.sink)
	}
	return err
}

// prepare allocates the buffers. The ranks of a host take the GPUs that they can see in turn.
func (b *bench) prepare(local int) (gpu *GPU, err error) {
	b.free()
	send, recv, err := b.plan.memory()
	if err != nil {
		return nil, err
	}
	need := 2 * (window*b.plan.BandwidthSize + b.plan.LatencySize)
	if have := sys.Memory(); have != 0 && uint64(need*(local+1)) > have {
		return nil, fmt.Errorf("each rank's buffers need %d MiB, and its host has %d MiB for them all", need>>20, have>>20)
	}
	ordinal := 0
	if b.plan.NeedsGPU() {
		all, err := libcuda.List()
		if err != nil {
			return nil, err
		} else if len(all) == 0 {
			return nil, errors.New("libcuda finds no GPU")
		}
		ordinal = local % len(all)
		gpu = &GPU{Index: ordinal, Name: all[ordinal].Name, Address: all[ordinal].Address}
	}
	alloc := func(kind perf.Memory, size int) (p perf.Payload) {
		if err == nil {
			p, err = perf.NewPayload(kind, ordinal, size)
			if err == nil {
				b.allocated = append(b.allocated, p)
			}
		}
		return p
	}
	b.ping, b.pong = alloc(send, b.plan.LatencySize), alloc(recv, b.plan.LatencySize)
	for i := range window {
		b.out[i], b.in[i] = alloc(send, b.plan.BandwidthSize), alloc(recv, b.plan.BandwidthSize)
	}
	b.watch, b.ready = perf.NewStopwatch(), err == nil
	return gpu, err
}

func (b *bench) free() {
	for _, p := range b.allocated {
		_ = p.Free() // the figures are taken, and the process is about to end
	}
	b.allocated, b.ready = nil, false
}
