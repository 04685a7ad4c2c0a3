// Package topology says which network cards are nearest to this process.
//
// bus.go reads where devices are on the PCIe bus, and measures the distance between two. process.go finds where
// the process is: at its GPUs, or else at its NUMA nodes. order.go puts cards in the order in which to use them.
package topology

import (
	"cmp"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// PCIDir is the folder that has a link to each PCI device, under its address.
const PCIDir = "sys/bus/pci/devices"

const nodesDir = "sys/devices/system/node"

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// Device is one function on the PCIe bus.
type Device struct {
	Address string   // Its PCI address, or empty for a software device.
	Bridges []string // The addresses of the bridges above it, from the root port down.
	Node    int      // Its NUMA node, or -1 if that is unknown.
	CPUs    *big.Int // The mask of its local CPUs, or nil if that is unknown.
}

// ReadDevice finds a device. name is its PCI address, or its link in sysfs, such as /sys/class/infiniband/mlx5_0.
func ReadDevice(root sysfs.Root, name string) Device {
	link := root.Link(strings.TrimPrefix(name, "/"))
	if pciAddress.MatchString(name) {
		link = root.Link(PCIDir, name)
	}
	chain := slices.DeleteFunc(strings.Split(link, "/"), func(part string) bool { return !pciAddress.MatchString(part) })
	if len(chain) == 0 {
		return Device{Node: -1}
	}
	last := len(chain) - 1
	return Device{
		Address: chain[last],
		Bridges: chain[:last],
		Node:    root.Number(-1, PCIDir, chain[last], "numa_node"),
		CPUs:    sysfs.Mask(root.Text(PCIDir, chain[last], "local_cpus")),
	}
}

// SharedBridges returns the number of bridges that lie above both devices.
func SharedBridges(a, b Device) (n int) {
	for n < min(len(a.Bridges), len(b.Bridges)) && a.Bridges[n] == b.Bridges[n] {
		n++
	}
	return n
}

// Distance says how far a card is from a GPU or a process. Less is nearer. Below SameNode the two are under one
// PCIe switch, and it counts the bridges from the GPU up to where their paths meet. Above SameNode they are on two
// NUMA nodes, and the excess is the firmware's distance between those.
type Distance int

// SameNode is the distance between devices of one NUMA node that share no switch. It also stands for an
// unknown distance.
const SameNode Distance = 16

// remoteNode is the kernel's default distance between two NUMA nodes. Those of one socket have less.
const remoteNode = 20

// SharesSwitch reports whether the two are under one PCIe switch.
func (d Distance) SharesSwitch() bool { return d < SameNode }

// CrossesSockets reports whether the two are on different processors, where GPUDirect is slow or fails.
func (d Distance) CrossesSockets() bool { return d >= SameNode+remoteNode }

// Nodes holds the distance between each two NUMA nodes.
type Nodes map[[2]int]int

// ReadNodes reads the distances that the firmware gives.
func ReadNodes(root sysfs.Root) Nodes {
	all, nodes := Nodes{}, root.Numbers("node", nodesDir)
	for _, from := range nodes {
		row := strings.Fields(root.Text(nodesDir, "node"+strconv.Itoa(from), "distance"))
		for i, text := range row[:min(len(row), len(nodes))] {
			all[[2]int{from, nodes[i]}], _ = strconv.Atoi(text)
		}
	}
	return all
}

// Distance returns how far a card is from a GPU.
func (n Nodes) Distance(gpu, card Device) Distance {
	if shared := SharedBridges(gpu, card); shared > 0 {
		return min(Distance(len(gpu.Bridges)-shared), SameNode-1)
	}
	if gpu.Node < 0 || card.Node < 0 || gpu.Node == card.Node {
		return SameNode
	}
	return SameNode + Distance(cmp.Or(max(n[[2]int{gpu.Node, card.Node}], 0), remoteNode))
}
