package perftest

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// MemorySettings says where the test's buffer lies, and how it is registered.
type MemorySettings struct {
	GPU        int
	GPUAddress string // A PCI address, which picks the GPU in place of its number.
	CUDAMemory CUDAMemory

	DMABuf, PCIeMapping, DataDirect bool

	HugePages    bool
	MappedFile   string
	MappedOffset int64
	PayloadFile  string

	Strict      bool // The device may not reorder its writes over PCIe.
	OnDemand    bool
	RegionPerQP bool
	NullMR      bool // The device reads zeros and discards what arrives, in place of reaching the buffer.
}

// memory is the test's one buffer. It holds a source slot and then a target slot for each QP.
type memory struct {
	address uintptr
	slot    int
	regions []ibverbs.MR // There is one for the whole buffer, or one for each QP.
	relaxed bool

	host    []byte
	payload []byte // The pattern of --payload_file_path.

	ordinal int // The GPU's number.
	device  *gpu.Memory
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// layout returns the size of one slot, and of the whole buffer.
func (s *Settings) layout(cycle int) (slot, size int) {
	slot = roundUp(max(s.Size, cycle)+s.headroom(), cycle)
	if s.Validate {
		slot = roundUp(s.validationSlot(), cycle)
	}
	return slot, 2 * s.Pairs * slot
}

// slotsOf returns the addresses of QP i's slots.
func (m *memory) slotsOf(i int) (source, target uintptr) {
	source = m.address + uintptr(2*i*m.slot)
	return source, source + uintptr(m.slot)
}

func (m *memory) regionOf(i int) ibverbs.MR { return m.regions[i%len(m.regions)] }

// checkPageSize returns an error on a server if the client's page size would enlarge the buffer past
// --max-memory.
func (s *Settings) checkPageSize(cycle int) error {
	_, own := s.layout(os.Getpagesize())
	if _, size := s.layout(cycle); !s.client() && size > max(own, s.MaxMemory) {
		return fmt.Errorf("its pages of %d bytes would make the buffers %d MiB, and --max-memory allows %d MiB",
			cycle, size>>20, s.MaxMemory>>20)
	}
	return nil
}

// prepare reads the payload, and finds the GPU.
func (m *memory) prepare(s *Settings) (err error) {
	if s.PayloadFile != "" {
		if m.payload, err = readPayload(s.PayloadFile); err != nil {
			return fmt.Errorf("--payload_file_path: %w", err)
		}
	}
	m.ordinal = s.GPU
	if s.GPUAddress != "" {
		m.ordinal, err = findGPU(s.GPUAddress)
	}
	return err
}

// registration registers the bytes at an offset in the buffer.
type registration func(offset, size int, a ibverbs.Access) (ibverbs.MR, error)

// open allocates and registers the buffer. The caller must call free, even if it fails.
func (m *memory) open(d *ibverbs.Device, s *Settings, t agreement, note func(string)) (err error) {
	slot, size := s.layout(t.cycle)
	m.slot = slot
	register := m.byAddress(d)
	if s.onGPU() {
		register, err = m.onGPU(d, s, size)
	} else {
		err = m.onHost(s, size, note)
	}
	if err != nil {
		return fmt.Errorf("allocating %d MiB for %d queue pairs (-q, -s): %w", size>>20, s.Pairs, err)
	}
	if s.NullMR {
		region, err := d.NewNullMR()
		if err != nil {
			return fmt.Errorf("%s has no null memory region (--use-null-mr), as mlx5 cards have: %w", d.Name, err)
		}
		m.regions = []ibverbs.MR{region}
		return nil
	}
	// ib_write_lat polls a message's last byte, which must not arrive before the others, so it gets no relaxed
	// ordering. perftest keeps that rule with --write_with_imm too.
	m.relaxed = !s.Strict && s.Program != Program{Write, true}
	each := size
	if s.RegionPerQP {
		each = 2 * slot
	}
	for offset := 0; offset < size; offset += each {
		if err := m.addRegion(register, s, offset, each); err != nil {
			return s.cannotRegister(d, size, err)
		}
	}
	return nil
}

func (m *memory) addRegion(register registration, s *Settings, offset, size int) (err error) {
	access := ibverbs.LocalWrite | s.access()
	if s.OnDemand {
		access |= ibverbs.OnDemand
	}
	var region ibverbs.MR
	if m.relaxed {
		region, err = register(offset, size, access|ibverbs.Relaxed)
		m.relaxed = !errors.Is(err, syscall.EOPNOTSUPP) && !errors.Is(err, syscall.EINVAL)
	}
	if !m.relaxed {
		region, err = register(offset, size, access)
	}
	if err == nil {
		m.regions = append(m.regions, region)
	}
	return err
}

func (s *Settings) cannotRegister(d *ibverbs.Device, size int, err error) error {
	switch {
	case s.DataDirect:
		return fmt.Errorf("%s cannot register the GPU's memory for Data Direct: %w; "+
			"that needs a ConnectX-8 with the interface turned on, so try without --use_data_direct", d.Name, err)
	case s.DMABuf:
		return fmt.Errorf("%s cannot register the GPU's memory as a dma-buf: %w", d.Name, err)
	case s.OnDemand:
		return fmt.Errorf("%s cannot register the memory for on-demand paging (--odp): %w", d.Name, err)
	case s.onGPU():
		return fmt.Errorf("%s cannot register the GPU's memory: %w; load nvidia-peermem, or add --use_cuda_dmabuf",
			d.Name, err)
	}
	return fmt.Errorf("%s cannot register the memory: %w", d.Name, ibverbs.Explain(err, "the test", size))
}

// access returns the remote access that the test's verb needs.
func (s *Settings) access() ibverbs.Access {
	return map[Verb]ibverbs.Access{
		Write: ibverbs.RemoteWrite, Read: ibverbs.RemoteRead, Atomic: ibverbs.RemoteAtomic,
	}[s.Verb]
}

// headroom returns the bytes that precede a message in a receive buffer: the global routing header, for UD.
func (s *Settings) headroom() int {
	if s.Service == ibverbs.UD {
		return ibverbs.RouteHeader
	}
	return 0
}

func (m *memory) byAddress(d *ibverbs.Device) registration {
	return func(offset, size int, a ibverbs.Access) (ibverbs.MR, error) {
		address := m.address + uintptr(offset)
		return d.Register(address, size, uint64(address), a)
	}
}

func (m *memory) free() {
	for _, region := range m.regions {
		region.Close()
	}
	if m.host != nil {
		sys.Unmap(m.host)
	}
	if m.device != nil {
		_ = m.device.Free() // A failure here does not change the results.
	}
}
