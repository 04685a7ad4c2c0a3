package perf

import (
	"time"

	"github.com/weftcomm/weft/internal/results"
)

// The stored format's types.
type (
	Result   = results.Result
	Latency  = results.Latency
	Note     = results.Note
	Rail     = results.Rail
	Settings = results.Settings
	Document = results.Document
)

// summarize adds up the threads of a case.
func summarize(lanes []*lane, meters []*meter) Result {
	p, path := lanes[0].plan, lanes[0].ep.Path()
	r := Result{
		Test: p.Test, Size: p.Size, Transport: path.Transport, SendMemory: p.SendMemory, RecvMemory: p.RecvMemory,
		Verified: p.Verify, Protocol: protocol(lanes), PassedOver: []results.Note{}, Rails: []results.Rail{}, Copied: lanes[0].ep.Stats().RDMA.Copied,
		Window: p.Window, Threads: p.Threads, SampleOf: lanes[0].stride, Blocks: p.Blocks,
	}
	if p.test.region {
		r.Region = new("allocated")
		if p.Register || p.recv.cuda != 0 {
			r.Region = new("registered")
		}
		_, r.Unmapped = lanes[0].remote.Mapped()
	}
	if p.withGPU() {
		r.GPUPath = new("")
		*r.GPUPath, r.NotDirect = lanes[0].gpuPath()
		if withHost := p.SendMemory == Host || p.RecvMemory == Host; withHost && p.Plain {
			r.HostBuffers = new("plain")
		} else if withHost {
			r.HostBuffers = new("pinned")
		}
	}
	for _, t := range path.PassedOver {
		r.PassedOver = append(r.PassedOver, results.Note{Transport: t.Name, Reason: t.Reason})
	}
	for _, t := range path.Rails {
		r.Rails = append(r.Rails, results.Rail{Name: t.Name, Reason: t.Reason})
	}
	samples := meters[0].samples
	var busy, wall, longest time.Duration
	for i, m := range meters {
		if i > 0 {
			samples.Merge(m.samples)
		}
		r.Iterations += m.iterations
		r.Verified = r.Verified && m.confirmed
		busy, wall, longest = busy+m.elapsed, max(wall, m.elapsed), max(longest, m.longest)
	}
	if r.Seconds = wall.Seconds(); r.Iterations == 0 {
		r.Verified = false
		return r
	}
	perIteration := 1.0
	if p.test.pingPong {
		perIteration = 2
	}
	messages := float64(r.Iterations) * perIteration
	r.Rate = new(messages / r.Seconds)
	r.Bandwidth = new(*r.Rate * float64(p.Size*p.Blocks) / (1 << 20))
	r.Latency.Mean = new(float64(busy) / 1e3 / messages)
	if samples.TotalCount() > 0 {
		// A bucket's upper edge can lie past the longest sample.
		perMessage := func(ns int64) *float64 {
			return new(float64(min(ns, int64(longest))) / 1e3 / perIteration / float64(r.SampleOf))
		}
		r.Latency.P50 = perMessage(samples.ValueAtPercentile(50))
		r.Latency.P99 = perMessage(samples.ValueAtPercentile(99))
		r.Latency.P999 = perMessage(samples.ValueAtPercentile(99.9))
		r.Latency.Max = perMessage(int64(longest))
	}
	return r
}

// protocol names how the client's data went, on the lane where that was worst.
func protocol(lanes []*lane) (name string) {
	for _, l := range lanes {
		name = max(name, l.loop.protocol())
	}
	return name
}

// sizedProtocol names the protocol that the size of the lane's messages calls for.
func (l *lane) sizedProtocol() string {
	switch stats := l.ep.Stats().RDMA; {
	case l.Size <= l.ep.Path().EagerLimit:
		return "eager"
	case stats.ZeroCopy > 0 && stats.Copied == "":
		return "rendezvous, zero-copy"
	}
	return "rendezvous"
}
