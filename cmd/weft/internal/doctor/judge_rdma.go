package doctor

import (
	"errors"
	"maps"
	"math/big"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/transport/providers"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
)

func (h *host) judgeRDMA() []Finding {
	if !h.permits("verbs") && !h.permits("ofi") {
		return []Finding{check{id: "rdma-devices"}.saw(Skipped, "WEFT_TRANSPORTS or WEFT_ENCRYPT rules RDMA out")}
	}
	cards := h.cardsInUse()
	all := slices.Concat(h.judgeDevices(), h.judgeNamedDevices(), h.judgeLibibverbs(), h.judgeLibfabric())
	for _, c := range cards {
		all = append(all, h.judgeAccess(c))
	}
	all = append(all, h.judgePorts()...)
	for _, c := range cards {
		all = append(all, h.judgePCIeLink(c)...)
	}
	return append(all, h.judgeCPUs()...)
}

func (h *host) judgeDevices() (all []Finding) {
	c := check{id: "rdma-devices"}
	var names []string
	for _, card := range h.cards {
		names = append(names, card.name)
		if card.manages {
			all = append(all, check{c.id, card.name}.saw(OK, "it only manages the NVSwitches, and is passed over"))
		}
		if card.iWARP {
			all = append(all, check{c.id, card.name}.saw(Note, "it speaks iWARP, which the verbs path does not").
				cure("Switch the card to RoCE, if it has that."))
		}
	}
	if h.slingshot {
		names = append(names, "Slingshot")
	}
	if len(names) > 0 {
		return append([]Finding{c.saw(OK, "%s", strings.Join(names, ", "))}, all...)
	}
	for _, address := range slices.Sorted(maps.Keys(h.pci)) {
		if module := h.pci[address].module; module != "" {
			return []Finding{c.saw(Warning, "the card at %s can do RDMA, but this process sees no RDMA device", address).
				cure("Run modprobe %s on the host. If rdma system says netns exclusive, "+
					"move the device into this network namespace.", module)}
		}
	}
	return []Finding{c.saw(Skipped, "this host has no RDMA device")}
}

// judgeNamedDevices finds the entries of WEFT_DEVICES that match nothing.
func (h *host) judgeNamedDevices() (all []Finding) {
	for _, d := range h.devices() {
		if d.Name == providers.NoDevice {
			continue
		}
		if !h.permits("verbs") || slices.ContainsFunc(h.cards, func(c card) bool { return c.has(d) }) {
			continue
		}
		status := Warning
		if len(h.cards) > 0 && h.whyUnusable("verbs") != "" {
			status = Failure
		}
		all = append(all, check{"rdma-devices", d.Name}.
			saw(status, "WEFT_DEVICES names a device, port or GID index that this host lacks").
			cure("Take the names from ibv_devinfo -v, or unset WEFT_DEVICES."))
	}
	return all
}

func (c card) has(d verbs.Device) bool {
	return c.name == d.Name && slices.ContainsFunc(c.ports, func(p port) bool {
		hasGID := d.GIDIndex < 0 || slices.ContainsFunc(p.gids, func(g gid) bool { return g.index == d.GIDIndex })
		return (d.Port < 0 || d.Port == p.number) && hasGID
	})
}

const installVerbs = "libibverbs1 and ibverbs-providers on Debian and Ubuntu, libibverbs on RHEL"

func (h *host) judgeLibibverbs() []Finding {
	c := check{id: "libibverbs"}
	switch {
	case errors.As(h.verbsErr, new(hungError)):
		return []Finding{c.saw(Failure, "opening the devices: %v", h.verbsErr).cure(hungDriver)}
	case h.verbsErr != nil && h.getenv("WEFT_LIBIBVERBS") != "":
		return []Finding{c.saw(Failure, "%v", h.verbsErr).
			cure("Point WEFT_LIBIBVERBS at a libibverbs.so.1 of rdma-core 32 or later, or unset it.")}
	case h.verbsErr != nil:
		return []Finding{c.saw(Failure, "%v", h.verbsErr).
			cure("Install rdma-core 32 or later (%s), and use a build of Weft without the noffi tag. "+
				"To do without RDMA, set WEFT_TRANSPORTS=shm,tcp.", installVerbs)}
	case h.verbs != nil:
		return []Finding{c.saw(OK, "it opens, and is of rdma-core 32 or later")}
	}
	return nil
}

func (h *host) judgeLibfabric() []Finding {
	c, reason := check{id: "libfabric"}, h.whyUnusable("ofi")
	needed := h.slingshot || h.getenv("FI_PROVIDER") != "" || slices.ContainsFunc(h.cards, card.needsFabric)
	switch {
	case !needed || !h.permits("ofi"):
		return nil
	case h.pathsErr != nil:
		return []Finding{c.saw(Unknown, "the paths could not be tried")}
	case reason == "":
		return []Finding{c.saw(OK, "it opens, and has a provider with reliable datagrams")}
	case strings.Contains(reason, "cannot be opened"):
		return []Finding{c.saw(Failure, "%s", reason).
			cure("Install libfabric, or set WEFT_LIBFABRIC to its path. AWS's installer puts it under /opt/amazon/efa.")}
	}
	return []Finding{c.saw(Failure, "%s", reason).
		cure("See what fi_info -t FI_EP_RDM lists. Install a libfabric that has this fabric's provider, " +
			"or correct FI_PROVIDER.")}
}

// judgeAccess checks each step from the kernel's device to an open one: the uverbs device, its file, a
// provider, and permission.
func (h *host) judgeAccess(card card) Finding {
	c, file := check{"device-access", card.name}, "/dev/infiniband/"+card.file
	device, listed := h.verbs[card.name]
	// A container is often given only some of a host's cards, so a missing one is only a warning if another opens.
	status := Failure
	opens := func(o verbsDevice) bool { return o.err == nil }
	if len(h.devices()) == 0 && slices.ContainsFunc(slices.Collect(maps.Values(h.verbs)), opens) {
		status = Warning
	}
	give := "Have udev make the file on the host, and pass it in if this is a sandbox."
	switch h.process.container {
	case "":
	case kubernetes:
		give = "Request the card as a resource, from an RDMA or EFA device plugin."
	default:
		give = "Start the container with --device /dev/infiniband."
	}
	switch {
	case card.file == "":
		return c.saw(status, "the kernel offers programs no access to it").cure("Run modprobe ib_uverbs on the host.")
	case !card.hasFile:
		return c.saw(status, "the kernel has the device, but %s is missing", file).cure("%s", give)
	case h.verbsErr != nil:
		return c.saw(Unknown, "%s is there, and cannot be tried without libibverbs", file)
	case !listed:
		return c.saw(status, "libibverbs has no provider for it").
			cure("Install the providers (%s) from the same release of rdma-core as the library.", installVerbs)
	case device.err != nil && h.process.container != "":
		return c.saw(status, "%s does not open: %v", file, device.err).cure("%s Mounting the file is not enough.", give)
	case device.err != nil:
		return c.saw(status, "%s does not open: %v", file, device.err).
			cure("Let this user read and write it, as rdma-core's udev rules do. Failing that, look in dmesg.")
	}
	return c.saw(OK, "%s opens", file)
}

func (h *host) judgePCIeLink(card card) []Finding {
	c, d := check{"pcie-link", card.name}, h.pci[card.address]
	switch {
	case d.width <= 0 || d.maxWidth <= 0 || d.maxWidth > 32: // A virtual function has no link of its own.
		return nil
	case d.width < d.maxWidth:
		return []Finding{c.saw(Warning, "it has %d lanes of the %d that it could use", d.width, d.maxWidth).
			cure("Move the card to a slot with %d lanes, or seat it again.", d.maxWidth)}
	}
	return []Finding{c.saw(OK, "all %d lanes", d.width)}
}

// judgeCPUs warns if none of the process's CPUs is on the NUMA node of any card.
func (h *host) judgeCPUs() []Finding {
	c := check{id: "cpu-distance"}
	var far []Finding
	for _, card := range h.activeCards() {
		d := h.pci[card.address]
		if d.CPUs == nil || d.CPUs.Sign() == 0 || d.Node < 0 || h.process.cpus == nil {
			continue
		}
		if new(big.Int).And(d.CPUs, h.process.cpus).Sign() != 0 {
			return []Finding{c.saw(OK, "this process may run on NUMA node %d, with %s", d.Node, card.name)}
		}
		far = []Finding{c.saw(Warning, "none of this process's CPUs is on a card's NUMA node").
			cure("Run it near one: numactl --cpunodebind=%d for %s.", d.Node, card.name)}
	}
	return far
}
