package doctor

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/sys/sysfs"
	"github.com/weftcomm/weft/internal/topology"
)

// readHost gathers the facts that come from files. What it cannot read stays unknown.
func readHost(root fs.FS, environ []string, goos string) *host {
	f, h := files{sysfs.Root{FS: root}}, &host{linux: goos == "linux", environ: environ}
	h.process = f.process(h)
	h.release = f.Text("proc/sys/kernel/osrelease")
	_, _ = fmt.Sscanf(h.release, "%d.%d", &h.kernel[0], &h.kernel[1])
	h.governor = f.Text("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
	h.virtual = slices.Contains(strings.Fields(sysfs.After(f.Text("proc/cpuinfo"), "flags")), "hypervisor")
	h.peerMemory = f.Has("sys/module/nvidia_peermem") || f.Has("sys/kernel/mm/memory_peers/nv_mem")
	h.slingshot = len(f.Names("sys/class/cxi")) > 0
	h.cards, h.distances = f.cards(), topology.ReadNodes(f.Root)
	h.pci, h.nvidia = f.bus(h.cards)
	h.nvidia = h.nvidia || f.Has("proc/driver/nvidia/version") || f.Has("dev/nvidiactl")
	h.installedGPUs, h.gpuDriver = f.installedGPUs(), f.Text("sys/module/nvidia/version")
	return h
}

// files is a host's root file system.
type files struct{ sysfs.Root }
