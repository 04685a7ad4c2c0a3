package proto

import (
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// scratch is the memory in which a connection puts one frame together.
type scratch struct {
	bytes  []byte   // The frame's payload is gathered here.
	pieces [][]byte // The frame's pieces are listed here.
}

// space returns n bytes, which are valid until the next call.
func (s *scratch) space(n int) []byte {
	s.bytes = slices.Grow(s.bytes[:0], n)[:n]
	return s.bytes
}

// gather returns up to most bytes of op's buffer from offset. If fewer than
// least are contiguous there, it copies them to scratch memory and says so.
func (s *scratch) gather(op *Op, offset, least, most int) (p []byte, copied bool) {
	p = op.buf.At(&op.cursor, offset)
	if len(p) >= least {
		return p[:min(len(p), most)], false
	}
	p = s.space(min(most, wire.MaxEager))
	// A list that its owner shortened must not send another message's bytes.
	clear(p[op.buf.Read(&op.cursor, offset, p):])
	return p, true
}

// list returns the pieces of up to most bytes of op's buffer from offset. They
// are valid until the next call.
func (s *scratch) list(op *Op, offset, most int) (pieces [][]byte, size int) {
	clear(s.pieces)
	for s.pieces = s.pieces[:0]; size < most && len(s.pieces) < transport.MaxPieces; {
		p := op.buf.At(&op.cursor, offset+size)
		if len(p) == 0 {
			break
		}
		p = p[:min(len(p), most-size)]
		s.pieces, size = append(s.pieces, p), size+len(p)
	}
	return s.pieces, size
}

// single returns a list of one piece, which is valid until the next list is made.
func (s *scratch) single(p []byte) [][]byte {
	s.forgetPieces()
	s.pieces = append(s.pieces[:0], p)
	return s.pieces
}

// forgetPieces lets go of the memory that the last list named.
func (s *scratch) forgetPieces() { clear(s.pieces) }

// sweep frees the scratch memory if it has not been used since the last call, and reports whether it is kept.
func (s *scratch) sweep() (kept bool) {
	clear(s.pieces[:cap(s.pieces)]) // They would keep the program's last buffer from the collector.
	if len(s.bytes) == 0 {
		s.bytes, s.pieces = nil, nil
		return false
	}
	s.bytes = s.bytes[:0]
	return true
}

// join returns header and buf as one slice, valid until the next frame is made.
func (s *scratch) join(header []byte, buf mem.Buffer) []byte {
	if len(header) == 0 && buf.IsFlat() {
		return buf.Flat()
	}
	p := s.space(len(header) + buf.Len())
	rest := p[copy(p, header):]
	clear(rest[buf.Read(&mem.Cursor{}, 0, rest):])
	return p
}
