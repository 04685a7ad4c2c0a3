package cuda

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
)

// Kind is a kind of memory.
type Kind uint8

// The kinds.
const (
	// OnDevice is the GPU's own memory.
	OnDevice Kind = iota + 1

	// Pinned is host memory that a GPU reaches at the speed of the bus. That from
	// Alloc holds a file descriptor, through which a peer's GPU reaches it too.
	Pinned

	// Managed memory moves to whichever side touches it. Weft treats it as the
	// GPU's, and cannot share it with a peer.
	Managed
)

// A Kind is converted to package gpu's. Each index compiles only if it is 0.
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

// Memory is a range of memory that the driver knows.
type Memory struct {
	_ [0]func() // not comparable, so that it may gain fields of any type

	gpu *gpu.Memory
}

// Alloc returns size bytes, whose contents are not set. Free them with Free: the
// garbage collector does not.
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

// Wrap names size bytes that another CUDA library has allocated, at any place in
// the allocation. It finds their kind and their GPU. They stay that library's to
// free, once no operation uses them. Device memory must be of the GPU's primary context,
// which is the one that the CUDA runtime uses. Blocking copies made before Wrap are waited for.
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

// Len returns its size in bytes.
func (m *Memory) Len() int { return m.gpu.Size }

// Pointer returns its address, for a kernel or another CUDA library.
func (m *Memory) Pointer() uintptr { return m.gpu.Address }

// Bytes returns Pinned memory as a slice, which must not be touched after Free.
// It is nil for the other kinds; use Copy. Give operations Buffer and not this
// slice, or they take it for plain memory.
func (m *Memory) Bytes() []byte { return m.gpu.Host }

// Buffer names all of the memory. It does not allocate.
func (m *Memory) Buffer() weft.Buffer { return m.Slice(0, m.Len()) }

// Slice names the bytes from one offset up to another. Like a slice expression,
// it panics if they are out of range.
func (m *Memory) Slice(from, to int) weft.Buffer {
	if from < 0 || to < from || to > m.Len() {
		panic(fmt.Sprintf("cuda: Slice(%d, %d) of %d bytes", from, to, m.Len()))
	}
	return weft.Buffer(m.gpu.Slice(from, to-from))
}

// Free frees memory from Alloc, which no operation or open region may be using.
// It waits for all of the GPU's work. While a stream is parked or a peer maps the memory
// it returns at once, and the memory is freed later. A peer is told within a second,
// and is then waited for up to 5 s.
//
// Later operations on its buffers fail. For memory from Wrap, that is all it does.
func (m *Memory) Free() error {
	if err := m.gpu.Free(); err != nil {
		return fmt.Errorf("cuda: free: %w", err)
	}
	return nil
}

// Copy copies src to dst, which is as long and does not overlap it, and returns
// when that is done. Both may be of any kind. It is ordered with no stream.
func Copy(dst, src weft.Buffer) error {
	var err error
	if dst.Len() == src.Len() {
		err = staging.Copy(mem.Buffer(dst), mem.Buffer(src))
	} else {
		err = fmt.Errorf("the destination has %d", dst.Len())
	}
	if err != nil {
		return fmt.Errorf("cuda: copy %d bytes: %w", src.Len(), err)
	}
	return nil
}
