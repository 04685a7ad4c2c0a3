package doctor

import (
	"math/big"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

// host is every fact that is judged.
type host struct {
	linux       bool
	environ     []string
	credentials credentials
	process     process

	kernel     [2]int // major and minor
	virtual    bool
	peerMemory bool                 // the module is loaded
	slingshot  bool                 // there is such a card
	nvidia     bool                 // there is such a GPU, or its driver
	pci        map[string]pciDevice // GPUs, cards that can do RDMA, and the bridges above them
	distances  map[[2]int]int       // between NUMA nodes
	cards      []card

	// The rest comes from probe.
	paths       []weft.Transport
	pathsErr    error
	verbsErr    error
	verbsDMABuf bool
	verbs       map[string]opened // by name, the devices that libibverbs lists
	cudaErr     error
	gpus        []libcuda.GPU
}

// unlimited and unread are values of a limit.
const (
	unlimited = 1<<63 - 1
	unread    = -1
)

type limit struct{ soft, hard int }

type process struct {
	container string // "Docker", "Kubernetes" and so on; empty if there is no sign of one
	seccomp   bool
	ipcLock   bool // it has CAP_IPC_LOCK
	userNS    bool // in which that does not count
	locked    limit
	files     limit
	cpus      *big.Int // a mask; nil if unknown
	quota     float64  // in CPUs; 0 for none
	throttled int      // periods
}

// pciDevice is one function on the bus.
type pciDevice struct {
	address string
	chain   []string // the addresses of the bridges above it, from the root port down
	node    int      // NUMA; -1 if unknown
	cpus    *big.Int // those that are near; nil if unknown
	iommu   string   // the type of its group; empty if it has none

	width, maxWidth int
	module          string // that makes an RDMA device of it, if it is a card of a known kind
	acs             acs    // of a bridge
}

// acs says whether a bridge sends traffic between its devices up to the processor.
type acs int

const (
	acsUnread acs = iota
	acsDirect
	acsRedirects
)

// card is an RDMA device, as the kernel has it.
type card struct {
	name    string
	address string // on PCI; empty for a device in software
	driver  string
	iWARP   bool
	file    string // such as uverbs0; empty if the kernel has none
	hasFile bool   // that is in /dev/infiniband
	ports   []port
}

// overVerbs reports whether the verbs path is made for the card.
func (c card) overVerbs() bool { return !c.iWARP && c.driver != "efa" }

type port struct {
	number          int
	state, physical string // as in "ACTIVE" and "LinkUp"
	layer, rate     string
	gids            []gid
}

func (p port) active() bool   { return p.state == "ACTIVE" }
func (p port) ethernet() bool { return p.layer == "Ethernet" }

type gid struct {
	index     int
	address   netip.Addr
	v2        bool // RoCE v2
	netdev    string
	netdevMTU int // 0 if unknown
}

// opened is what libibverbs says of a card.
type opened struct {
	err  error
	mtus map[int]mtu // by port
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

// missing says why a path cannot be used. It is empty if it can, or if that is not known.
func (h *host) missing(path string) string {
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

// devices is WEFT_DEVICES, without the entries that the check of the settings reports.
func (h *host) devices() (all []verbs.Device) {
	for _, entry := range h.list("WEFT_DEVICES") {
		if d, err := verbs.ParseDevice(entry); err == nil {
			all = append(all, d)
		}
	}
	return all
}

// cardsInUse lists the cards that the settings let Weft use, each with only such ports.
func (h *host) cardsInUse() (all []card) {
	named := h.devices()
	for _, c := range h.cards {
		if c.overVerbs() && len(named) > 0 {
			c.ports = slices.DeleteFunc(slices.Clone(c.ports), func(p port) bool {
				return !slices.ContainsFunc(named, func(d verbs.Device) bool { return d.Name == c.name && (d.Port < 0 || d.Port == p.number) })
			})
		}
		if len(c.ports) > 0 && (c.overVerbs() && h.permits("verbs") || c.needsFabric() && h.permits("ofi")) {
			all = append(all, c)
		}
	}
	return all
}

func (c card) needsFabric() bool { return c.driver == "efa" || c.driver == "hfi1" }

// activeCards lists those in use over verbs that this process is given, and that have an active port.
func (h *host) activeCards() []card {
	return slices.DeleteFunc(h.cardsInUse(), func(c card) bool { return !c.overVerbs() || !c.hasFile || !slices.ContainsFunc(c.ports, port.active) })
}
