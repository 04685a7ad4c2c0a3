package ucxenv

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
)

// transport is one of UCX's transports.
type transport struct {
	name    string
	aliases string // UCX_TLS also selects it by each of these words.
	modules string // UCX_MODULES must allow each of these.
	driver  string // It runs only on a device whose kernel driver begins with this.
	ours    string // This transport of Weft's stands in for it.
}

// The transports that can carry messages. Others, such as cma, only help one of these.
var (
	sharedMemory = []transport{
		{name: "posix", aliases: "mm sm shm", ours: "shm"},
		{name: "sysv", aliases: "mm sm shm", ours: "shm"},
	}
	self     = transport{name: "self", ours: "shm"}
	tcp      = transport{name: "tcp", ours: "tcp"}
	overRDMA = []transport{
		{"rc_verbs", "rc rc_v ib", "ib", "", "verbs"},
		{"rc_mlx5", "rc rc_x ib", "ib mlx5", "mlx5", "verbs"},
		{"dc_mlx5", "dc dc_x ib", "ib mlx5", "mlx5", "verbs"},
		{"ud_verbs", "ud ud_v ib", "ib", "", "verbs"},
		{"ud_mlx5", "ud ud_x ib", "ib mlx5", "mlx5", "verbs"},
		{"srd", "ib", "ib efa", "efa", "ofi"},
		{"ud_verbs", "ud ud_v ib", "ib efa", "efa", "ofi"},
	}
)

// The transports for a GPU's memory.
var (
	cudaCopy = transport{name: "cuda_copy", aliases: "cuda", modules: "cuda"}
	cudaIPC  = transport{name: "cuda_ipc", aliases: "cuda", modules: "cuda"}
)

// helpers are the transports that carry no message by themselves, and whose work Weft does unasked.
var helpers = []transport{self, cudaCopy, cudaIPC, {name: "gdr_copy"}, {name: "cma"}}

// words returns all that select the transport in UCX_TLS. A backslash marks a name as no alias.
func (t transport) words() []string { return append(strings.Fields(t.aliases), t.name, `\`+t.name) }

func (t transport) runsOn(p Port) bool {
	return strings.HasPrefix(p.Driver, t.driver) && (p.Driver == "efa") == (t.driver == "efa")
}

// lists has the variables that choose transports and devices.
type lists struct{ tls, modules, net, shm, self, accelerators list }

func (t *translator) readLists() (l lists, err error) {
	for _, v := range []struct {
		into      *list
		name, own string
	}{
		{&l.tls, "UCX_TLS", "WEFT_TRANSPORTS"}, {&l.modules, "UCX_MODULES", "WEFT_TRANSPORTS"},
		{&l.net, "UCX_NET_DEVICES", "WEFT_DEVICES"}, {&l.shm, "UCX_SHM_DEVICES", "WEFT_TRANSPORTS"},
		{&l.self, "UCX_SELF_DEVICES", "WEFT_TRANSPORTS"}, {&l.accelerators, "UCX_ACC_DEVICES", ""},
	} {
		*v.into = all
		if value, isSet := t.take(v.name, v.own); isSet {
			if *v.into, err = parseList(v.name, value); err != nil {
				return l, err
			}
		}
	}
	if l.tls.limits() && len(l.tls.names) == 0 {
		return l, fmt.Errorf("%s: the list is empty; unset it to allow every transport", l.tls.setting)
	}
	return l, nil
}

// settingsOf names those of the lists that limit something.
func settingsOf(some ...list) string {
	var settings []string
	for _, l := range some {
		if l.limits() {
			settings = append(settings, l.setting)
		}
	}
	return strings.Join(settings, " ")
}

func (l lists) enables(t transport) bool {
	lacksModule := slices.ContainsFunc(strings.Fields(t.modules), func(m string) bool { return !l.modules.matches(m) })
	return l.tls.allows(t.words()...) && !lacksModule
}

// choice is what the lists leave of a host.
type choice struct {
	transports []string // These are Weft's.
	ports      []Port
	allPorts   bool // The ports are all that the host has.
	interfaces []Interface
	reliable   bool // Some RC transport is among those that verbs stands in for.
	cudaIPC    bool // A GPU's memory may be shared within the host, if it may be used at all.
}

func (c *choice) add(t transport) {
	if !slices.Contains(c.transports, t.ours) {
		c.transports = append(c.transports, t.ours)
	}
}

func (c choice) has(ours string) bool { return slices.Contains(c.transports, ours) }

func (c choice) hasRDMA() bool { return c.has("verbs") || c.has("ofi") }

func (l lists) choose(host Host, loopback bool) (c choice) {
	if slices.ContainsFunc(sharedMemory, l.enables) && l.shm.allows("memory") {
		c.add(sharedMemory[0])
	}
	if loopback && l.enables(self) && l.self.allows("memory") {
		c.add(self)
	}
	for _, p := range host.Ports {
		for _, t := range overRDMA {
			if t.runsOn(p) && l.enables(t) && l.net.allows(p.String(), p.Device) {
				c.add(t)
				c.ports, c.reliable = append(c.ports, p), c.reliable || strings.HasPrefix(t.name, "rc_")
			}
		}
	}
	c.ports = slices.Compact(c.ports)
	c.allPorts = len(c.ports) == len(host.Ports)
	for _, i := range host.Interfaces {
		if l.enables(tcp) && l.net.allows(i.Name) {
			c.add(tcp)
			c.interfaces = append(c.interfaces, i)
		}
	}
	c.cudaIPC = l.enables(cudaIPC) || !l.enables(cudaCopy)
	return c
}

// choosePaths translates the lists, and returns what they leave of the host.
func (t *translator) choosePaths(host Host, loopback bool) (choice, error) {
	l, err := t.readLists()
	if err != nil {
		return choice{}, err
	}
	t.noteMissing(l, host)
	if !l.enables(cudaCopy) || !l.accelerators.allows("cuda") {
		const format = "a GPU's memory needs the transport cuda_copy, which is ruled out by %s"
		t.Limits.NoGPU = fmt.Errorf(format, settingsOf(l.tls, l.modules, l.accelerators))
	}
	c, settings := l.choose(host, loopback), settingsOf(l.tls, l.modules, l.net, l.shm, l.self)
	if settings == "" {
		return c, nil
	}
	t.dropUnusable(&c, host)
	if len(c.transports) == 0 {
		return c, fmt.Errorf("no usable transports/devices (asked %s)", settings)
	}
	if c.has("verbs") && !c.reliable {
		t.note("%s asks for UD or DC, but Weft has only RC, so a figure over RDMA is that of RC.", l.tls.setting)
	}
	t.Variables["WEFT_TRANSPORTS"] = strings.Join(c.transports, ",")
	t.Limits.ControlTransports = append(slices.Clone(c.transports), "tcp")
	if c.has("tcp") && l.net.limits() {
		t.Limits.TCP = &session.Interfaces{Setting: l.net.setting}
		for _, i := range c.interfaces {
			t.Limits.TCP.Addresses = append(t.Limits.TCP.Addresses, i.Addresses...)
		}
	}
	return c, nil
}

// dropUnusable takes out the transports that Weft cannot use though the host has their devices.
func (t *translator) dropUnusable(c *choice, host Host) {
	c.transports = slices.DeleteFunc(c.transports, func(ours string) bool {
		why := host.whyUnusable(ours)
		if why != "" && !strings.HasSuffix(why, "WEFT_TRANSPORTS") {
			t.note("Weft cannot use %s here: %s.", ours, why)
		}
		return why != ""
	})
}

// noteMissing names the devices and transports that are asked for and that the host lacks, as UCX warns of them.
func (t *translator) noteMissing(l lists, host Host) {
	devices := host.deviceNames()
	known := slices.Clone(devices)
	present := slices.Concat(sharedMemory, helpers, []transport{tcp})
	for _, p := range host.Ports {
		known = append(known, p.Device)
		for _, over := range overRDMA {
			if over.runsOn(p) {
				present = append(present, over)
			}
		}
	}
	if missing := l.net.missing(known); len(missing) > 0 {
		const format = "UCX_NET_DEVICES names %q, which is not available; this host has %s."
		t.note(format, strings.Join(missing, ","), cmp.Or(strings.Join(devices, ", "), "no device"))
	}
	var words []string
	for _, p := range present {
		for _, word := range p.words() {
			words = append(words, word, word+":aux")
		}
	}
	if missing := l.tls.missing(words); len(missing) > 0 {
		t.note("UCX_TLS names %q, which is not available on this host.", strings.Join(missing, ","))
	}
}
