package perftest

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// memory is the test's one registered buffer. It holds a source slot for each QP, and then a target slot for each.
type memory struct {
	ibverbs.MR
	address uintptr
	slot    int
	relaxed bool

	host   []byte
	device *gpu.Memory
}

// gpuPage is the unit in which a GPU's memory is shared with another device.
const gpuPage = 2 << 20

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// layout returns the size of one slot, and of the whole buffer.
func (s *Settings) layout(cycle int) (slot, size int) {
	slot = roundUp(max(s.Size, cycle)+s.headroom(), cycle)
	return slot, 2 * s.Pairs * slot
}

// checkPageSize returns an error on a server if the client's page size would enlarge the buffer past
// --max-memory. The page size is the only way in which a client can add to the server's memory.
func (s *Settings) checkPageSize(cycle int) error {
	_, own := s.layout(os.Getpagesize())
	if _, size := s.layout(cycle); !s.client() && size > max(own, s.MaxMemory) {
		return fmt.Errorf("its pages of %d bytes would make the buffers %d MiB, and --max-memory allows %d MiB",
			cycle, size>>20, s.MaxMemory>>20)
	}
	return nil
}

// open allocates and registers the buffer. The caller must call free, even if it fails.
func (m *memory) open(d *ibverbs.Device, s *Settings, t agreement) error {
	slot, size := s.layout(t.cycle)
	m.slot = slot
	allocate := m.onHost
	if s.GPU != Unset {
		allocate = m.onGPU
	}
	register, err := allocate(d, s, size)
	if err != nil {
		return fmt.Errorf("allocating %d MiB for %d queue pairs (-q, -s): %w", size>>20, s.Pairs, err)
	}
	// ib_write_lat polls a message's last byte, which must not arrive before the others, so it gets no relaxed
	// ordering. perftest keeps that rule with --write_with_imm too.
	m.relaxed = !s.Strict && s.Program != Program{Write, true}
	access := ibverbs.LocalWrite | s.access()
	if m.relaxed {
		m.MR, err = register(access | ibverbs.Relaxed)
		m.relaxed = !errors.Is(err, syscall.EOPNOTSUPP) && !errors.Is(err, syscall.EINVAL)
	}
	if !m.relaxed {
		m.MR, err = register(access)
	}
	switch {
	case err == nil:
		return nil
	case s.DMABuf:
		return fmt.Errorf("%s cannot register the GPU's memory as a dma-buf: %w", d.Name, err)
	case s.GPU != Unset:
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

type registration func(ibverbs.Access) (ibverbs.MR, error)

func (m *memory) onHost(d *ibverbs.Device, s *Settings, size int) (_ registration, err error) {
	if have := sys.Memory(); have != 0 && uint64(size) > have {
		return nil, fmt.Errorf("this host has %d MiB", have>>20)
	}
	m.host, err = sys.MapPrivate(size)
	if err != nil {
		return nil, err
	}
	m.address = mem.AddressOf(m.host)
	if !s.pollsLastByte() {
		filled, _ := rand.Read(m.host[:min(size, 1<<20)]) // rand.Read never fails.
		for filled < size {
			filled += copy(m.host[filled:], m.host[:filled])
		}
	}
	return m.byAddress(d, size), nil
}

func (m *memory) byAddress(d *ibverbs.Device, size int) registration {
	return func(a ibverbs.Access) (ibverbs.MR, error) {
		return d.Register(m.address, size, uint64(m.address), a)
	}
}

func (m *memory) onGPU(d *ibverbs.Device, s *Settings, size int) (registration, error) {
	device, err := gpu.Open(s.GPU)
	if err != nil {
		return nil, err
	}
	size = roundUp(size, gpuPage)
	m.device, err = device.Alloc(gpu.OnDevice, size)
	if err != nil {
		return nil, err
	}
	m.address = m.device.Address
	if !s.DMABuf {
		return m.byAddress(d, size), nil
	}
	return func(a ibverbs.Access) (ibverbs.MR, error) {
		fd, err := device.DMABuf(m.address, size)
		if err != nil {
			return ibverbs.MR{}, err
		}
		defer sys.Close(fd)
		return d.RegisterDMABuf(fd, 0, size, uint64(m.address), a)
	}, nil
}

func (m *memory) free() {
	m.Close()
	if m.host != nil {
		sys.Unmap(m.host)
	}
	if m.device != nil {
		_ = m.device.Free() // A failure here does not change the results.
	}
}
