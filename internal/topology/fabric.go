package topology

import (
	"path"
)

// Fabric returns the kernel driver of the host's EFA, Slingshot or Omni-Path devices, for which libfabric is the
// native library. It is empty if there are none.
func (p *Process) Fabric() string {
	if len(p.root.Names("sys/class/cxi")) > 0 {
		return "cxi"
	}
	const dir = "sys/class/infiniband"
	for _, name := range p.root.Names(dir) {
		if driver := path.Base(p.root.Link(dir, name, "device/driver")); driver == "efa" || driver == "hfi1" {
			return driver
		}
	}
	return ""
}
