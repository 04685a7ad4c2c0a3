package perf

import (
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

type (
	// Result is one case's figures, in the stored format.
	Result = results.Result

	// Settings describes a run.
	Settings = results.Settings

	// Document is a run's settings and results.
	Document = results.Document
)

// encrypted is among the options of a Result whose path is.
const encrypted = "encrypted"

// summarize adds up the threads of a case.
func summarize(lanes []*lane, meters []*meter) Result {
	p, path := lanes[0].plan, lanes[0].ep.Path()
	r := Result{
		Test: p.Test, Size: p.Size, Transport: path.Transport, SendMemory: p.SendMemory, RecvMemory: p.RecvMemory,
		Verified: p.Verify, Protocol: protocol(lanes), PassedOver: []results.Note{}, Rails: []results.Rail{}, Copied: lanes[0].ep.Stats().RDMA.Copied,
		Window: p.Window, Threads: p.Threads, SampleOf: lanes[0].stride, Blocks: p.Blocks,
		Label: p.Label(), Options: p.names(), PingPong: p.test.pingPong || p.test.fetches && p.Window == 1,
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
	lanes[0].addFigures(&r, meters)
	return r
}

// addFigures gives r what the meters measured.
func (l *lane) addFigures(r *Result, meters []*meter) {
	all := meters[0]
	var busy, wall time.Duration
	for i, m := range meters {
		if i > 0 {
			all.absorb(m)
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
	messages := float64(r.Iterations * l.test.messages())
	r.Rate = new(messages / r.Seconds)
	r.Bandwidth = new(*r.Rate * float64(l.Size*l.Blocks) / (1 << 20))
	r.Latency.Mean = new(float64(busy) / 1e3 / messages)
	if all.samples.TotalCount() == 0 {
		return
	}
	at := func(percent float64) float64 { return l.micros(all.percentile(percent)) }
	r.Latency.P50, r.Latency.P99, r.Latency.P999 = new(at(50)), new(at(99)), new(at(99.9))
	r.Latency.Max = new(l.micros(all.longest))
	r.Distribution = results.Quantiles(at, all.samples.TotalCount())
	if l.Rank != nil {
		r.Percentile = &results.Quantile{Percent: *l.Rank, Micros: at(*l.Rank)}
	}
}

// micros is the time for one message in a sample.
func (l *lane) micros(sample time.Duration) float64 {
	return float64(sample) / 1e3 / float64(l.test.messages()*l.stride)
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
	case l.Size+l.Header <= l.ep.Path().EagerLimit:
		return "eager"
	case stats.ZeroCopy > 0 && stats.Copied == "":
		return "rendezvous, zero-copy"
	}
	return "rendezvous"
}
