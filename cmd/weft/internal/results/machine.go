package results

import (
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
)

// Machine describes the host that wrote a Document. What could not be learned is left out.
type Machine struct {
	Host      string       `json:"host"`
	OS        string       `json:"os,omitempty"`
	Kernel    string       `json:"kernel,omitempty"`
	Arch      string       `json:"arch,omitempty"`
	CPU       string       `json:"cpu,omitempty"`
	Cores     int          `json:"cores,omitempty"`
	Threads   int          `json:"hardware_threads,omitempty"`
	Governor  string       `json:"governor,omitempty"` // The frequency governor of the first CPU.
	Memory    uint64       `json:"memory_bytes,omitempty"`
	NUMANodes int          `json:"numa_nodes,omitempty"`
	RDMA      []RDMADevice `json:"rdma_devices,omitempty"`
	GPUs      []string     `json:"gpus,omitempty"` // The model of each GPU.
	GPUDriver string       `json:"gpu_driver,omitempty"`
}

// RDMADevice describes an RDMA device, with the values that /sys gives.
type RDMADevice struct {
	Name     string     `json:"name"`
	Model    string     `json:"model,omitempty"`
	Board    string     `json:"board,omitempty"`
	Firmware string     `json:"firmware,omitempty"`
	PCIe     string     `json:"pcie,omitempty"` // The speed and width of its PCIe link.
	NUMANode *int       `json:"numa_node,omitempty"`
	Ports    []RDMAPort `json:"ports,omitempty"`
}

// RDMAPort is a port of an RDMADevice.
type RDMAPort struct {
	Number    int    `json:"number"`
	State     string `json:"state,omitempty"`
	Rate      string `json:"rate,omitempty"`
	LinkLayer string `json:"link_layer,omitempty"`
}

// ThisMachine describes the host. It only asks the kernel, and opens no device or library.
func ThisMachine() Machine {
	m := Machine{OS: runtime.GOOS, Arch: runtime.GOARCH, Memory: sys.Memory()}
	m.Host, _ = os.Hostname() // Like every other field, it stays empty if it is unknown.
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		m.Kernel = unix.ByteSliceToString(name.Sysname[:]) + " " + unix.ByteSliceToString(name.Release[:])
	}
	m.inspect()
	return m
}

// ProcessCPUTime returns this process's user and system time.
func ProcessCPUTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only for a bad argument.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
