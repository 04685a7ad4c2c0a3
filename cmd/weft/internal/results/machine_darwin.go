package results

import "golang.org/x/sys/unix"

func (m *Machine) inspect() {
	if version, err := unix.Sysctl("kern.osproductversion"); err == nil {
		m.OS = "macOS " + version
	}
	m.CPU, _ = unix.Sysctl("machdep.cpu.brand_string")
	cores, _ := unix.SysctlUint32("hw.physicalcpu")
	threads, _ := unix.SysctlUint32("hw.logicalcpu")
	m.Cores, m.Threads = int(cores), int(threads)
}
