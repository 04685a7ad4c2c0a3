package mem

import "errors"

// BounceSize is the size of a bounce buffer. That is GPU memory of Weft's to which a sender copies what its peer
// cannot map.
const BounceSize = 32 << 20

// ErrNeedsBounce means that a peer's GPU cannot map some memory, but could copy from a bounce buffer.
var ErrNeedsBounce = errors.New("the memory must pass through a bounce buffer")

// SegmentDevice is a Device that can share the memory of CUDA's virtual-memory allocator. Such memory consists of
// segments, each of which is one mapping of physical memory. The methods fail with ErrNeedsBounce.
type SegmentDevice interface {
	// FindSegment returns the ID, Base and Size of the segment at an address. The ID is not reused between
	// ExportSegment and its release.
	FindSegment(address uintptr) (Export, error)

	// ExportSegment adds a Token, and a File that the caller closes.
	ExportSegment(found Export) (e Export, release func(), err error)

	// ImportSegment maps a peer's segment, until Device.Release. The caller keeps the file. The error matches
	// ErrLater too if another try may succeed.
	ImportSegment(token []byte, file, size int) (*Allocation, error)
}
