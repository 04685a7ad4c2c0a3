package perftest

import (
	"errors"
	"fmt"
	"strings"

	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// CUDAMemory is the kind of memory of a run with a GPU.
type CUDAMemory uint8

// The kinds. SystemMemory is the host's, which some GPUs share.
const (
	DeviceMemory CUDAMemory = iota
	ManagedMemory
	SystemMemory
)

// gpuPage is the unit in which a GPU's memory is shared with another device.
const gpuPage = 2 << 20

func (s *MemorySettings) usesCUDA() bool { return s.GPU != Unset || s.GPUAddress != "" }
func (s *MemorySettings) onGPU() bool    { return s.usesCUDA() && s.CUDAMemory != SystemMemory }

// memoryKind names the buffer's kind as weft perf does.
func (s *MemorySettings) memoryKind() string {
	switch {
	case !s.onGPU():
		return "host"
	case s.CUDAMemory == ManagedMemory:
		return "cuda-managed"
	}
	return "cuda"
}

// ParsePCIAddress returns an address as Linux writes it. It takes the forms that CUDA does: the domain may be longer,
// as nvidia-smi prints it, and either the domain or the function may be left out.
func ParsePCIAddress(text string) (string, error) {
	if strings.Count(text, ":") == 1 {
		text = "0:" + text
	}
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	var domain, bus, slot, function uint32
	if _, err := fmt.Sscanf(text+"\n", "%x:%x:%x.%x\n", &domain, &bus, &slot, &function); err != nil {
		return "", errors.New("it must be a PCI address, such as 0000:3b:00.0")
	}
	return fmt.Sprintf("%04x:%02x:%02x.%x", domain, bus, slot, function), nil
}

// findGPU returns the number of the GPU at a PCI address.
func findGPU(address string) (int, error) {
	all, err := libcuda.List()
	if err != nil {
		return 0, fmt.Errorf("--use_cuda_bus_id: %w", err)
	}
	var addresses []string
	for ordinal, g := range all {
		if g.Address == address {
			return ordinal, nil
		}
		addresses = append(addresses, g.Address)
	}
	return 0, fmt.Errorf("no GPU is at %s (--use_cuda_bus_id); this process sees those at %v", address, addresses)
}

func (m *memory) onGPU(d *ibverbs.Device, s *Settings, size int) (registration, error) {
	device, err := gpu.Open(m.ordinal)
	if err != nil {
		return nil, err
	}
	kind, whole := gpu.OnDevice, roundUp(size, gpuPage)
	if s.CUDAMemory == ManagedMemory {
		kind = gpu.Managed
	}
	m.device, err = device.Alloc(kind, whole)
	if err != nil {
		return nil, err
	}
	m.address = m.device.Address
	if !s.DMABuf {
		return m.byAddress(d), nil
	}
	register := d.RegisterDMABuf
	if s.DataDirect {
		register = d.RegisterDataDirect
	}
	return func(offset, size int, a ibverbs.Access) (ibverbs.MR, error) {
		fd, err := device.ExportDMABuf(m.address, whole, s.PCIeMapping || s.DataDirect)
		if err != nil {
			return ibverbs.MR{}, err
		}
		defer sys.Close(fd)
		return register(fd, offset, size, uint64(m.address)+uint64(offset), a)
	}, nil
}
