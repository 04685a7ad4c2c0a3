package topology

import (
	"path"
	"slices"
)

// HasFabric reports whether the host has an EFA, Slingshot or Omni-Path device, for which libfabric is the native
// library.
func (p *Process) HasFabric() bool {
	const dir = "sys/class/infiniband"
	return len(p.root.Names("sys/class/cxi")) > 0 || slices.ContainsFunc(p.root.Names(dir), func(name string) bool {
		driver := path.Base(p.root.Link(dir, name, "device/driver"))
		return driver == "efa" || driver == "hfi1"
	})
}
