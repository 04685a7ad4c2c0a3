package doctor

import (
	"cmp"
	"strings"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// installedGPUs lists the GPUs that NVIDIA's driver has, whichever this process may use.
func (f files) installedGPUs() (all []installedGPU) {
	const dir = "proc/driver/nvidia/gpus"
	for _, address := range f.Names(dir) {
		about := f.Text(dir, address, "information")
		g := installedGPU{address: address, model: cmp.Or(sysfs.After(about, "Model:"), "NVIDIA")}
		// The driver shows question marks until some process has opened the GPU.
		if vbios := sysfs.After(about, "Video BIOS:"); !strings.Contains(vbios, "?") {
			g.vbios = vbios
		}
		all = append(all, g)
	}
	return all
}
