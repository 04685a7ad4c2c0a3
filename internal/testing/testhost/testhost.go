// Package testhost makes up the files in which Linux describes a server's GPUs and cards.
package testhost

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing/fstest"

	"github.com/weftcomm/weft/internal/topology"
)

// Host is a root file system with two NUMA nodes of 32 CPUs each.
type Host struct {
	fstest.MapFS
	GPUs  []string // These are PCI addresses.
	Cards []string // These are links in sysfs.

	cardDirs []string
}

// New returns a host that has some PCIe switches, half of them on each node. Under each are that many GPUs and cards.
// The cards are named mlx5_0, mlx5_1 and so on.
func New(switches, gpus, cards int) *Host {
	h := &Host{MapFS: fstest.MapFS{}}
	h.Set("sys/devices/system/node/node0/distance", "10 32")
	h.Set("sys/devices/system/node/node1/distance", "32 10")
	h.Set("sys/devices/system/node/node0/cpumap", "00000000,ffffffff")
	h.Set("sys/devices/system/node/node1/cpumap", "ffffffff,00000000")
	h.Set("proc/self/status", "Cpus_allowed:\tffffffff,ffffffff")
	for s := range switches {
		for slot := range gpus + cards {
			bus := 16 * (s + 1)
			dir := fmt.Sprintf("sys/devices/pci0000:%02x/0000:%02x:01.0/0000:%02x:00.0/0000:%02x:%02x.0/0000:%02x:00.0",
				bus, bus, bus+1, bus+2, slot, bus+3+slot)
			h.link(path.Join(topology.PCIDir, path.Base(dir)), dir)
			h.Set(dir+"/numa_node", fmt.Sprint(2*s/switches))
			if slot < gpus {
				h.addGPU(dir)
			} else {
				h.addCard(dir)
			}
		}
	}
	return h
}

func (h *Host) addGPU(dir string) {
	address, n := path.Base(dir), len(h.GPUs)
	h.link("sys/bus/pci/drivers/nvidia/"+address, dir)
	h.Set("proc/driver/nvidia/gpus/"+address+"/information",
		fmt.Sprintf("Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-%dabc-def\nDevice Minor: \t %d", n, n))
	h.Set(fmt.Sprint("dev/nvidia", n), "")
	h.GPUs = append(h.GPUs, address)
}

func (h *Host) addCard(dir string) {
	name := fmt.Sprint("mlx5_", len(h.Cards))
	h.link("sys/class/infiniband/"+name, dir+"/infiniband/"+name)
	h.link(dir+"/infiniband/"+name+"/device", dir)
	h.cardDirs = append(h.cardDirs, dir+"/infiniband/"+name)
	h.Cards = append(h.Cards, "/sys/class/infiniband/"+name)
}

// Set writes a file of one or more lines. Its path must not lead through a link.
func (h *Host) Set(name, text string) { h.MapFS[name] = &fstest.MapFile{Data: []byte(text + "\n")} }

// SetOnCard writes a file under a card's folder in sysfs.
func (h *Host) SetOnCard(card int, name, text string) { h.Set(path.Join(h.cardDirs[card], name), text) }

// SetDriver gives a card a kernel driver.
func (h *Host) SetDriver(card int, driver string) {
	h.link(path.Join(h.cardDirs[card], "../../driver"), "sys/bus/pci/drivers/"+driver)
}

func (h *Host) link(name, target string) {
	toRoot := strings.Repeat("../", strings.Count(name, "/"))
	h.MapFS[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(toRoot + target)}
}

// Process returns a process on the host, whose environment has these entries of the form NAME=VALUE.
func (h *Host) Process(environ ...string) *topology.Process {
	return topology.NewProcess(h.MapFS, func(variable string) (string, bool) {
		for _, entry := range environ {
			if value, found := strings.CutPrefix(entry, variable+"="); found {
				return value, true
			}
		}
		return "", false
	})
}
