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
	var cursor mem.Cursor
	for at := 0; at < buf.Len(); {
		p := buf.At(&cursor, at)
		if len(p) == 0 {
			p = make([]byte, buf.Len()-at) // its owner has shortened the list
		}
		p = p[:min(len(p), buf.Len()-at)]
		b.pieces, at = append(b.pieces, p), at+len(p)
	}
}

func (b *Batch) buffer() mem.Buffer { return mem.List(b.pieces) }

// fitted returns b, which has only spans so far, or a copy if b has far more
// memory than they account for.
func (b *Batch) fitted() *Batch {
	if len(b.spans) == 1 || max(cap(b.spans), cap(b.pieces)) <= 2*len(b.spans)+16 {
		return b
	}
	defer b.Free()
	return &Batch{spans: slices.Clone(b.spans)}
}

// Free gives b, which may be nil, back for reuse.
func (b *Batch) Free() {
	if b != nil && max(cap(b.spans), cap(b.pieces)) <= keptSpans {
		clear(b.pieces)
		b.spans, b.pieces = b.spans[:0], b.pieces[:0]
		batchPool.Put(b)
	}
}

// spans is how many a get counts against wire.MaxSpans.
func (a *Access) spans() int {
	if a.Batch == nil {
		return 0
	}
	return len(a.Batch.spans)
}
