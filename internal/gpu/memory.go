package gpu

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// Kind is a kind of memory.
type Kind uint8

// The kinds of memory, as package cuda describes them.
const (
	OnDevice Kind = iota + 1
	Pinned
	Managed
)

// Memory is an allocation, or part of one that another library owns.
type Memory struct {
	mem.Allocation
	Kind Kind

	device *Device
	free   func() error // This needs the context to be current. It is nil if another library owns the memory.
	export mem.Export   // Pinned memory has it from the start, and device memory once it has been shared.
	refs   int          // This counts the owner, and the peers that may map the memory. device.ipc.mu guards it.
}

// fileIDs numbers the memfd files of pinned memory. Their IDs have the top bit set, unlike the driver's.
var fileIDs atomic.Uint64

// blockSize is the unit in which the driver maps memory. It cuts allocations of other sizes
// from common blocks, and a peer that maps one of those can reach the whole block.
const blockSize = 2 << 20

// Alloc allocates size bytes, which must be more than 0. If the GPU is full, it waits a bounded time for memory
// that has been freed and that peers have yet to unmap.
func (d *Device) Alloc(kind Kind, size int) (*Memory, error) {
	for began := sys.Now(); ; time.Sleep(maxNap) {
		mayReturn := d.freeing.Load() > 0 && sys.Now()-began < 2*unmapLimit
		m, err := d.alloc(kind, size)
		if !mayReturn || !libcuda.HasCode(err, libcuda.OutOfMemory) {
			return m, err
		}
	}
}

func (d *Device) alloc(kind Kind, size int) (*Memory, error) {
	m := &Memory{Kind: kind, device: d}
	m.Device, m.Size = d, size
	address := &m.Address
	m.free = func() error { return libcuda.Free(*address) }
	err := d.Do(func() (err error) {
		switch kind {
		case OnDevice:
			*address, err = allocOnDevice(size)
		case Managed:
			*address, err = libcuda.AllocManaged(size)
		default:
			err = m.pin()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	d.ipc.mu.Lock()
	defer d.ipc.mu.Unlock()
	d.ipc.owned[m.Address], m.refs = m, 1
	return m, nil
}

// allocOnDevice allocates device memory. It rounds up to whole blocks any size that is large enough for a direct
// transfer, so that the memory can be exported without exposing other allocations.
func allocOnDevice(size int) (uintptr, error) {
	if size > wire.MaxEager {
		size = max(size, (size+blockSize-1)&^(blockSize-1)) // The sum may overflow.
	}
	address, err := libcuda.Alloc(size)
	if err != nil {
		return 0, err
	}
	// The allocation's attribute stays set even if another library replaces the context's flags.
	return address, libcuda.SyncAllocation(address)
}

// pin allocates pinned memory in a memfd file, so that a peer can map and pin it too.
func (m *Memory) pin() error {
	if have := sys.Memory(); have != 0 && uint64(m.Size) > have {
		return fmt.Errorf("this machine has only %d bytes", have)
	}
	file, err := mapped.Allocate(m.Size, false, true)
	if err != nil {
		return err
	}
	m.Address, err = libcuda.Pin(file.Data)
	if err != nil {
		file.Free()
		return err
	}
	m.Host = file.Data
	m.export = mem.Export{ID: 1<<63 | fileIDs.Add(1), Base: m.Address, Size: m.Size, File: file.File}
	m.free = func() error {
		defer file.Free()
		return libcuda.Unpin(file.Data)
	}
	return nil
}

// Wrap returns a Memory for size bytes of another library's CUDA allocation.
func Wrap(address uintptr, size int) (*Memory, error) {
	if err := libcuda.Load(); err != nil {
		return nil, err
	}
	first, err := libcuda.Describe(address)
	if err != nil {
		return nil, err
	} else if first.ID == 0 {
		return nil, errors.New("the driver does not know the address; for plain host memory, use weft.Bytes")
	}
	room := first.Size - int(address-first.Base)
	if size > room {
		return nil, fmt.Errorf("its allocation ends after %d of them", room)
	}
	d, err := Open(first.Ordinal)
	if err != nil {
		return nil, err
	}
	m := &Memory{Kind: OnDevice, device: d}
	m.Device, m.Address, m.Size, m.Host = d, address, size, first.Bytes(size)
	m.ID = first.ID
	// cuMemcpy and cuMemset always wait on managed and pinned memory, so only device memory needs syncForeign.
	switch {
	case first.Managed:
		m.Kind = Managed
	case m.Host != nil:
		m.Kind = Pinned
		err = d.Do(func() (err error) {
			m.Address, err = libcuda.AddressOf(m.Host)
			return err
		})
	case first.Context != 0 && first.Context != d.context:
		err = errOtherContext
	default:
		err = d.Do(func() error { return d.syncForeign(first) })
		m.Segmented = !first.Exportable && d.isSegment(address)
	}
	if err == nil && m.Segmented {
		err = d.CheckMapped(address, size) // The driver has reported the reserved range.
	}
	if err != nil {
		return nil, err
	}
	return m, nil
}

// IsGone reports whether another library has freed memory from Wrap.
func (d *Device) IsGone(a *mem.Allocation) bool {
	p, err := d.describe(a.Address)
	return err == nil && p.ID != a.ID
}

// Free makes later copies fail, and frees memory that is Weft's as soon as no
// stream is parked and no peer maps it.
func (m *Memory) Free() error {
	if m.Freed.Swap(true) {
		return mem.ErrFreed
	}
	mrcache.Forget(&m.Allocation)
	m.Host = nil
	if m.free == nil {
		return nil
	}
	d := m.device
	d.freeing.Add(1)
	if !d.parking.trySuspend() {
		d.whenUnparked(func() { _ = d.Do(m.unref) }) // This fails only if the context has failed.
		return nil
	}
	defer d.parking.resume()
	return d.Do(m.unref)
}

// Freeing reports whether any memory has had Free called, and is still held by the driver.
func (d *Device) Freeing() bool { return d.freeing.Load() > 0 }

// unref drops one reference to the memory, and frees it with the last. The GPU's context must be current.
func (m *Memory) unref() error {
	s := &m.device.ipc
	s.mu.Lock()
	m.refs--
	last := m.refs == 0
	if last {
		delete(s.owned, m.Address)
		delete(s.exports, m.Address)
	}
	s.mu.Unlock()
	if !last {
		return nil
	}
	defer m.device.freeing.Add(-1)
	return m.free()
}
