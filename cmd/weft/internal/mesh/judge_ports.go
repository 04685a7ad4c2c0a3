package mesh

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

func (h *Host) port(name string) *HostPort {
	if i := slices.IndexFunc(h.Ports, func(p HostPort) bool { return p.Name == name }); i >= 0 {
		return &h.Ports[i]
	}
	return nil
}

func (h *Host) activePorts() (n int) {
	for _, p := range h.Ports {
		if p.active() {
			n++
		}
	}
	return n
}

// addInspection takes in what the ranks have read after the run. A port keeps the worse of its two states.
func (r *Report) addInspection(replies []*reply) {
	for rank, answer := range replies {
		if answer == nil || answer.Failure != "" {
			continue
		}
		h := r.Ranks[rank].on
		for _, before := range r.Ranks[rank].inventory.Ports {
			now := cmp.Or(findPort(answer.Ports, before.Name), &Port{State: "REMOVED"})
			if before.active() && (!now.active() || now.Rate < before.Rate) {
				p := h.port(before.Name)
				p.State, p.Physical, p.Rate, p.Worsened = now.State, now.Physical, now.Rate, true
			}
		}
		if h.Inspected {
			continue // The ranks of a host read the same counters.
		}
		h.Inspected = true
		for _, rise := range answer.Rises {
			rise.Host = h.Name
			r.Counters = append(r.Counters, rise)
		}
	}
}

// portCensus is how the job's hosts have their ports.
type portCensus struct {
	hosts    int
	activeOn map[string][]*Host // This has the hosts at which the port of each name is active.
	fastest  map[Port]*Host     // This has the host with the fastest port of each name and model.
}

func (p Port) nameAndModel() Port { return Port{Name: p.Name, Model: p.Model, Layer: p.Layer} }

func (r *Report) takeCensus() portCensus {
	c := portCensus{len(r.Hosts), map[string][]*Host{}, map[Port]*Host{}}
	for _, h := range r.Hosts {
		for _, p := range h.Ports {
			if !p.active() {
				continue
			}
			c.activeOn[p.Name] = append(c.activeOn[p.Name], h)
			if best := c.fastest[p.nameAndModel()]; best == nil || best.port(p.Name).Rate < p.Rate {
				c.fastest[p.nameAndModel()] = h
			}
		}
	}
	return c
}

// betterOff returns the hosts at which the port of that name is active, and that have more active ports than h. A host
// that has as many as the others is only cabled or named differently.
func (c portCensus) betterOff(h *Host, port string) []*Host {
	active := h.activePorts()
	hasNoMore := func(other *Host) bool { return other.activePorts() <= active }
	return slices.DeleteFunc(slices.Clone(c.activeOn[port]), hasNoMore)
}

// counterparts returns those of the hosts that are better off which show that a port should work. A few hosts may have
// a cable in a management port, so a port that is far slower than its host's others needs half of the hosts.
func (c portCensus) counterparts(h *Host, port string) []*Host {
	others := c.betterOff(h, port)
	if 2*len(others) >= c.hosts {
		return others
	}
	return slices.DeleteFunc(others, func(other *Host) bool {
		rate := other.port(port).Rate
		return rate > 0 && slices.ContainsFunc(other.Ports, func(p HostPort) bool { return p.active() && p.Rate >= 2*rate })
	})
}

// judgePorts names the ports that are down, slow or missing, and returns their hosts. Many hosts have a port with no
// cable, so one that is down is a fault only if it is configured, or works on other hosts.
func (r *Report) judgePorts() map[*Host]bool {
	census, faulty := r.takeCensus(), map[*Host]bool{}
	var spares []string
	for _, h := range r.Hosts {
		add := func(kind Fault, ports []string, predicate string) {
			faulty[h] = true
			message := fmt.Sprintf("Host %s %s.", results.Printable(h.Name), predicate)
			r.Findings = append(r.Findings, Finding{Kind: kind, Hosts: []string{h.Name}, Devices: ports, Message: message})
		}
		for _, p := range h.Ports {
			if p.active() {
				if why := census.whySlow(h, p); why != "" {
					add(SlowPort, []string{p.Name}, fmt.Sprintf("has port %s at %g Gb/s, %s", p.Name, p.Rate, why))
				}
			} else if why := census.whyNeeded(h, p); why != "" {
				add(PortDown, []string{p.Name}, fmt.Sprintf("has port %s down, %s: %s", p.Name, why, p.states()))
			} else {
				spares = append(spares, results.Printable(h.Name)+" "+p.Name)
			}
		}
		described := slices.ContainsFunc(h.Ranks, r.alive)
		if missing := census.missingAt(h); described && len(missing) > 0 {
			add(MissingPort, missing, "lacks "+strings.Join(missing, ", ")+", which most other hosts have: "+
				"the device is absent, or not in its WEFT_DEVICES")
		}
		if r.byCard() && described && !faulty[h] && h.activePorts() == 0 {
			add(MissingPort, nil, "has no active RDMA port, and so was not measured")
		}
	}
	if len(spares) > 0 {
		r.note("These ports are down, and are taken for spares, since they have no link and no address: %s.", some(spares))
	}
	return faulty
}

func (p Port) states() string {
	if p.Physical == "" {
		return "its state is " + p.State
	}
	return "its state is " + p.State + ", and its physical state " + p.Physical
}

// whyNeeded says why a port that is down should be active, or returns "".
func (c portCensus) whyNeeded(h *Host, p HostPort) string {
	switch others := c.counterparts(h, p.Name); {
	case p.Worsened:
		return "though it was active when the run began"
	case len(others) > 0:
		return "though it is active on " + results.Printable(others[0].Name)
	case p.Configured:
		return "though it is configured"
	}
	return ""
}

// whySlow says what shows that an active port's rate is too low, or returns "".
func (c portCensus) whySlow(h *Host, p HostPort) string {
	best := c.fastest[p.nameAndModel()]
	switch rate := best.port(p.Name).Rate; {
	case p.Worsened:
		return "which is less than when the run began"
	case best != h && p.Rate > 0 && p.Rate < rate:
		return fmt.Sprintf("where %s has it at %g Gb/s", results.Printable(best.Name), rate)
	}
	return ""
}

// missingAt lists the ports that a host lacks, and that at least half of the hosts have.
func (c portCensus) missingAt(h *Host) (missing []string) {
	for _, name := range slices.Sorted(maps.Keys(c.activeOn)) {
		if h.port(name) != nil {
			continue
		}
		hasNoMore := func(other *Host) bool { return len(other.Ports) <= len(h.Ports) }
		if 2*len(slices.DeleteFunc(c.betterOff(h, name), hasNoMore)) >= c.hosts {
			missing = append(missing, name)
		}
	}
	return missing
}
