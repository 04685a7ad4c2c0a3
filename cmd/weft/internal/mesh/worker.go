package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// worker is the part of each rank that measures. It runs rank 0's commands, one at a time.
type worker struct {
	job   Job
	plan  Plan
	ready bool // Its buffers are allocated.
	watch loops.Stopwatch

	inventory inventory
	counters  counters.Snapshot // These are the host's port counters before the run.
	cards     cardNodes

	ping, pong loops.Payload // A ping-pong sends from ping, and receives into pong.
	out        [window]loops.Payload
	inboxes    []inbox // There is one for each stream that it may receive at once.
	allocated  []loops.Payload
}

// do runs a command that has been checked, within the plan's timeout for its step.
func (w *worker) do(ctx context.Context, cmd command) reply {
	if cmd.Step == prepare {
		w.plan = *cmd.Plan
	}
	ctx, cancel := context.WithTimeout(ctx, w.plan.stepTimeout(cmd.Step))
	defer cancel()
	r := reply{Serial: cmd.Serial}
	err := w.run(ctx, cmd, &r)
	r.Corrupt = errors.Is(err, errCorrupt)
	if !r.Corrupt && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%s did not finish in %v", map[step]string{
			connect: "connecting", latency: "the ping-pong", bandwidth: "the stream", flood: "the streams",
		}[cmd.Step], w.plan.stepTimeout(cmd.Step).Round(100*time.Millisecond))
	}
	if err != nil {
		r.Failure = errorText(err)
	}
	return r
}

func (w *worker) run(ctx context.Context, cmd command, r *reply) error {
	switch {
	case cmd.Step == idle:
		return nil
	case cmd.Step == prepare:
		gpu, unfit := w.prepare(cmd.Local)
		var err error
		w.inventory, err = takeInventory()
		w.inventory.GPU, w.counters = gpu, counters.Read()
		r.Inventory = new(w.inventory)
		return cmp.Or(unfit, err)
	case !w.ready:
		return errors.New("the rank has no buffers")
	case cmd.Step == inspect:
		rises := w.counters.Rises()
		r.Ports, r.Rises = readAgain(w.inventory.Ports), rises[:min(len(rises), maxRises)]
		return nil
	case cmd.Step == flood && len(cmd.Flood.Sources) > len(w.inboxes):
		return fmt.Errorf("the rank has buffers for %d streams, and not %d", len(w.inboxes), len(cmd.Flood.Sources))
	case cmd.Step == flood:
		return w.flood(ctx, cmd, r)
	}
	return w.runOnLink(ctx, cmd, r)
}

// runOnLink runs this rank's side of a step on a link.
func (w *worker) runOnLink(ctx context.Context, cmd command, r *reply) error {
	x, err := w.exchangeWith(ctx, cmd, peer{cmd.Peer, cmd.PeerPort})
	switch {
	case err != nil:
	case cmd.Step == connect:
		r.Transport, err = x.ep.Path().Transport, x.checkLink(ctx)
	case cmd.Step == latency && cmd.Leads:
		r.Latency, err = x.timePings(ctx)
	case cmd.Step == latency:
		err = x.follow(ctx, x.answerPings)
	case cmd.Leads:
		r.Bandwidth, err = x.timeStream(ctx)
	default:
		err = x.follow(ctx, x.sink)
	}
	if err == nil && cmd.Step == bandwidth {
		r.End = w.describeEnd(x.ep, x.before)
	}
	return err
}

// exchangeWith begins a command's exchange with a peer: on the job's endpoint, or on that between two cards.
func (w *worker) exchangeWith(ctx context.Context, cmd command, p peer) (*exchange, error) {
	ep, err := w.job.Endpoint(ctx, p.Rank)
	x := &exchange{worker: w, ep: ep, inbox: &w.inboxes[0], serial: cmd.Serial}
	switch link := (cardLink{cmd.Port, p}); {
	case err != nil || cmd.Port == "":
	case cmd.Step == connect:
		x.ep, err = x.connectCards(ctx, link, cmd.Leads)
	case w.cards.endpoints[link] == nil:
		err = errors.New("the two cards are not connected")
	default:
		x.ep = w.cards.endpoints[link]
	}
	if err != nil {
		return nil, err
	}
	x.before = x.ep.Stats()
	return x, nil
}

// prepare allocates the buffers. The ranks of a host take the GPUs that they can see in turn.
func (w *worker) prepare(local int) (gpu *GPU, err error) {
	w.free()
	send, recv, err := w.plan.memory()
	if err != nil {
		return nil, err
	}
	w.inboxes = make([]inbox, max(w.plan.Senders, 1))
	need := (1+len(w.inboxes))*window*w.plan.BandwidthSize + 2*w.plan.LatencySize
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
		w.out[i] = alloc(send, w.plan.BandwidthSize)
		for j := range w.inboxes {
			w.inboxes[j][i] = alloc(recv, w.plan.BandwidthSize)
		}
	}
	w.watch, w.ready = loops.NewStopwatch(), err == nil
	return gpu, err
}

func (w *worker) free() {
	w.cards.close()
	for _, p := range w.allocated {
		_ = p.Free() // The figures have been taken, and the process is about to end.
	}
	w.allocated, w.ready = nil, false
}
