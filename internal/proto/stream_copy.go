package proto

import (
	"slices"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the reads and writes with which a copy, such as that of a file, uses the stream. They move many
// bytes at a time, and through a pipe where the link can splice.

// opCopy is the state of a read or a write that is a step of a copy.
type opCopy struct {
	step bool
	pipe *sys.Pipe // It is the source of a write, and a read's second destination. It may be nil.
}

// topUp is the unused part of the buffer of a copy's read that has completed. Whoever polls goes on filling it until
// the reader is back, which saves those bytes a stay in a chunk.
type topUp struct {
	op   *Op
	room []byte
}

// Patient reports whether op gains little from a quick wake-up, so that a spin would only waste CPU time. That is
// so for the steps of a long copy, and for a write that cannot complete before the peer has read more.
func (op *Op) Patient() bool {
	return op.copy.step || op.Kind == StreamWrite && op.want-op.moved > op.Conn.Stream.credit
}

// Splices reports whether the link can move the stream's bytes through a pipe.
func (s *Stream) Splices() bool {
	splicer, ok := s.conn.Link.(transport.Splicer)
	return ok && splicer.Splices()
}

// PassesPages reports whether the link splices, and does so with no copy in either direction.
func (s *Stream) PassesPages() bool {
	return s.Splices() && s.conn.Link.(transport.Splicer).PassesPages()
}

// WriteStep is Write for all of a pipe's bytes, or for p if pipe is nil. EndStep must follow its completion.
func (s *Stream) WriteStep(op *Op, p []byte, pipe *sys.Pipe) error {
	op.copy = opCopy{step: true, pipe: pipe}
	if pipe != nil {
		return s.write(op, nil, pipe.Len())
	}
	return s.Write(op, p)
}

// ReadStep is Read for bytes that land either in p or in pipe, which is nil or empty. EndStep must follow its
// completion, and can add to its Len.
func (s *Stream) ReadStep(op *Op, p []byte, pipe *sys.Pipe) error {
	op.copy = opCopy{step: true, pipe: pipe}
	return s.Read(op, p)
}

// EndStep ends the stream's use of op's buffer and pipe.
func (s *Stream) EndStep(op *Op) {
	if s.topUp.op == op {
		s.topUp = topUp{}
	}
	op.copy = opCopy{}
}

// postPipe is postData for a write from a pipe.
func (s *Stream) postPipe(op *Op) int {
	c := s.conn
	n := min(s.credit, op.want-op.moved, c.Caps.MaxData)
	h := wire.Header{Kind: wire.Data, A: wire.StreamID, B: s.sent}
	r := c.Link.(transport.Splicer).PostPipe(h, op.copy.pipe, n)
	if !c.notePost(r) {
		return 0
	}
	c.noteData(op, r, n)
	return n
}

func (in *inbound) PipeRoom(id, offset uint64, most int) (*sys.Pipe, int) {
	s := &in.Stream
	op := s.reads.First()
	if id != wire.StreamID || op == nil || op.copy.pipe == nil || len(s.topUp.room) > 0 {
		return nil, 0
	}
	if len(s.nextRoom(offset, most)) == 0 { // The bytes are to be dropped, or break the protocol.
		return nil, 0
	}
	return op.copy.pipe, min(most, s.granted)
}

// beginTopUp follows the first n bytes of a copy's read.
func (s *Stream) beginTopUp(op *Op, n int) {
	if op.copy.pipe == nil || op.copy.pipe.Len() == 0 {
		s.topUp = topUp{op, op.buf.Flat()[n:]}
	}
}

// Unread puts a copy of p, the last bytes that were read, back at the front of the stream.
func (s *Stream) Unread(p []byte) {
	c := s.conn
	if c.closing {
		return
	}
	s.unread = slices.Concat(p, s.unread)
	s.held += len(p)
	s.owed -= len(p) // They have been counted once, and will be again.
	for op := s.reads.First(); op != nil && s.held > 0; op = s.reads.First() {
		op.leave()
		s.readHeld(op, op.buf.Flat())
	}
}
