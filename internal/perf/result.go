package perf

import "time"

// Result is one case's figures. One that was not measured is nil.
type Result struct {
	Test       string `json:"test"`
	Size       int    `json:"size"`
	Transport  string `json:"transport"`
	SendMemory string `json:"send_memory"`
	RecvMemory string `json:"recv_memory"`
	Iterations int64  `json:"iterations"` // over all threads
	Verified   bool   `json:"verified"`

	Latency   Latency  `json:"latency_us"`
	Bandwidth *float64 `json:"bandwidth_mib_s"`
	Rate      *float64 `json:"messages_per_s"`

	Protocol    string  `json:"protocol"`
	PassedOver  []Note  `json:"passed_over"`
	Rails       []Rail  `json:"rails"`
	Window      int     `json:"window"`
	Threads     int     `json:"threads"`
	Seconds     float64 `json:"seconds"`
	SampleOf    int64   `json:"iterations_per_sample"`
	Interrupted bool    `json:"interrupted"`

	// Region is "allocated" or "registered" for a one-sided test. Unmapped says
	// why the client could not map it, if it could not.
	Region   *string `json:"region"`
	Unmapped string  `json:"unmapped,omitempty"`
	Blocks   int     `json:"blocks"` // of Size bytes, in each iteration

	// Copied says why the devices of a path over verbs did not move the bytes by themselves.
	Copied string `json:"copied,omitempty"`

	// These are set if a buffer is in a GPU's memory. GPUPath is "small", "staged" or
	// "direct". HostBuffers is "pinned" or "plain", if the other kind is "host".
	GPUPath     *string `json:"gpu_path"`
	NotDirect   string  `json:"not_direct,omitempty"`
	HostBuffers *string `json:"host_buffers"`
}

// Latency is the time for one message, in microseconds: half a round trip, or
// in a stream the time between sends.
type Latency struct {
	Mean *float64 `json:"mean"`
	P50  *float64 `json:"p50"`
	P99  *float64 `json:"p99"`
	P999 *float64 `json:"p999"`
	Max  *float64 `json:"max"`
}

// Note says why a transport was not used.
type Note struct {
	Transport string `json:"transport"`
	Reason    string `json:"reason"`
}

// Rail is a device of a path over RDMA. One that is not in use has a Reason.
type Rail struct {
	Name   string `json:"name"`
	Reason string `json:"reason,omitempty"`
}

// summarize adds up the threads of a case.
func summarize(lanes []*lane, meters []*meter) Result {
	p, path := lanes[0].plan, lanes[0].ep.Path()
	r := Result{
		Test: p.Test, Size: p.Size, Transport: path.Transport, SendMemory: p.SendMemory, RecvMemory: p.RecvMemory,
		Verified: p.Verify, Protocol: protocol(lanes), PassedOver: []Note{}, Rails: []Rail{}, Copied: lanes[0].ep.Stats().RDMA.Copied,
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
		r.PassedOver = append(r.PassedOver, Note{t.Name, t.Reason})
	}
	for _, t := range path.Rails {
		r.Rails = append(r.Rails, Rail{t.Name, t.Reason})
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
