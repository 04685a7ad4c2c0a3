package loops

import (
	"errors"
	"fmt"
	"iter"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cuda"
)

// buffer is a test's memory. If that is on a GPU or in pieces, host is a copy for verifying.
type buffer struct {
	weft.Buffer
	host   []byte
	gpu    *cuda.Memory
	pieces [][]byte
}

// alloc returns a buffer that is freed with the worker.
func (w *worker) alloc(kind perf.Memory, size int) (*buffer, error) {
	b, err := newBuffer(kind, w.GPU, size)
	if err == nil && b.gpu != nil {
		w.memory = append(w.memory, b.gpu)
	}
	return b, err
}

// newBuffer returns memory that has been written, which keeps page faults, and the
// kernel's shared page of zeros, out of the measurement. The ordinal is that of a GPU.
func newBuffer(kind perf.Memory, ordinal, size int) (*buffer, error) {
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

// newVector returns a buffer in pieces, which have been written.
func newVector(p perf.Plan) *buffer {
	size, count := p.Extent()
	b := &buffer{host: touched(make([]byte, p.Size)), pieces: make([][]byte, 0, count)}
	memory := make([]byte, size)
	for _, run := range p.Runs(p.Size) {
		for range run.Count {
			b.pieces, memory = append(b.pieces, memory[:run.Size]), memory[max(run.Size, p.Spacing):]
		}
	}
	b.Buffer = weft.Vector(b.pieces...)
	b.scatter(0, p.Size)
	return b
}

// scatter copies a range of host into the pieces, and gather does the reverse.
func (b *buffer) scatter(from, to int) {
	for at, part := range b.parts(from, to) {
		copy(part, b.host[at:])
	}
}

func (b *buffer) gather(from, to int) {
	for at, part := range b.parts(from, to) {
		copy(b.host[at:], part)
	}
}

// parts yields the part of each piece that lies in a range of the message, with that part's offset in
// the message.
func (b *buffer) parts(from, to int) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		start := 0
		for _, piece := range b.pieces {
			first, end := max(from, start), min(to, start+len(piece))
			if first < end && !yield(first, piece[first-start:end-start]) {
				return
			}
			start += len(piece)
		}
	}
}

// Payload is the memory of one message, for a measuring loop outside this package.
type Payload struct{ buf *buffer }

// NewPayload allocates size bytes. A kind that needs a GPU takes the one with that ordinal.
func NewPayload(kind perf.Memory, ordinal, size int) (Payload, error) {
	buf, err := newBuffer(kind, ordinal, size)
	return Payload{buf}, err
}

// Buffer names the memory.
func (p Payload) Buffer() weft.Buffer { return p.buf.Buffer }

// Fill writes bytes that depend on the seed, and on their place.
func (p Payload) Fill(seed uint64) error {
	(&pattern{stream: seed}).fill(p.buf.host)
	return p.buf.store(0, len(p.buf.host))
}

// Check compares every byte with what Fill writes for the seed.
func (p Payload) Check(seed uint64) error {
	if err := p.buf.load(0, len(p.buf.host)); err != nil {
		return err
	}
	return (&pattern{stream: seed}).check(p.buf.host)
}

// Free frees the memory, which no operation may be using.
func (p Payload) Free() error {
	if p.buf.gpu == nil {
		return nil
	}
	return p.buf.gpu.Free()
}
