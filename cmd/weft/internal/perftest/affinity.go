package perftest

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// This file binds the process to CPUs. Its memory follows, since the kernel puts a page on the NUMA node that first
// touches it.

// maxCPUs is the number of CPUs that an affinity mask holds.
const maxCPUs = 1024

// ParseCPUList reads a list in the kernel's form, such as 0-3,8, and returns its CPUs in order.
func ParseCPUList(text string) (cpus []int, _ error) {
	var named [maxCPUs]bool
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(strings.TrimSpace(part), "-")
		if !isRange {
			to = from
		}
		first, err := strconv.Atoi(from)
		last, other := strconv.Atoi(to)
		if errors.Join(err, other) != nil || first > last || last >= maxCPUs {
			return nil, fmt.Errorf("it must be a list of CPUs below %d, such as 0-3,8", maxCPUs)
		}
		for cpu := first; cpu <= last; cpu++ {
			named[cpu] = true
		}
	}
	for cpu, set := range named {
		if set {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// topology describes a host's CPUs. A list that cannot be read is empty.
type topology struct{ sysfs.Root }

func thisHost() topology { return topology{sysfs.Root{FS: os.DirFS("/")}} }

func (t topology) cpusOf(node int) []int {
	cpus, _ := ParseCPUList(t.Text("sys/devices/system/node", "node"+strconv.Itoa(node), "cpulist"))
	return cpus
}

// allowed returns the CPUs that the process may run on.
func (t topology) allowed() []int {
	cpus, _ := ParseCPUList(sysfs.After(t.Text("proc/self/status"), "Cpus_allowed_list:"))
	return cpus
}

// nodeFor returns the NUMA node to which a run on a device is bound by default, or Unset. A process that has been
// confined already, as by taskset or a launcher, stays where it is. So does one with more threads than the node has
// CPUs.
func (t topology) nodeFor(device string, threads int) int {
	node := t.Number(Unset, "sys/class/infiniband", device, "device/numa_node")
	online, _ := ParseCPUList(t.Text("sys/devices/system/cpu/online"))
	if node < 0 || len(t.allowed()) < len(online) || len(t.cpusOf(node)) < threads {
		return Unset
	}
	return node
}

// bindAsGiven carries out --pin_cores or --numa_node.
func (x *session) bindAsGiven() error {
	if x.Cores != nil {
		if err := sys.SetAffinity(x.Cores); err != nil {
			return fmt.Errorf("--pin_cores: %w", err)
		}
	}
	if x.NUMANode == Unset {
		return nil
	}
	host := thisHost()
	cpus, allowed := host.cpusOf(x.NUMANode), host.allowed()
	if cpus == nil {
		return fmt.Errorf("this host has no NUMA node %d (--numa_node) with CPUs; its nodes are %v",
			x.NUMANode, host.Numbers("node", "sys/devices/system/node"))
	}
	// A container may hold only some of the node's CPUs.
	if both := slices.DeleteFunc(allowed, func(cpu int) bool { return !slices.Contains(cpus, cpu) }); len(both) > 0 {
		cpus = both
	}
	if err := sys.SetAffinity(cpus); err != nil {
		return fmt.Errorf("--numa_node: %w", err)
	}
	x.node = x.NUMANode
	return nil
}

// bindToDevice binds the process to the device's NUMA node, unless the flags say otherwise.
func (x *session) bindToDevice() {
	if x.NoNUMA || x.Cores != nil || x.NUMANode != Unset {
		return
	}
	host := thisHost()
	node := host.nodeFor(x.port.Name, x.Threads)
	if node == Unset {
		return
	}
	if err := sys.SetAffinity(host.cpusOf(node)); err != nil {
		x.report.note(fmt.Sprintf("The run is not bound to NUMA node %d, which has %s: %v.", node, x.port.Name, err))
		return
	}
	x.node = node
}
