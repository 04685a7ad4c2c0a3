package perf

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
)

// Memory is a kind of memory that a test's buffers can be in.
type Memory struct {
	Name    string
	Summary string
	CUDA    cuda.Kind // This is 0 for plain memory.
}

// Host is the name of plain memory.
const Host = "host"

// Memories lists every kind. The flag, its help and weft info all read it.
func Memories() []Memory {
	ofGPU := func(kind cuda.Kind, summary string) Memory { return Memory{kind.String(), summary, kind} }
	return []Memory{
		{Name: Host, Summary: "Go slices"},
		ofGPU(cuda.Pinned, "host memory that a GPU can reach"),
		ofGPU(cuda.OnDevice, "an NVIDIA GPU's own memory"),
		ofGPU(cuda.Managed, "CUDA's managed memory"),
	}
}

// FindMemory looks a kind up by name.
func FindMemory(name string) (Memory, error) {
	all := Memories()
	if i := slices.IndexFunc(all, func(m Memory) bool { return m.Name == name }); i >= 0 {
		return all[i], nil
	}
	names := make([]string, len(all))
	for i, m := range all {
		names[i] = m.Name
	}
	return Memory{}, fmt.Errorf("there is no memory kind %q; the kinds are %s", name, strings.Join(names, ", "))
}

// Probe returns an error if the kind cannot be used here. For a CUDA kind it returns the GPU's name.
func (m Memory) Probe() (device string, err error) {
	if m.CUDA == 0 {
		return "", nil
	}
	return gpu.Probe(0)
}

// Opposite returns the kind that is allocated for m when the other side's kind is other. Host memory
// is pinned if the other side has a GPU's own memory.
func (m Memory) Opposite(other Memory) Memory {
	if m.CUDA == 0 && other.OnDevice() {
		m.CUDA = cuda.Pinned
	}
	return m
}

// OnDevice reports whether the kind is a GPU's own memory or managed memory.
func (m Memory) OnDevice() bool { return m.CUDA != 0 && m.CUDA != cuda.Pinned }

// buffer is a test's memory. If that is on a GPU or in pieces, host is a copy for verifying.
type buffer struct {
	weft.Buffer
	host   []byte
	gpu    *cuda.Memory
	pieces [][]byte
}

// alloc returns a buffer that is freed with the worker.
func (w *worker) alloc(kind Memory, size int) (*buffer, error) {
	b, err := newBuffer(kind, 0, size)
	if err == nil && b.gpu != nil {
		w.memory = append(w.memory, b.gpu)
	}
	return b, err
}

// newBuffer returns memory that has been written, which keeps page faults, and the
// kernel's shared page of zeros, out of the measurement. The ordinal is that of a GPU.
func newBuffer(kind Memory, ordinal, size int) (*buffer, error) {
	b := new(buffer)
	if kind.CUDA == 0 || size == 0 {
		b.host = touched(make([]byte, size))
		b.Buffer = weft.Bytes(b.host)
		return b, nil
	}
	device, err := cuda.Open(ordinal)
	if err != nil {
		return nil, err
	}
	// Managed memory beyond what is free can hang a GPU.
	if free, _, err := device.Capacity(); err == nil && kind.OnDevice() && size > free {
		return nil, fmt.Errorf("a buffer needs %d MiB, and the GPU has %d MiB free", size>>20, free>>20)
	}
	b.gpu, err = device.Alloc(kind.CUDA, size)
	if err != nil {
		return nil, err
	}
	b.Buffer, b.host = b.gpu.Buffer(), b.gpu.Bytes()
	if b.host == nil {
		b.host = make([]byte, size)
	}
	touched(b.host)
	if err := b.store(0, size); err != nil {
		return nil, errors.Join(err, b.gpu.Free())
	}
	return b, nil
}

func touched(buf []byte) []byte {
	var filler pattern
	filler.fill(buf)
	return buf
}

func (b *buffer) onDevice() bool { return b.gpu != nil && b.gpu.Bytes() == nil }

func (b *buffer) slice(from, to int) weft.Buffer {
	if b.gpu != nil {
		return b.gpu.Slice(from, to)
	}
	if b.pieces == nil {
		return weft.Bytes(b.host[from:to])
	}
	var list [][]byte
	for _, part := range b.parts(from, to) {
		list = append(list, part)
	}
	return weft.Vector(list...)
}

// store copies a range of b.host to the memory that is sent, and load does the reverse.
func (b *buffer) store(from, to int) error {
	b.scatter(from, to)
	if !b.onDevice() {
		return nil
	}
	return cuda.Copy(b.slice(from, to), weft.Bytes(b.host[from:to]))
}

func (b *buffer) load(from, to int) error {
	b.gather(from, to)
	if !b.onDevice() {
		return nil
	}
	return cuda.Copy(weft.Bytes(b.host[from:to]), b.slice(from, to))
}

// gpuPath names the path that GPU memory took, and if it was staged, why.
func (w *worker) gpuPath() (path, notDirect string) {
	switch stats := w.ep.Stats().GPU; {
	case stats.Direct > 0 && stats.Staged == 0:
		return "direct", ""
	case w.Size*w.Blocks+w.Header <= w.ep.Path().EagerLimit:
		return "small", ""
	case stats.NotDirect == "" && w.Plain:
		return "staged", "the host's buffers are plain slices"
	default:
		return "staged", stats.NotDirect
	}
}
