package results

import (
	"cmp"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

func (m *Machine) inspect() { m.read(rootFS{os.DirFS("/")}) }

// rootFS is a host's root file system. Its methods treat a file that cannot be read as empty.
type rootFS struct{ fs.FS }

func (r rootFS) text(name ...string) string {
	text, _ := fs.ReadFile(r.FS, path.Join(name...))
	return strings.TrimSpace(string(text))
}

func (r rootFS) glob(pattern ...string) []string {
	names, _ := fs.Glob(r.FS, path.Join(pattern...))
	return names
}

// field returns what follows a key and a separator on the first line that has them.
func field(text, key, separator string) string {
	for line := range strings.Lines(text) {
		if k, v, ok := strings.Cut(line, separator); ok && strings.TrimSpace(k) == key {
			return strings.TrimSpace(v)
		}
	}
	return ""
}

func (m *Machine) read(root rootFS) {
	m.OS = cmp.Or(strings.Trim(field(root.text("etc/os-release"), "PRETTY_NAME", "="), `"'`), m.OS)
	cpuinfo := root.text("proc/cpuinfo")
	m.CPU = field(cpuinfo, "model name", ":")
	if part := field(cpuinfo, "CPU part", ":"); m.CPU == "" && part != "" {
		m.CPU = "Arm implementer " + field(cpuinfo, "CPU implementer", ":") + ", part " + part
	}
	// runtime.NumCPU would count only the CPUs that this process may use.
	threads, cores := root.glob("sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings_list"), map[string]bool{}
	for _, siblings := range threads {
		cores[root.text(siblings)] = true
	}
	m.Cores, m.Threads = len(cores), len(threads)
	m.Governor = root.text("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
	m.NUMANodes = len(root.glob("sys/devices/system/node/node[0-9]*"))
	for _, dir := range root.glob("sys/class/infiniband/*") {
		m.RDMA = append(m.RDMA, root.device(dir))
	}
	for _, gpu := range root.glob("proc/driver/nvidia/gpus/*/information") {
		m.GPUs = append(m.GPUs, cmp.Or(field(root.text(gpu), "Model", ":"), "NVIDIA"))
	}
	m.GPUDriver = root.text("sys/module/nvidia/version")
}

func (r rootFS) device(dir string) RDMADevice {
	d := RDMADevice{
		Name: path.Base(dir), Model: r.text(dir, "hca_type"),
		Board: r.text(dir, "board_id"), Firmware: r.text(dir, "fw_ver"),
	}
	if width := r.text(dir, "device/current_link_width"); width != "" && width != "0" {
		d.PCIe = strings.TrimSuffix(r.text(dir, "device/current_link_speed"), " PCIe") + " x" + width
	}
	if node, err := strconv.Atoi(r.text(dir, "device/numa_node")); err == nil && node >= 0 {
		d.NUMANode = &node
	}
	for _, port := range r.glob(dir, "ports/[0-9]*") {
		number, _ := strconv.Atoi(path.Base(port))
		_, state, _ := strings.Cut(r.text(port, "state"), ": ") // The file holds a text such as "4: ACTIVE".
		d.Ports = append(d.Ports, RDMAPort{number, state, r.text(port, "rate"), r.text(port, "link_layer")})
	}
	return d
}
