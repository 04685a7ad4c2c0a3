package results

import (
	"fmt"
	"strings"
)

// Fact is a named property of a machine or a path, as printable text.
type Fact struct{ Name, Value string }

type facts []Fact

func (f *facts) add(name, value string) {
	if value != "" {
		*f = append(*f, Fact{Printable(name), Printable(value)})
	}
}

// known is Count for a number that is 0 if it is unknown.
func known(n int, thing string) string {
	if n == 0 {
		return ""
	}
	return Count(n, thing)
}

// Facts returns what is known of m. No two facts have the same name.
func (m Machine) Facts() []Fact {
	var f facts
	f.add("Host", m.Host)
	f.add("System", m.OS)
	f.add("Kernel", m.Kernel)
	f.add("Processor", joined(", ", m.CPU, m.Arch))
	f.add("Cores", joined(", ", known(m.Cores, "core"), known(m.Threads, "hardware thread"),
		known(m.NUMANodes, "NUMA node")))
	f.add("Governor", m.Governor)
	if m.Memory > 0 {
		f.add("Memory", Figure(float64(m.Memory)/(1<<30))+" GiB")
	}
	for _, d := range m.RDMA {
		about := joined(", ", d.Model, after("board ", d.Board), after("firmware ", d.Firmware), after("PCIe ", d.PCIe))
		if d.NUMANode != nil {
			about = joined(", ", about, fmt.Sprint("NUMA node ", *d.NUMANode))
		}
		f.add(d.Name, about)
		for _, p := range d.Ports {
			f.add(fmt.Sprint(d.Name, " port ", p.Number), joined(", ", p.State, p.LinkLayer, p.Rate))
		}
	}
	var gpus []string
	for _, same := range partition(m.GPUs, func(model string) string { return model }) {
		gpus = append(gpus, fmt.Sprint(len(same), " × ", same[0]))
	}
	f.add("GPUs", strings.Join(gpus, ", "))
	f.add("GPU driver", m.GPUDriver)
	return f
}

// Route says in a few words how Weft chose to move r's bytes.
func (r Result) Route() string {
	return joined(", ", r.method(), after("on ", Printable(r.railsInUse())))
}

func (r Result) method() string { return Printable(joined(", ", r.Protocol, orEmpty(r.GPUPath))) }

func (r Result) railsInUse() string {
	var names []string
	for _, rail := range r.Rails {
		if rail.Reason == "" {
			names = append(names, rail.Name)
		}
	}
	return strings.Join(names, ", ")
}

// pathFacts describes the path and protocol of r, and why no better ones were used.
func (r Result) pathFacts() []Fact {
	var f facts
	f.add("Protocol", r.Protocol)
	f.add("Devices", r.railsInUse())
	for _, rail := range r.Rails {
		f.add("Not on "+rail.Name, rail.Reason)
	}
	for _, n := range r.PassedOver {
		f.add("Not over "+n.Transport, n.Reason)
	}
	f.add("Copied, since", r.Copied)
	f.add("Target region", orEmpty(r.Region))
	f.add("Not mapped, since", r.Unmapped)
	f.add("GPU path", orEmpty(r.GPUPath))
	f.add("Not direct, since", r.NotDirect)
	f.add("Host buffers", orEmpty(r.HostBuffers))
	return f
}

func orEmpty(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
