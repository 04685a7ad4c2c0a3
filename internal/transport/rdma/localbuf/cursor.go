// Package localbuf has what every RDMA mover does with an operation's local buffer: it cuts the buffer into
// pieces, and gets their registrations.
package localbuf

import (
	"errors"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Cursor says how far a mover has got through an operation. The zero value is at the start.
type Cursor struct {
	Offset int // This is the offset in the local buffer.

	span, inSpan int // The index in the operation's Spans, and the offset in that span.
	local        mem.Cursor
}

// ErrShortened is the error for an empty result of Piece.
var ErrShortened = errors.New("the buffer's list has been shortened")

// Piece returns the next bytes of a read or a write that are contiguous on both sides, and their offset in the
// peer's region.
func (c *Cursor) Piece(op *transport.MoverOp, most int) (local mem.Buffer, remote uint64) {
	span := wire.Span{Offset: uint64(op.Offset), Len: uint64(op.Local.Len())}
	if op.Spans != nil {
		if c.inSpan == int(op.Spans[c.span].Len) {
			c.span, c.inSpan = c.span+1, 0
		}
		span = op.Spans[c.span]
	}
	most = min(most, int(span.Len)-c.inSpan)
	if op.Local.IsCUDA() {
		local = op.Local.Part(&c.local, c.Offset, most)
	} else {
		p := op.Local.At(&c.local, c.Offset)
		local = mem.Bytes(p[:min(len(p), most)])
	}
	return local, span.Offset + uint64(c.inSpan)
}

// Advance passes the first n bytes of the latest piece.
func (c *Cursor) Advance(n int) { c.Offset, c.inSpan = c.Offset+n, c.inSpan+n }
