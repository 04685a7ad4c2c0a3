package cuda

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
)

// Kind is a kind of memory.
type Kind uint8

// The kinds of memory.
const (
	// OnDevice is the GPU's own memory.
	OnDevice Kind = iota + 1

	// Pinned is page-locked host memory, which a GPU reaches at the speed of the bus. Pinned memory from Alloc
	// holds a file descriptor, through which a peer's GPU reaches it too.
	Pinned

	// Managed is CUDA's unified memory, which migrates to whichever side touches it. Weft treats it as device
	// memory, and cannot share it with a peer.
	Managed
)

// Kind and gpu.Kind are converted to each other, so this fails to compile unless their values are equal.
var _ = [1]int{}[OnDevice-Kind(gpu.OnDevice)] + [1]int{}[Pinned-Kind(gpu.Pinned)] + [1]int{}[Managed-Kind(gpu.Managed)]

// String returns the kind's name as weft perf spells it.
func (k Kind) String() string {
	switch k {
	case OnDevice:
		return "cuda"
	case Pinned:
		return "pinned"
	case Managed:
		return "cuda-managed"
	}
	return fmt.Sprintf("Kind(%d)", uint8(k))
}

// Memory is a range of memory that the CUDA driver has allocated or registered.
type Memory struct {
	_ [0]func() // This keeps Memory from being comparable, so that it may gain fields of any type.

	gpu *gpu.Memory
}

// Alloc returns size bytes of uninitialized memory. Free it with Free: the garbage collector does not.
func (d *Device) Alloc(kind Kind, size int) (*Memory, error) {
	var m *gpu.Memory
	err := checkSize(size)
	if kind < OnDevice || kind > Managed {
		err = errors.New("the kinds are OnDevice, Pinned and Managed")
	} else if err == nil {
		m, err = d.gpu.Alloc(gpu.Kind(kind), size)
	}
	if err != nil {
		return nil, fmt.Errorf("cuda: allocate %d bytes of %v memory for GPU %d: %w", size, kind, d.gpu.Ordinal, err)
	}
	return &Memory{gpu: m}, nil
}

// Wrap returns a Memory for size bytes that another CUDA library has allocated. The pointer may lie anywhere in
// the allocation, and Wrap asks the driver for its kind and its GPU. The library still owns the memory, and may
// free it once no operation uses it. Device memory must belong to the GPU's primary context, which is the one
// that the CUDA runtime uses. Wrap waits for earlier calls such as cudaMemcpy to finish.
func Wrap(pointer uintptr, size int) (*Memory, error) {
	var m *gpu.Memory
	err := checkSize(size)
	if err == nil {
		m, err = gpu.Wrap(pointer, size)
	}
	if err != nil {
		return nil, fmt.Errorf("cuda: wrap %d bytes at %#x: %w", size, pointer, err)
	}
	return &Memory{gpu: m}, nil
}

func checkSize(size int) error {
	if size < 1 {
		return errors.New("the size must be 1 or more")
	}
	return nil
}

// Kind returns the memory's kind.
func (m *Memory) Kind() Kind { return Kind(m.gpu.Kind) }

// Len returns the memory's size in bytes.
func (m *Memory) Len() int { return m.gpu.Size }

// Pointer returns the memory's address, for a kernel or another CUDA library.
func (m *Memory) Pointer() uintptr { return m.gpu.Address }

// Bytes returns Pinned memory as a slice, which must not be touched after Free. It returns nil for the other
// kinds; read and write those with Copy. Pass Buffer to operations rather than this slice, which they would
// treat as pageable memory.
func (m *Memory) Bytes() []byte { return m.gpu.Host }

// Buffer returns a buffer for all of the memory. It does not allocate.
func (m *Memory) Buffer() weft.Buffer { return m.Slice(0, m.Len()) }

// Slice returns a buffer for the bytes from one offset up to another. Like a slice expression, it panics if they
// are out of range.
func (m *Memory) Slice(from, to int) weft.Buffer {
	if from < 0 || to < from || to > m.Len() {
		panic(fmt.Sprintf("cuda: Slice(%d, %d) of %d bytes", from, to, m.Len()))
	}
	return weft.Buffer(m.gpu.Slice(from, to-from))
}

// Free frees memory from Alloc, which no operation or open region may be using. Like cudaFree, it waits for all
// of the GPU's work. While a CUDA stream is parked or a peer maps the memory, it returns at once and the memory
// is freed later. Weft asks the peer to unmap it within a second, and then waits up to 5 s for that.
//
// Later operations on the memory's buffers fail. For memory from Wrap, that is Free's only effect.
func (m *Memory) Free() error {
	if err := m.gpu.Free(); err != nil {
		return fmt.Errorf("cuda: free: %w", err)
	}
	return nil
}

// Copy copies src to dst, and returns when the copy is complete. The buffers must be equally long and must not
// overlap. Both may be of any kind. The copy is not ordered with any CUDA stream.
//
// The first copy from one GPU to another enables peer access between them, and tests it. If it is absent or
// broken, such copies go through host memory.
func Copy(dst, src weft.Buffer) error {
	var err error
	if dst.Len() == src.Len() {
		err = gpu.Copy(mem.Buffer(dst), mem.Buffer(src))
	} else {
		err = fmt.Errorf("the destination has %d", dst.Len())
	}
	if err != nil {
		return fmt.Errorf("cuda: copy %d bytes: %w", src.Len(), err)
	}
	return nil
}
