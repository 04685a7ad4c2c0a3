package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/config/env"
	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Property is a fact that should be the same throughout a job. It is compared with those of the same Name.
type Property struct {
	Check  string `json:"check"`
	Name   string `json:"name"`
	Device string `json:"device,omitempty"` // This is set if a host can have several of the Name.
	Value  string `json:"value"`

	// OfRank says that the fact is about the process, so that the ranks of one host may differ in it.
	OfRank bool `json:"of_rank,omitempty"`
}

// The checks that compare the hosts of a job.
const (
	sameDevices  = "same-devices"
	sameFirmware = "same-firmware"
	sameDriver   = "same-driver"
	sameLink     = "same-link"
	sameSettings = "same-settings"
)

// The values of a property that is not there.
const none, unset = "none", "unset"

type properties []Property

// add leaves out a value that is not known.
func (list *properties) add(check, name, device, value string) {
	if value != "" {
		*list = append(*list, Property{Check: check, Name: name, Device: device, Value: value})
	}
}

func (list *properties) addOfRank(check, name, value string) {
	if value != "" {
		*list = append(*list, Property{Check: check, Name: name, Value: value, OfRank: true})
	}
}

// properties lists the facts that are compared across a job. localRank is this rank's number on its host.
func (h *host) properties(localRank int) properties {
	var list properties
	list.add(sameDriver, "kernel", "", h.release)
	list.add(sameSettings, "CPU governor", "", h.governor)
	if h.permits("verbs") || h.permits("ofi") {
		h.addCards(&list)
	}
	h.addGPUs(&list)
	h.addSettings(&list, localRank)
	return list
}

// addCards compares firmware among all cards of one board. It compares links among the cards of one name, since a
// host may have a slower card or slot for its storage.
func (h *host) addCards(list *properties) {
	var names []string
	for _, c := range h.cards {
		names = append(names, c.name)
	}
	list.add(sameDevices, "RDMA devices", "", cmp.Or(strings.Join(names, " "), none))
	for _, c := range h.cardsInUse() {
		list.add(sameDevices, "board of "+c.name, "", c.board)
		list.add(sameFirmware, "firmware of board "+cmp.Or(c.board, c.name), c.name, c.firmware)
		if c.driver != "" {
			list.add(sameDriver, "version of "+c.driver, "", cmp.Or(c.driverVersion, "the kernel's own"))
		}
		bus := h.pci[c.address]
		list.add(sameLink, "PCIe width of "+c.name, "", bus.lanes())
		list.add(sameLink, "PCIe speed of "+c.name, "", bus.speed)
		if c.address != "" {
			list.add(sameSettings, "IOMMU mode of the cards", "", cmp.Or(bus.iommu, "off"))
		}
		for _, p := range c.ports {
			name := fmt.Sprintf("%s:%d", c.name, p.number)
			list.add(sameLink, "state of "+name, "", p.state)
			if !p.active() {
				continue // Its rate and MTU mean nothing.
			}
			list.add(sameLink, "link layer of "+name, "", p.layer)
			list.add(sameLink, "rate of "+name, "", p.rate)
			if mtu, known := h.verbs[c.name].mtus[p.number]; known {
				list.add(sameSettings, "MTU of "+name, "", strconv.Itoa(mtu.active))
			}
			class := unset
			if p.hasClass {
				class = strconv.Itoa(int(p.class))
			}
			list.add(sameSettings, "traffic class of "+name, "", class)
		}
	}
}

// lanes returns the width of a device's link, or "" if that is unknown.
func (d pciDevice) lanes() string {
	if d.width == 0 {
		return ""
	}
	return fmt.Sprint("x", d.width)
}

// addGPUs takes all GPUs that the host's driver has, whichever this rank can see. It leaves out the speed of
// their links, which a GPU lowers while it is idle.
func (h *host) addGPUs(list *properties) {
	counts := map[string]int{}
	for _, g := range h.installedGPUs {
		counts[g.model]++
		list.add(sameFirmware, "VBIOS of "+g.model, g.address, g.vbios)
		list.add(sameLink, "PCIe width of "+g.model, g.address, h.pci[g.address].lanes())
	}
	var models []string
	for _, model := range slices.Sorted(maps.Keys(counts)) {
		models = append(models, fmt.Sprint(counts[model], " × ", model))
	}
	list.add(sameDevices, "GPUs", "", cmp.Or(strings.Join(models, ", "), none))
	list.add(sameDriver, "NVIDIA driver", "", h.gpuDriver)
	if len(h.installedGPUs) > 0 {
		list.add(sameDriver, "nvidia-peermem", "", map[bool]string{true: "loaded", false: "not loaded"}[h.peerMemory])
	}
	for _, g := range h.gpus {
		list.add(sameSettings, "compute mode of "+g.Name, g.Address, computeModes[g.Mode])
	}
}

var (
	computeModes = map[libcuda.Mode]string{0: "default", libcuda.Exclusive: "exclusive", libcuda.Prohibited: "prohibited"}

	// placeVariables tell a rank where it stands, so they may differ.
	placeVariables = []string{"WEFT_RENDEZVOUS", "WEFT_SIZE", "WEFT_RANK", "WEFT_INTERFACE", "WEFT_JOIN_TIMEOUT"}

	// credentialVariables are secret, or name a host's own files. Only whether each is set leaves the process.
	credentialVariables = []string{
		"WEFT_SECRET", "WEFT_SECRET_FILE", "WEFT_TLS_CERT", "WEFT_TLS_KEY", "WEFT_TLS_CA", "WEFT_TLS_SERVER_NAME",
	}
)

func (h *host) addSettings(list *properties, localRank int) {
	for _, name := range env.Names() {
		switch value := strings.TrimSpace(h.getenv(name)); {
		case slices.Contains(placeVariables, name):
		case value != "" && slices.Contains(credentialVariables, name):
			list.addOfRank(sameSettings, name, "set")
		case name == "WEFT_DEVICES": // Each rank of a host may be given a card of its own.
			list.addOfRank(sameSettings, fmt.Sprint(name, " of local rank ", localRank), cmp.Or(value, unset))
		default:
			list.addOfRank(sameSettings, name, cmp.Or(value, unset))
		}
	}
	switch locked := h.process.locked.soft; {
	case len(h.cardsInUse()) == 0 || locked == unread:
	case locked == unlimited:
		list.addOfRank(sameSettings, "limit on locked memory", "unlimited")
	default:
		list.addOfRank(sameSettings, "limit on locked memory", units.FormatSize(locked))
	}
}

// maxProperty bounds each text of a Property, in bytes before escaping.
const maxProperty = 512

func (p Property) printable() Property {
	for _, text := range []*string{&p.Check, &p.Name, &p.Device, &p.Value} {
		*text = results.Printable((*text)[:min(len(*text), maxProperty)])
	}
	return p
}
