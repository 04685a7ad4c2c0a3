package proto

import (
	"slices"
	"sync"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Batch is the scattered blocks of one transfer: ranges of a region, and the
// local memory that they make end to end.
type Batch struct {
	spans  []wire.Span
	pieces [][]byte

	// parts takes the place of pieces once any block is CUDA memory, and joined makes one buffer of them.
	parts  []mem.Buffer
	joined mem.Allocation
}

// keptSpans bounds a Batch that is kept for reuse.
const keptSpans = 16 << 10

var batchPool = sync.Pool{New: func() any { return new(Batch) }}

// NewBatch returns an empty Batch.
func NewBatch() *Batch { return batchPool.Get().(*Batch) }

// Add appends a block.
func (b *Batch) Add(offset int, buf mem.Buffer) {
	if buf.Len() == 0 {
		return
	}
	b.spans = append(b.spans, wire.Span{Offset: uint64(offset), Len: uint64(buf.Len())})
	if buf.IsCUDA() {
		b.movePieces()
		b.parts = append(b.parts, buf)
		return
	}
	var cursor mem.Cursor
	for at := 0; at < buf.Len(); {
		p := buf.At(&cursor, at)
		if len(p) == 0 {
			p = make([]byte, buf.Len()-at) // The buffer's owner has shortened the list.
		}
		p = p[:min(len(p), buf.Len()-at)]
		b.pieces, at = append(b.pieces, p), at+len(p)
	}
}

// addSpan appends the memory of r that s names, if it is all in r.
func (b *Batch) addSpan(r *Region, s wire.Span) bool {
	if r.CUDA.IsCUDA() {
		part, ok := r.part(s.Offset, s.Len)
		b.parts = append(b.parts, part)
		return ok
	}
	p, ok := r.span(s.Offset, s.Len)
	b.pieces = append(b.pieces, p)
	return ok
}

func (b *Batch) movePieces() {
	for _, p := range b.pieces {
		b.parts = append(b.parts, mem.Bytes(p))
	}
	clear(b.pieces)
	b.pieces = b.pieces[:0]
}

func (b *Batch) buffer() mem.Buffer {
	if len(b.parts) == 0 {
		return mem.List(b.pieces)
	}
	b.movePieces()
	return b.joined.Join(b.parts)
}

func (b *Batch) room() int { return max(cap(b.spans), cap(b.pieces), cap(b.parts)) }

// fitted returns b, which has only spans so far, or a copy if b has far more
// memory than they account for.
func (b *Batch) fitted() *Batch {
	if len(b.spans) == 1 || b.room() <= 2*len(b.spans)+16 {
		return b
	}
	defer b.Free()
	return &Batch{spans: slices.Clone(b.spans)}
}

// Free gives b, which may be nil, back for reuse.
func (b *Batch) Free() {
	if b != nil && b.room() <= keptSpans {
		clear(b.pieces)
		clear(b.parts)
		b.spans, b.pieces, b.parts = b.spans[:0], b.pieces[:0], b.parts[:0]
		batchPool.Put(b)
	}
}

// spans returns how many spans a get counts against wire.MaxSpans.
func (a *Access) spans() int {
	if a.Batch == nil {
		return 0
	}
	return len(a.Batch.spans)
}
