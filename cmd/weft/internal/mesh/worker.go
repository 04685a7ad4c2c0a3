package mesh

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// window is the most messages of a stream that are outstanding. Each has a buffer of its own.
const window = 4

// worker is the part of each rank that measures. It runs rank 0's commands, one at a time.
type worker struct {
	job   Job
	plan  Plan
	ready bool // Its buffers are allocated.
	watch loops.Stopwatch

	ping, pong loops.Payload // A ping-pong sends from ping, and receives into pong.
	out, in    [window]loops.Payload
	allocated  []loops.Payload
	requests   [window]weft.Request
}

// do runs a command that has been checked, within the plan's timeout for its step.
func (w *worker) do(ctx context.Context, cmd command) reply {
	if cmd.Step == prepare {
		w.plan = *cmd.Plan
	}
	ctx, cancel := context.WithTimeout(ctx, w.plan.stepTimeout(cmd.Step))
	defer cancel()
	r := reply{Serial: cmd.Serial}
	var err error
	switch cmd.Step {
	case prepare:
		r.CPUs = runtime.GOMAXPROCS(0)
		r.GPU, err = w.prepare(cmd.Local)
	case connect, latency, bandwidth:
		err = w.runOnLink(ctx, cmd, &r)
	default:
	}
	r.Corrupt = errors.Is(err, errCorrupt)
	if !r.Corrupt && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%s did not finish in %v", map[step]string{
			connect: "connecting", latency: "the ping-pong", bandwidth: "the stream",
		}[cmd.Step], w.plan.stepTimeout(cmd.Step).Round(100*time.Millisecond))
	}
	if err != nil {
		r.Failure = errorText(err)
	}
	return r
}

// runOnLink runs this rank's side of a step on a link.
func (w *worker) runOnLink(ctx context.Context, cmd command, r *reply) error {
	if !w.ready {
		return errors.New("the rank has no buffers")
	}
	ep, err := w.job.Endpoint(ctx, cmd.Peer)
	if err != nil {
		return err
	}
	x := &exchange{worker: w, ep: ep, serial: cmd.Serial}
	switch {
	case cmd.Step == connect:
		r.Transport, err = ep.Path().Transport, x.checkLink(ctx)
	case cmd.Step == latency && cmd.Leads:
		r.Latency, err = x.timePings(ctx)
	case cmd.Step == latency:
		err = x.follow(ctx, x.answerPings)
	case cmd.Leads:
		r.Bandwidth, err = x.timeStream(ctx)
	default:
		err = x.follow(ctx, x.sink)
	}
	return err
}

// prepare allocates the buffers. The ranks of a host take the GPUs that they can see in turn.
func (w *worker) prepare(local int) (gpu *GPU, err error) {
	w.free()
	send, recv, err := w.plan.memory()
	if err != nil {
		return nil, err
	}
	need := 2 * (window*w.plan.BandwidthSize + w.plan.LatencySize)
	if have := sys.Memory(); have != 0 && uint64(need*(local+1)) > have {
		return nil, fmt.Errorf("each rank's buffers need %d MiB, and its host has %d MiB for them all", need>>20, have>>20)
	}
	ordinal := 0
	if w.plan.NeedsGPU() {
		all, err := libcuda.List()
		if err != nil {
			return nil, err
		} else if len(all) == 0 {
			return nil, errors.New("libcuda finds no GPU")
		}
		ordinal = local % len(all)
		gpu = &GPU{Index: ordinal, Name: all[ordinal].Name, Address: all[ordinal].Address}
	}
	alloc := func(kind perf.Memory, size int) (p loops.Payload) {
		if err == nil {
			p, err = loops.NewPayload(kind, ordinal, size)
			if err == nil {
				w.allocated = append(w.allocated, p)
			}
		}
		return p
	}
	w.ping, w.pong = alloc(send, w.plan.LatencySize), alloc(recv, w.plan.LatencySize)
	for i := range window {
		w.out[i], w.in[i] = alloc(send, w.plan.BandwidthSize), alloc(recv, w.plan.BandwidthSize)
	}
	w.watch, w.ready = loops.NewStopwatch(), err == nil
	return gpu, err
}

func (w *worker) free() {
	for _, p := range w.allocated {
		_ = p.Free() // The figures have been taken, and the process is about to end.
	}
	w.allocated, w.ready = nil, false
}
