package mem

import (
	"cmp"
	"errors"
	"sync/atomic"
	"unsafe"
)

// Allocation is memory that a GPU's driver knows: on the GPU, or pinned on the
// host. The protocols reach a GPU only through the Device of a buffer that they
// are given.
type Allocation struct {
	Device  Device
	Address uintptr // for the GPU
	Size    int

	// Host is the same memory for the processor, or nil if it may not touch it.
	Host []byte

	Freed atomic.Bool

	// ID is the driver's number for memory that another library owns, and else 0.
	ID uint64

	// An alias is the memory of another Allocation, for as long as its lease lasts.
	of    *Allocation
	lease *Lease

	// A Join has these and Device alone.
	parts     []Buffer
	hostParts bool
}

// The errors of Allocation.Err.
var (
	ErrFreed      = errors.New("the buffer's memory has been freed")
	errLeaseEnded = errors.New("the buffer's stream has gone on without the operation")
)

// Err says why the memory may not be used, if it may not.
func (a *Allocation) Err() error {
	switch {
	case a.of != nil && a.lease.ended.Load():
		return errLeaseEnded
	case a.of != nil:
		return a.of.Err()
	case a.Freed.Load():
		return ErrFreed
	}
	return nil
}

// IsFreed reports whether Weft knows the memory to be freed, whatever has become of a lease.
func (a *Allocation) IsFreed() bool { return cmp.Or(a.of, a).Freed.Load() }

// Verify is Err that also asks the driver whether another library has freed the
// memory, so it is called once for an operation. Of a Join it checks the first part.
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

// Device is one GPU. It is safe for concurrent use. No method waits for the GPU, but
// for the first Import from each other GPU, which waits for a short time.
type Device interface {
	NewQueue() (Queue, error)

	// Chunk lends staging memory until FreeChunk.
	Chunk() (Chunk, error)
	FreeChunk(Chunk)

	// Export describes the whole allocation that a lies in now, for another
	// process. Holds reports whether that is still allocated.
	Export(a *Allocation) (Export, error)
	Holds(Export) bool

	// IsGone reports whether the driver no longer has the allocation of a's ID at its address.
	IsGone(a *Allocation) bool

	// NewPage returns size zeroed bytes that a peer can map.
	NewPage(size int) (*Page, error)

	// Retain puts off the freeing of an export's memory, if that is Weft's to free. It
	// lasts until release has been called, and then for a bounded time until the peer
	// has signed the receipt.
	Retain(e Export, r Receipt) (release func())

	// Import opens a peer's Export by its Token, and Pin by a mapping of its File.
	// They fail with ErrLater if another try may succeed.
	Import(token []byte) (*Allocation, error)
	Pin(host []byte) (*Allocation, error)

	// Release undoes either at some later time, and then calls done.
	Release(a *Allocation, done func())
}

// ErrLater refuses a mapping for a cause that passes.
var ErrLater = errors.New("the peer's memory cannot be mapped yet")

// Export is an allocation as a peer on the same host can open it.
type Export struct {
	ID    uint64 // never used again, as Base may be
	Base  uintptr
	Size  int
	Token []byte // or else it has a File
	File  int
}

// Queue makes copies in order, while its one user does something else.
type Queue interface {
	// Copy makes each move by a call of the driver, and Gather all by one kernel.
	Copy(moves []Move) error
	Gather(moves []Move) error

	// GatherGuarded is Gather that writes no byte which it has read after the guard was changed.
	GatherGuarded(moves []Move, guard Guard) error

	// Zero clears the destination of each move.
	Zero(moves []Move) error

	// Upload copies the first n bytes of a chunk to the GPU, and leaves the chunk
	// in disorder.
	Upload(dst uintptr, from Chunk, n int) error

	// Mark returns the next number, which is Reached once the copies so far are over.
	Mark() uint64

	// Reached returns the last such number. After an error no copy is under way,
	// and none can be trusted that was not reached before.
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

// ChunkSize is the step of a staged transfer.
const ChunkSize = 256 << 10

// Slice names n bytes of a, from offset. The caller has checked both.
func (a *Allocation) Slice(offset, n int) Buffer {
	if n == 0 {
		return Buffer{}
	}
	return Buffer{base: unsafe.Pointer(a), size: n, pieces: ^offset}
}

// Join names parts, end to end, and keeps the list in a. Each is one slice or is
// from Slice, and at least one is from Slice.
func (a *Allocation) Join(parts []Buffer) Buffer {
	if len(parts) == 1 {
		return parts[0]
	}
	size := 0
	a.parts, a.hostParts = parts, true
	for _, p := range parts {
		size += p.size
		if p.IsCUDA() {
			a.Device, a.hostParts = p.Allocation().Device, a.hostParts && !p.OnDevice()
		}
	}
	return a.Slice(0, size)
}

// IsCUDA reports whether a GPU's driver knows some of the buffer.
func (b Buffer) IsCUDA() bool { return b.pieces < 0 }

// OnDevice reports whether some of the buffer is out of the processor's reach.
// At, Read and Write are not for such a buffer.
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

// Part returns up to most contiguous bytes from offset, which is inside a
// buffer that IsCUDA. They are one slice, or are as from Slice.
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

// Host returns a Part for the processor, or nil if it is OnDevice.
func (b Buffer) Host() []byte {
	switch {
	case b.IsFlat():
		return b.Flat()
	case b.OnDevice():
		return nil
	}
	return b.Allocation().Host[^b.pieces:][:b.size]
}
