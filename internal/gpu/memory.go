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

// The kinds.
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
	free   func() error // in the context; nil if the memory is not Weft's
	export mem.Export   // Pinned memory has it from the start, and device memory once it has been shared.
	users  int          // its owner, and peers that may map it; under the lock of sharing
}

// fileIDs numbers pinned files. The top bit sets them apart from the driver's allocations.
var fileIDs atomic.Uint64

// blockSize is the unit in which the driver maps memory. It cuts allocations of other sizes
// from common blocks, and a peer that maps one of those can reach the whole block.
const blockSize = 2 << 20

// Alloc returns size bytes, which is more than 0. If the GPU is full, it waits for
// memory that has been freed and that peers have yet to unmap.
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
	d.sharing.mu.Lock()
	defer d.sharing.mu.Unlock()
	d.sharing.owned[m.Address], m.users = m, 1
	return m, nil
}

// allocOnDevice gives whole blocks to memory that is large enough for a direct transfer.
func allocOnDevice(size int) (uintptr, error) {
	if size > wire.MaxEager {
		size = max(size, (size+blockSize-1)&^(blockSize-1)) // The sum may overflow.
	}
	address, err := libcuda.Alloc(size)
	if err != nil {
		return 0, err
	}
	// This holds even if another library replaces the context's flags.
	return address, libcuda.SyncAllocation(address)
}

// pin makes pinned memory of a file, so that a peer can map and pin it too.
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

// Wrap names size bytes at an address that the driver knows.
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
	// Virtual memory reports the range that is reserved, which may have holes.
	for at := blockSize - int(address%blockSize); at < size && !first.Exportable; at += blockSize {
		if p, err := libcuda.Describe(address + uintptr(at)); err != nil || p.ID == 0 {
			return nil, fmt.Errorf("the byte at offset %d is not mapped", at)
		}
	}
	d, err := Open(first.Ordinal)
	if err != nil {
		return nil, err
	}
	m := &Memory{Kind: OnDevice, device: d}
	m.Device, m.Address, m.Size, m.Host = d, address, size, first.Bytes(size)
	m.ID = first.ID
	// Blocking calls on managed and pinned memory always wait.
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
	if !d.parking.tryExclude() {
		d.later(func() { _ = d.Do(m.drop) }) // it fails only with the context
		return nil
	}
	defer d.parking.readmit()
	return d.Do(m.drop)
}

// drop ends one use of the memory, and with the last frees it. The context is current.
func (m *Memory) drop() error {
	s := &m.device.sharing
	s.mu.Lock()
	m.users--
	last := m.users == 0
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
