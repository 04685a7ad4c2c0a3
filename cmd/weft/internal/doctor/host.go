package doctor

import (
	"math/big"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// host holds all the facts that the checks judge.
type host struct {
	linux       bool
	environ     []string
	credentials credentials
	process     process

	release    string               // The kernel's whole version.
	kernel     [2]int               // The major and minor version.
	governor   string               // The frequency governor of the first CPU.
	virtual    bool                 // The host is a virtual machine.
	peerMemory bool                 // The module nvidia-peermem, or its forerunner, is loaded.
	slingshot  bool                 // The host has a Slingshot card.
	nvidia     bool                 // The host has an NVIDIA GPU or its driver.
	pci        map[string]pciDevice // GPUs, RDMA cards and the bridges above them, by address.
	distances  topology.Nodes
	cards      []card

	installedGPUs []installedGPU
	gpuDriver     string // The version of NVIDIA's kernel module.

	// probe sets the remaining fields.
	paths       []weft.Transport
	pathsErr    error
	verbsErr    error
	verbsDMABuf bool
	verbs       map[string]verbsDevice // The devices in use that libibverbs lists, by name.
	cudaErr     error
	gpus        []libcuda.GPU
}

// These are the special values of a resource limit. unread means that it could not be read.
const (
	unlimited = 1<<63 - 1
	unread    = -1
)

type limit struct{ soft, hard int }

type process struct {
	container string // "Docker", "Kubernetes" and so on, or empty if there is no sign of one.
	seccomp   bool
	ipcLock   bool // The process has CAP_IPC_LOCK.
	userNS    bool // It is in a user namespace, where CAP_IPC_LOCK does not lift the limit.
	locked    limit
	files     limit
	cpus      *big.Int // The mask of allowed CPUs, or nil if it is unknown.
	quota     float64  // The control group's CPU quota, in CPUs, or 0 for none.
	throttled int      // The number of periods in which the quota has run out.
}

// pciDevice is one function on the bus.
type pciDevice struct {
	topology.Device
	iommu string // The type of its IOMMU group, or empty if it has none.

	width, maxWidth int    // The PCIe lanes that its link uses, and that it could use.
	speed           string // The speed of each lane, such as "16.0 GT/s".
	module          string // For a card of a known kind, the kernel module that provides its RDMA device.
	acs             acs    // It is set only for a bridge.
}

// acs says whether a bridge's Access Control Services redirect peer-to-peer traffic through the processor.
type acs int

const (
	acsUnread acs = iota
	acsDirect
	acsRedirects
)

// card is an RDMA device, as /sys describes it.
type card struct {
	name    string
	address string // Its PCI address, or empty for a software device.
	driver  string
	iWARP   bool
	manages bool   // It only manages the host's NVSwitches.
	file    string // The name of its device file, such as uverbs0, or empty if the kernel offers none.
	hasFile bool   // The file exists in /dev/infiniband.
	ports   []port

	// Each of these is empty if it is not known. A driver that is part of the kernel has no version.
	board, firmware, driverVersion string
}

// installedGPU is a GPU, as /proc describes it.
type installedGPU struct{ address, model, vbios string }

// overVerbs reports whether Weft's verbs transport supports the card.
func (c card) overVerbs() bool { return !c.iWARP && c.driver != "efa" }

type port struct {
	number          int
	state, physical string // The logical and physical states, such as "ACTIVE" and "LinkUp".
	layer, rate     string
	gids            []gid
	keys            []uint16 // The table of partition keys, on InfiniBand.
	class           uint8    // The traffic class that is set for the port, if hasClass.
	hasClass        bool
}

func (p port) active() bool   { return p.state == "ACTIVE" }
func (p port) ethernet() bool { return p.layer == "Ethernet" }

type gid struct {
	index     int
	address   netip.Addr
	v2        bool // The GID's type is RoCE v2.
	netdev    string
	netdevMTU int // It is 0 if unknown.
}

// verbsDevice is the result of opening a card through libibverbs.
type verbsDevice struct {
	err  error
	mtus map[int]mtu // By port number.
}

type mtu struct{ active, most int }

func (h *host) getenv(name string) string {
	for _, entry := range h.environ {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

func (h *host) list(variable string) []string {
	return strings.FieldsFunc(h.getenv(variable), func(r rune) bool { return r == ',' || r == ' ' })
}

// asksFor reports whether WEFT_TRANSPORTS names the path.
func (h *host) asksFor(path string) bool {
	return slices.ContainsFunc(h.list("WEFT_TRANSPORTS"), func(s string) bool { return strings.EqualFold(s, path) })
}

// permits reports whether the settings let the path be used.
func (h *host) permits(path string) bool {
	if (path == "verbs" || path == "ofi") && h.isOn("WEFT_ENCRYPT") {
		return false
	}
	return len(h.list("WEFT_TRANSPORTS")) == 0 || h.asksFor(path)
}

func (h *host) isOn(variable string) bool {
	on, _ := strconv.ParseBool(strings.TrimSpace(h.getenv(variable)))
	return on
}

// whyUnusable returns why a path cannot be used. It returns "" if it can, or if that is not known.
func (h *host) whyUnusable(path string) string {
	if i := slices.IndexFunc(h.paths, func(t weft.Transport) bool { return t.Name == path }); i >= 0 {
		return h.paths[i].Reason
	}
	return ""
}

func (h *host) usablePaths() (names []string) {
	for _, t := range h.paths {
		if t.Reason == "" {
			names = append(names, t.Name)
		}
	}
	return names
}

// devices returns the valid entries of WEFT_DEVICES. The check of the settings reports the others.
func (h *host) devices() (all []verbs.Device) {
	for _, entry := range h.list("WEFT_DEVICES") {
		if d, err := verbs.ParseDevice(entry); err == nil {
			all = append(all, d)
		}
	}
	return all
}

// cardsInUse lists the cards that the settings let Weft use, each with only the ports that they allow.
func (h *host) cardsInUse() (all []card) {
	named := h.devices()
	for _, c := range h.cards {
		if c.overVerbs() && len(named) > 0 {
			c.ports = slices.DeleteFunc(slices.Clone(c.ports), func(p port) bool {
				return !slices.ContainsFunc(named, func(d verbs.Device) bool {
					return d.Name == c.name && (d.Port < 0 || d.Port == p.number)
				})
			})
		}
		passedOver := len(named) == 0 && (c.manages || c.needsFabric())
		if len(c.ports) > 0 && (c.overVerbs() && !passedOver && h.permits("verbs") || c.needsFabric() && h.permits("ofi")) {
			all = append(all, c)
		}
	}
	return all
}

func (c card) needsFabric() bool { return c.driver == "efa" || c.driver == "hfi1" }

// activeCards lists the cards in use that the verbs transport supports, and that have a device file and an
// active port.
func (h *host) activeCards() []card {
	return slices.DeleteFunc(h.cardsInUse(), func(c card) bool {
		return !c.overVerbs() || !c.hasFile || !slices.ContainsFunc(c.ports, port.active)
	})
}
