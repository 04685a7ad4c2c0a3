package topology

import (
	"hash/crc32"
	"io/fs"
	"math/big"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// Process is where a process is on its host. It is safe for concurrent use.
type Process struct {
	root    sysfs.Root
	lookup  func(variable string) (string, bool)
	mayOpen func(file string) bool

	nodes   func() Nodes
	allGPUs func() []string // These are the PCI addresses of the host's GPUs, in order.
	visible func() []string // These are the ones that CUDA would show, by ordinal.
	devices sync.Map        // It holds the Device of each name that has been found on the bus.

	mu     sync.Mutex
	rank   int      // It is -1 until SetLocalRank is called.
	opened []string // These are the PCI addresses of the GPUs that the process has opened.
}

// Self is this process. A test may replace it before it opens a node.
var Self = func() *Process {
	p := NewProcess(os.DirFS("/"), os.LookupEnv)
	// A control group's rules for devices apply to access too, which does not wake the GPU as opening it would.
	p.mayOpen = func(file string) bool { return unix.Access("/"+file, unix.R_OK) == nil }
	return p
}()

// NewProcess returns a process that has these files and this environment.
func NewProcess(root fs.FS, lookupEnv func(string) (string, bool)) *Process {
	p := &Process{root: sysfs.Root{FS: root}, lookup: lookupEnv, rank: -1}
	p.mayOpen = func(file string) bool { return p.root.Has(file) }
	p.nodes = sync.OnceValue(func() Nodes { return ReadNodes(p.root) })
	p.allGPUs = sync.OnceValue(p.readAllGPUs)
	p.visible = sync.OnceValue(p.readVisibleGPUs)
	return p
}

// SetLocalRank gives this process's rank among those of its job on this host. It counts for later connections.
// Without it, the launchers' variables give the rank.
func SetLocalRank(rank int) { Self.SetLocalRank(rank) }

// NoteGPU records that this process has opened the GPU with that PCI address. It counts for later connections.
func NoteGPU(address string) { Self.NoteGPU(address) }

// SetLocalRank is the function of that name, for p.
func (p *Process) SetLocalRank(rank int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rank = max(rank, -1)
}

// NoteGPU is the function of that name, for p.
func (p *Process) NoteGPU(address string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Contains(p.opened, address) {
		p.opened = append(p.opened, address)
	}
}

// HasGPU reports whether the process has opened a GPU.
func (p *Process) HasGPU() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.opened) > 0
}

// IsPlaced reports whether the process has a local rank or a GPU, by which it differs from its neighbours.
func (p *Process) IsPlaced() bool {
	rank := p.localRank()
	return rank >= 0 || len(p.gpus(rank)) > 0
}

// Root returns the host's files.
func (p *Process) Root() sysfs.Root { return p.root }

// Device is ReadDevice, which reads a device on the bus only once.
func (p *Process) Device(name string) Device {
	if d, known := p.devices.Load(name); known {
		return d.(Device)
	}
	d := ReadDevice(p.root, name)
	if d.Address != "" {
		p.devices.Store(name, d)
	}
	return d
}

// Distance returns how far a card is from a GPU. Both are named as for ReadDevice.
func (p *Process) Distance(gpu, card string) Distance {
	return p.nodes().Distance(p.Device(gpu), p.Device(card))
}

// rankVariables are those in which launchers give the local rank. A launcher that can run under another is
// ahead of it.
var rankVariables = []string{
	"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
	"PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID",
}

// localRank returns the local rank, or -1 if the process has none.
func (p *Process) localRank() int {
	p.mu.Lock()
	rank := p.rank
	p.mu.Unlock()
	if rank >= 0 {
		return rank
	}
	for _, variable := range rankVariables {
		text, _ := p.lookup(variable)
		if n, err := strconv.ParseUint(text, 10, 16); err == nil {
			return int(n)
		}
	}
	return -1
}

// gpus returns the GPUs that the process has opened, or else the one that it is likely to open, if any.
func (p *Process) gpus(rank int) []string {
	p.mu.Lock()
	opened := slices.Clone(p.opened)
	p.mu.Unlock()
	if len(opened) > 0 {
		return opened
	}
	visible := p.visible()
	if len(visible) == 1 || len(visible) > 1 && rank >= 0 {
		return []string{visible[max(rank, 0)%len(visible)]}
	}
	return nil
}

func (p *Process) readAllGPUs() []string {
	names := p.root.Names("sys/bus/pci/drivers/nvidia")
	return slices.DeleteFunc(names, func(name string) bool { return !pciAddress.MatchString(name) })
}

// readVisibleGPUs does without CUDA, which takes seconds to start. CUDA numbers the GPUs whose files the process
// may open, and puts those of one model in the order of their addresses.
func (p *Process) readVisibleGPUs() (visible []string) {
	var usable, uuids []string
	for _, address := range p.allGPUs() {
		text := p.root.Text("proc/driver/nvidia/gpus", address, "information")
		if minor := sysfs.After(text, "Device Minor:"); minor != "" && p.mayOpen("dev/nvidia"+minor) {
			usable = append(usable, address)
			uuids = append(uuids, sysfs.After(text, "GPU UUID:"))
		}
	}
	list, isSet := p.lookup("CUDA_VISIBLE_DEVICES")
	if !isSet {
		return usable
	}
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		i, err := strconv.Atoi(entry)
		if err != nil {
			i = slices.IndexFunc(uuids, func(uuid string) bool { return entry != "" && strings.HasPrefix(uuid, entry) })
		}
		if i < 0 || i >= len(usable) {
			break // CUDA ignores the entries from the first invalid one on.
		}
		visible = append(visible, usable[i])
	}
	return visible
}

// places returns the devices from which distances are measured: the GPUs, or else one that stands for each NUMA
// node on which the process may run.
func (p *Process) places(gpus []string) (all []Device) {
	for _, address := range gpus {
		if d := p.Device(address); d.Address != "" {
			all = append(all, d)
		}
	}
	if len(all) > 0 {
		return all
	}
	allowed := sysfs.Mask(sysfs.After(p.root.Text("proc/self/status"), "Cpus_allowed:"))
	for _, node := range p.root.Numbers("node", nodesDir) {
		cpus := sysfs.Mask(p.root.Text(nodesDir, "node"+strconv.Itoa(node), "cpumap"))
		if allowed != nil && cpus != nil && new(big.Int).And(allowed, cpus).Sign() != 0 {
			all = append(all, Device{Node: node})
		}
	}
	return all
}

// turn returns a number in which this process is likely to differ from the others that are as near to the same
// cards. A GPU's position counts first, since containers with one GPU each may all have the local rank 0.
func (p *Process) turn(rank int, gpus []string) int {
	if len(gpus) > 0 {
		if i := slices.Index(p.allGPUs(), gpus[0]); i >= 0 {
			return i + max(rank, 0)/len(p.allGPUs())
		}
	}
	if rank >= 0 {
		return rank
	}
	// The first processes of containers have the same ID, but seldom the same host name.
	name, _ := os.Hostname()
	return int(crc32.ChecksumIEEE([]byte(name))>>8) + os.Getpid()
}
