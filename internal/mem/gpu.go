package mem

import (
	"cmp"
	"errors"
	"sync/atomic"
	"unsafe"
)

// Allocation is CUDA memory: device memory, or pinned host memory. The protocols reach a GPU only through the
// Device of a buffer that they are given.
type Allocation struct {
	Device  Device
	Address uintptr // This is the address that the GPU uses.
	Size    int

	// Host is the same memory as the CPU sees it, or nil if the CPU may not touch it.
	Host []byte

	Freed atomic.Bool

	// ID is the driver's buffer ID for memory that another library owns, and 0 for Weft's own.
	ID uint64

	// OnOtherGPU is set in a mapping of memory that Device reaches over a bus.
	OnOtherGPU bool

	// Segmented is set for memory of the virtual-memory allocator, whose owner can unmap any part of it.
	Segmented bool

	// These are set in an alias, which stands for the Allocation in of until its lease ends.
	of    *Allocation
	lease *Lease

	// An Allocation from Join has only these and Device.
	parts     []Buffer
	hostParts bool // The CPU can reach every part.
}

// The errors of Allocation.Err.
var (
	ErrFreed      = errors.New("the buffer's memory has been freed")
	ErrLeaseEnded = errors.New("the buffer's stream has gone on without the operation")
)

// Err says why the memory may not be used, if it may not.
func (a *Allocation) Err() error {
	switch {
	case a.of != nil && a.lease.ended.Load():
		return ErrLeaseEnded
	case a.of != nil:
		return a.of.Err()
	case a.Freed.Load():
		return ErrFreed
	}
	return nil
}

// IsFreed reports whether Weft knows that the memory is freed. Unlike Err, it ignores the lease.
func (a *Allocation) IsFreed() bool { return cmp.Or(a.of, a).Freed.Load() }

// Verify is like Err, but also asks the driver whether another library has freed the memory. That is slower, so
// it is called once for each operation. For an Allocation from Join it checks only the first part.
func (a *Allocation) Verify() error {
	switch {
	case len(a.parts) > 0 && a.parts[0].IsCUDA():
		return a.parts[0].Allocation().Verify()
	case a.of != nil:
		return cmp.Or(a.Err(), a.of.Verify())
	case a.ID != 0 && a.Device.IsGone(a):
		return ErrFreed
	}
	return a.Err()
}

// Device is one GPU, which package gpu implements. It is safe for concurrent use. No method waits for the GPU,
// except that the first Import from each other GPU waits for a short time.
type Device interface {
	NewQueue() (Queue, error)

	// Chunk lends staging memory until FreeChunk.
	Chunk() (Chunk, error)
	FreeChunk(Chunk)

	// Export describes, for another process, the whole allocation that now contains a. Holds reports whether an
	// exported allocation still exists. Export fails with ErrNeedsBounce if CUDA IPC does not know a's allocator.
	Export(a *Allocation) (Export, error)
	Holds(Export) bool

	// NewBounceBuffer returns BounceSize bytes that can be exported, until free is called. It is more sparing if
	// the buffer is an extra one, which the caller can do without.
	NewBounceBuffer(extra bool) (a *Allocation, free func(), err error)

	// IsGone reports whether the driver no longer has the allocation of a's ID at its address.
	IsGone(a *Allocation) bool

	// NoAtomics says why the GPU cannot perform atomic operations, or is nil if it can.
	NoAtomics() error

	// NewPage returns size zeroed bytes that a peer can map.
	NewPage(size int) (*Page, error)

	// Retain keeps Weft from freeing an export's memory while a peer maps it. The hold lasts until release has
	// been called, and then for a bounded time until the receipt shows that the peer has unmapped it.
	Retain(e Export, r Receipt) (release func())

	// Import opens a peer's Export by its Token, and Pin by a mapping of its File.
	// They fail with ErrLater if another try may succeed, and Import with ErrNeedsBounce if a copy would do.
	Import(token []byte) (*Allocation, error)
	Pin(host []byte) (*Allocation, error)

	// Release undoes Import or Pin at some later time, and then calls done.
	Release(a *Allocation, done func())
}

// ErrLater means that a mapping has failed for a temporary reason.
var ErrLater = errors.New("the peer's memory cannot be mapped yet")

// Export is an allocation as a peer on the same host can open it.
type Export struct {
	ID    uint64 // An ID is never reused, whereas Base may be.
	Base  uintptr
	Size  int
	Token []byte // Device memory has a Token, which holds its CUDA IPC handle.
	File  int    // Pinned memory has no Token, and has this memfd descriptor instead.
}

// Queue makes asynchronous copies on a GPU, in order. It is not safe for concurrent use.
type Queue interface {
	// Copy makes each move with a driver call of its own, and Gather makes them all with one kernel.
	Copy(moves []Move) error
	Gather(moves []Move) error

	// GatherGuarded is like Gather, but writes no byte that it has read after the guard was changed.
	GatherGuarded(moves []Move, guard Guard) error

	// Zero clears the destination of each move.
	Zero(moves []Move) error

	// Upload copies the first n bytes of a chunk to the GPU. It may rearrange the chunk's contents.
	Upload(dst uintptr, from Chunk, n int) error

	// Atomic performs a on an aligned word. If old is not 0, the 8 bytes there get the word's old value.
	Atomic(word uintptr, a Atomic, old uintptr) error

	// Mark returns the next sequence number, which Reached reports once the copies so far are complete.
	Mark() uint64

	// Reached returns the last mark that the GPU has passed. After an error no copy is under way, and only the
	// copies before a mark that was reached earlier can be trusted.
	Reached() (uint64, error)

	// Wait returns when Reached would give mark or an error.
	Wait(mark uint64)

	// Close frees a queue that has no copy under way.
	Close()
}

// Move is one copy, between addresses that a GPU knows.
type Move struct {
	Dst, Src uintptr
	Len      int
}

// Guard is a word of pinned memory that holds Value for as long as the owner of
// some source leaves that source unchanged. It never holds that value again.
type Guard struct {
	Address uintptr
	Value   uint64
}

// Chunk is ChunkSize bytes of pinned memory.
type Chunk struct {
	Host    []byte
	Address uintptr
}

// ChunkSize is the unit in which a staged transfer is pipelined.
const ChunkSize = 256 << 10

// Slice returns a Buffer for n bytes of a from offset. The caller has checked the range.
func (a *Allocation) Slice(offset, n int) Buffer {
	if n == 0 {
		return Buffer{}
	}
	return Buffer{base: unsafe.Pointer(a), size: n, pieces: ^offset}
}

// Join returns a Buffer for parts, end to end, and keeps the list in a. Each part is one slice or comes from
// Slice, and at least one comes from Slice.
func (a *Allocation) Join(parts []Buffer) Buffer {
	if len(parts) == 1 {
		return parts[0]
	}
	size := 0
	a.parts, a.hostParts = parts, true
	for _, p := range parts {
		size += p.size
		if p.IsCUDA() && a.hostParts { // Any GPU reaches pinned memory, so a part on a device decides.
			a.Device = p.Allocation().Device
			a.hostParts = !p.OnDevice()
		}
	}
	return a.Slice(0, size)
}

// IsCUDA reports whether some of the buffer is CUDA memory.
func (b Buffer) IsCUDA() bool { return b.pieces < 0 }

// OnDevice reports whether some of the buffer is out of the CPU's reach. At, Read and Write must not be used on
// such a buffer.
func (b Buffer) OnDevice() bool {
	return b.pieces < 0 && b.Allocation().Host == nil && !b.Allocation().hostParts
}

// Allocation returns the memory of a buffer that IsCUDA.
func (b Buffer) Allocation() *Allocation { return (*Allocation)(b.base) }

// Address returns where a buffer from Slice starts, for the GPU.
func (b Buffer) Address() uintptr { return b.Allocation().Address + uintptr(^b.pieces) }

// Cut returns n bytes of a buffer that is one slice or is from Slice.
func (b Buffer) Cut(offset, n int) Buffer {
	if b.IsCUDA() {
		return b.Allocation().Slice(^b.pieces+offset, n)
	}
	return Bytes(b.Flat()[offset : offset+n])
}

// Part returns no more than most contiguous bytes from offset, which must lie inside a buffer that IsCUDA. The
// result is one slice, or a range of one Allocation.
func (b Buffer) Part(c *Cursor, offset, most int) Buffer {
	if parts := b.Allocation().parts; parts != nil {
		for offset < c.start {
			c.piece--
			c.start -= parts[c.piece].size
		}
		for offset >= c.start+parts[c.piece].size {
			c.start += parts[c.piece].size
			c.piece++
		}
		b, offset = parts[c.piece], offset-c.start
	}
	return b.Cut(offset, min(most, b.size-offset))
}

// Host returns a result of Part as a slice, or nil if it is OnDevice.
func (b Buffer) Host() []byte {
	switch {
	case b.IsFlat():
		return b.Flat()
	case b.OnDevice():
		return nil
	}
	return b.Allocation().Host[^b.pieces:][:b.size]
}
