package mem

import (
	"cmp"
	"errors"
	"fmt"
)

// BounceSize is the size of a bounce buffer. That is GPU memory of Weft's to which a sender copies what its peer
// cannot map.
const BounceSize = 32 << 20

// ErrNeedsBounce means that a peer's GPU cannot map some memory, but could copy from a bounce buffer.
var ErrNeedsBounce = errors.New("the memory must pass through a bounce buffer")

// SegmentDevice is a Device that can share the memory of CUDA's virtual-memory allocator. Such memory consists of
// segments, each of which is one mapping of physical memory. The methods for sharing fail with ErrNeedsBounce.
type SegmentDevice interface {
	// CheckMapped returns an error unless every byte of a range is in a segment of this GPU's.
	CheckMapped(address uintptr, size int) error

	// FindSegment returns the ID, Base and Size of the segment at an address. The ID is not reused between
	// ExportSegment and its release.
	FindSegment(address uintptr) (Export, error)

	// SegmentToken returns the token that a peer needs besides a segment's file.
	SegmentToken() []byte

	// ExportSegment lends pass a file for a segment that was found, and returns the segment's present ID. If it
	// fails, as it does if pass does, it keeps nothing.
	ExportSegment(found Export, pass func(file int) error) (id uint64, release func(), err error)

	// ImportSegment maps a peer's segment, until Device.Release. The caller keeps the file. The error matches
	// ErrLater too if another try may succeed.
	ImportSegment(token []byte, file, size int) (*Allocation, error)
}

// CheckMapped fails with ErrFreed if n bytes from offset are virtual memory, and their owner has unmapped some of
// them. A copy would then end the GPU's context. It does not check the parts of a buffer from Join.
func (b Buffer) CheckMapped(offset, n int) error {
	if !b.IsCUDA() || !cmp.Or(b.Allocation().of, b.Allocation()).Segmented {
		return nil
	}
	device, _ := b.Allocation().Device.(SegmentDevice) // No other kind of Device sets Segmented.
	err := device.CheckMapped(b.Address()+uintptr(offset), n)
	if err != nil {
		return fmt.Errorf("%w: of the %d bytes to copy, %w", ErrFreed, n, err)
	}
	return nil
}
