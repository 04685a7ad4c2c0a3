package gpu

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// CUDA IPC cannot export the memory of the virtual-memory allocator. But if a segment of it was created to be
// shared, as PyTorch's expandable segments are, a descriptor for it can be passed.

var _ mem.SegmentDevice = (*Device)(nil)

// segmentIDs is set in the ID of a segment, whose other bits are the driver's handle for its physical memory.
const segmentIDs = 1 << 62

var (
	errUnshareable = fmt.Errorf("%w: it is of a pool, or was not created to be shared", mem.ErrNeedsBounce)
	errParked      = fmt.Errorf("%w: a stream is parked", mem.ErrLater)
)

// isSegment reports whether an address is of the virtual-memory allocator's.
func (d *Device) isSegment(address uintptr) bool {
	return d.Do(func() error {
		physical, err := libcuda.RetainPhysical(address)
		if err != nil {
			return err
		}
		return physical.Release()
	}) == nil
}

// CheckMapped implements mem.SegmentDevice. It asks the driver about each segment, which takes microseconds.
func (d *Device) CheckMapped(address uintptr, size int) error {
	for at, end := address, address+uintptr(size); at < end; at = d.endOfSegment(at, end) {
		p, err := d.describe(at)
		switch {
		case err != nil || p.ID == 0:
			return fmt.Errorf("the byte at offset %d is not mapped", at-address)
		case p.Ordinal != d.Ordinal:
			return fmt.Errorf("the byte at offset %d is of GPU %d, and not of GPU %d", at-address, p.Ordinal, d.Ordinal)
		}
	}
	return nil
}

// endOfSegment returns an address up to which the segment at another goes on. Segments consist of whole blocks, so
// it asks the driver only if limit is in a later block.
func (d *Device) endOfSegment(address, limit uintptr) uintptr {
	end := address&^(blockSize-1) + blockSize
	if end < limit {
		_ = d.doWatched(func() error { // After a failure, the end of the block is still right.
			base, size, err := libcuda.MappedRange(address)
			if err == nil {
				end = max(end, base+uintptr(size))
			}
			return err
		})
	}
	return end
}

// FindSegment implements mem.SegmentDevice.
func (d *Device) FindSegment(address uintptr) (e mem.Export, err error) {
	err = d.doWatched(func() error {
		physical, err := libcuda.RetainPhysical(address)
		if err != nil {
			return err
		}
		defer func() { _ = physical.Release() }() // This fails only if the context has failed.
		if !physical.Shareable(d.Ordinal) {
			return errUnshareable
		}
		e.ID = segmentIDs | uint64(physical)
		e.Base, e.Size, err = libcuda.MappedRange(address)
		return err
	})
	if err != nil || address-e.Base >= uintptr(e.Size) {
		return mem.Export{}, errUnshareable
	}
	return e, nil
}

// SegmentToken implements mem.SegmentDevice.
func (d *Device) SegmentToken() []byte { return token{Exporter: d.ipc.self}.encode() }

// ExportSegment implements mem.SegmentDevice. It retains the physical memory, so that no other gets its handle.
func (d *Device) ExportSegment(e mem.Export, pass func(file int) error) (id uint64, release func(), err error) {
	var physical libcuda.Physical
	err = d.doWatched(func() (err error) {
		physical, err = libcuda.RetainPhysical(e.Base)
		if err != nil {
			return err
		}
		file, err := physical.Export()
		if err == nil {
			defer sys.Close(file)
			err = pass(file)
		}
		if err != nil {
			// The segment is mapped, so this frees nothing and need not wait for parked streams.
			_ = physical.Release() // The first error is the one to report.
		}
		return err
	})
	if err != nil {
		return 0, nil, fmt.Errorf("%w: %w", mem.ErrNeedsBounce, err)
	}
	return segmentIDs | uint64(physical), func() {
		d.whenUnparked(func() { _ = d.Do(physical.Release) }) // This fails only if the context has failed.
	}, nil
}

// ImportSegment implements mem.SegmentDevice.
func (d *Device) ImportSegment(token []byte, file, size int) (*mem.Allocation, error) {
	a, err := d.mapSegment(token, file, size)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", mem.ErrNeedsBounce, err)
	}
	return a, nil
}

func (d *Device) mapSegment(text []byte, file, size int) (*mem.Allocation, error) {
	t, err := decodeToken(text)
	if err != nil {
		return nil, err
	}
	err = d.checkPeerAccess(t.Exporter)
	if err != nil {
		return nil, err
	}
	a := &mem.Allocation{Device: d, Size: size, OnOtherGPU: t.Exporter.GPU != d.ipc.self.GPU}
	if a.OnOtherGPU {
		// The driver's reference lets a mapping wait for all work. Only within one GPU is it known not to.
		if !d.parking.trySuspend() {
			return nil, errParked
		}
		defer d.parking.resume()
	}
	return d.openMapping(a, func() (err error) {
		a.Address, err = libcuda.MapPhysical(file, size, d.Ordinal)
		return err
	}, func() error { return libcuda.UnmapPhysical(a.Address, size) })
}
