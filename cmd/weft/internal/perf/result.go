package perf

import (
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// encrypted is listed among a Result's options if its path is encrypted.
const encrypted = "encrypted"

// summarize adds up the threads of a case.
func summarize(workers []*worker, meters []*meter) results.Result {
	p, path := workers[0].Plan, workers[0].ep.Path()
	r := results.Result{
		Test: p.Test, Size: p.Size, Transport: path.Transport, SendMemory: p.SendMemory, RecvMemory: p.RecvMemory,
		Verified: p.Verify, Protocol: protocol(workers), Copied: workers[0].ep.Stats().RDMA.Copied,
		PassedOver: []results.Note{}, Rails: []results.Rail{},
		Window: p.Window, Threads: p.Threads, SampleOf: workers[0].stride, Blocks: p.Blocks,
		Label: p.Label(), Options: p.Names(), PingPong: p.Spec.PingPong || p.Spec.Fetches && p.Window == 1,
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
		if withHost := p.SendMemory == Host || p.RecvMemory == Host; withHost && p.Plain {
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
		r.Options = append(r.Options, encrypted)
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

// protocol names how the client's data went. If the workers differ, it names the worst protocol, which
// is the one whose name sorts last.
func protocol(workers []*worker) (name string) {
	for _, w := range workers {
		name = max(name, w.loop.protocol())
	}
	return name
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
