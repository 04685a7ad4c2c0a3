package loops

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys"
)

// warmupTime ends the warm-up before its count does.
const warmupTime = 100 * time.Millisecond

// Measure warms the client's workers up, and then times them. The end of ctx fails the run at once.
// The end of stop ends it cleanly, with the result so far. The result is nil if there is nothing to
// report, and it can come with an error. The two functions are called one at a time.
func (g *Group) Measure(
	ctx, stop context.Context, progress func(share float64), reading func(perf.Reading),
) (*results.Result, error) {
	runtime.GC() // Otherwise the allocation of the buffers could start a collection during the run.
	meters := make([]*meter, len(g.workers))
	for i := range meters {
		meters[i] = newMeter(stop, len(meters))
	}
	before, err := g.warmUp(ctx, meters)
	if err != nil || stop.Err() != nil {
		return nil, err
	}
	line := newTimeline(g.workers)
	stopProgress := line.showProgress(meters[0], progress, reading)
	err = g.each(ctx, func(ctx context.Context, w *worker) error {
		m := meters[w.thread]
		m.onCheckpoint = func() { line.checkpoint(w.thread, m) }
		defer line.count(w.thread, m)
		return w.run(ctx, m, w.Iterations, w.Duration)
	})
	stopProgress()
	if err != nil && stop.Err() == nil {
		return nil, fmt.Errorf("%s at %d bytes: %w", g.Plan.Test, g.Plan.Size, err)
	}
	result := summarize(g.workers, meters)
	if err == nil {
		err = g.addCPU(ctx, &result, before)
	}
	line.peak.addTo(&result)
	result.Slices, result.Interrupted = line.slicer.Rates(), stop.Err() != nil
	return &result, err
}

// RunOnce runs one round of the client's workers, with no warm-up. The contexts are as in Measure.
func (g *Group) RunOnce(ctx, stop context.Context) (results.Result, error) {
	meters := make([]*meter, len(g.workers))
	err := g.each(ctx, func(ctx context.Context, w *worker) error {
		meters[w.thread] = newMeter(stop, 1)
		return w.run(ctx, meters[w.thread], w.Iterations, w.Duration)
	})
	if err != nil {
		return results.Result{}, err
	}
	return summarize(g.workers, meters), nil
}

// warmUp warms all the workers up, and returns the clocks from which their use of the CPU is counted.
//
// The clocks are read first, since the server's workers would fall asleep while it was asked, and begin
// the timed run cold. Only the tests of clients, which charge CPU time to each request, leave the warm-up out.
func (g *Group) warmUp(ctx context.Context, meters []*meter) (before cpuClocks, err error) {
	if !g.Plan.Spec.Clients {
		if before, err = g.readClocks(ctx); err != nil {
			return before, err
		}
	}
	err = g.each(ctx, func(ctx context.Context, w *worker) error { return w.warmUp(ctx, meters[w.thread]) })
	if err != nil || !g.Plan.Spec.Clients {
		return before, err
	}
	return g.readClocks(ctx)
}

// warmUp runs rounds that double in length, up to the count or warmupTime.
func (w *worker) warmUp(ctx context.Context, m *meter) error {
	began := sys.Now()
	left := w.Warmup
	for n := int64(1); left > 0 && sys.Now()-began < warmupTime && m.stop.Err() == nil; n *= 2 {
		if err := w.run(ctx, m, min(n, left), 0); err != nil {
			return err
		}
		left -= n
	}
	m.count.Store(0)
	return nil
}

// summarize adds up the threads of a case.
func summarize(workers []*worker, meters []*meter) results.Result {
	p, path := workers[0].Plan, workers[0].ep.Path()
	r := results.Result{
		Test: p.Test, Size: p.Size, Transport: path.Transport, SendMemory: p.SendMemory, RecvMemory: p.RecvMemory,
		Verified: p.Verify, Copied: workers[0].ep.Stats().RDMA.Copied,
		PassedOver: []results.Note{}, Rails: []results.Rail{},
		Window: p.Window, Threads: p.Threads, SampleOf: workers[0].stride, Blocks: p.Blocks,
		Label: p.Label(), Options: p.Names(), PingPong: p.Spec.PingPong || p.Spec.Fetches && p.Window == 1,
	}
	for _, w := range workers {
		r.Protocol = max(r.Protocol, w.loop.protocol()) // The worst protocol has the name that sorts last.
	}
	if p.Spec.OneSided() {
		r.Region = new("allocated")
		if p.Register || p.Recv.CUDA != 0 {
			r.Region = new("registered")
		}
		_, r.Unmapped = workers[0].remote.Mapped()
	}
	if p.WithGPU() {
		r.GPUPath = new("")
		*r.GPUPath, r.NotDirect = workers[0].gpuPath()
		if withHost := p.SendMemory == perf.Host || p.RecvMemory == perf.Host; withHost && p.Plain {
			r.HostBuffers = new("plain")
		} else if withHost {
			r.HostBuffers = new("pinned")
		}
	}
	for _, t := range path.PassedOver {
		if p.Transport != "" {
			t.Reason = "this case was to measure " + p.Transport
		}
		r.PassedOver = append(r.PassedOver, results.Note{Transport: t.Name, Reason: t.Reason})
	}
	for _, t := range path.Rails {
		r.Rails = append(r.Rails, results.Rail{Name: t.Name, Reason: t.Reason})
	}
	if p.Loopback {
		r.Options = append(r.Options, "loopback")
	}
	if path.Encrypted {
		r.Options = append(r.Options, perf.EncryptedOption)
	}
	workers[0].addFigures(&r, meters)
	return r
}

// addFigures gives r what the meters measured.
func (w *worker) addFigures(r *results.Result, meters []*meter) {
	all := meters[0]
	var busy, wall time.Duration
	for i, m := range meters {
		if i > 0 {
			all.merge(m)
		}
		r.Iterations += m.iterations
		r.Verified = r.Verified && m.confirmed
		busy, wall = busy+m.elapsed, max(wall, m.elapsed)
	}
	r.Seconds = wall.Seconds()
	if r.Iterations == 0 {
		r.Verified = false
		return
	}
	messages := float64(r.Iterations * w.Spec.Messages())
	r.Rate = new(messages / r.Seconds)
	r.Bandwidth = new(*r.Rate * float64(w.Size*w.Blocks) / (1 << 20))
	r.Latency.Mean = new(float64(busy) / 1e3 / messages)
	if all.samples.TotalCount() == 0 {
		return
	}
	at := func(percent float64) float64 { return w.micros(all.percentile(percent)) }
	r.Latency.P50, r.Latency.P99, r.Latency.P999 = new(at(50)), new(at(99)), new(at(99.9))
	r.Latency.Max = new(w.micros(all.longest))
	r.Distribution = results.Quantiles(at, all.samples.TotalCount())
	if w.Percentile != nil {
		r.Percentile = &results.Quantile{Percent: *w.Percentile, Micros: at(*w.Percentile)}
	}
}

// micros converts a sample to the microseconds for one message.
func (w *worker) micros(sample time.Duration) float64 {
	return float64(sample) / 1e3 / float64(w.Spec.Messages()*w.stride)
}

// sizedProtocol names the protocol that the size of the worker's messages calls for.
func (w *worker) sizedProtocol() string {
	switch stats := w.ep.Stats().RDMA; {
	case w.Size+w.Header <= w.ep.Path().EagerLimit:
		return "eager"
	case stats.ZeroCopy > 0 && stats.Copied == "":
		return "rendezvous, zero-copy"
	}
	return "rendezvous"
}
