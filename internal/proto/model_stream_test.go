package proto

import (
	"bytes"
	"errors"
	"io"

	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's byte streams.

type streamTraffic struct {
	writing, reading  *call
	written, consumed int
	shut              bool

	streamFrom   int // where in noise its bytes start
	streamWindow int
}

func (s *side) streamBytes(from, n int) []byte { return noise[s.streamFrom+from:][:n] }

// sentBytes is what the stream has taken so far.
func (s *side) sentBytes() int {
	if s.writing != nil {
		return s.written + s.writing.op.moved
	}
	return s.written
}

// narrowStream is narrowChannels for the stream.
func (r *run) narrowStream(s *side) {
	s.streamFrom, s.streamWindow = r.rng.IntN(1000), wire.StreamWindow
	if r.oneIn(2) {
		credit, theirs := 1+r.size(2000), &s.peer.conn.Stream
		s.conn.Stream.credit, theirs.granted = credit, credit
		theirs.owed, s.streamWindow = wire.StreamWindow/8-credit, wire.StreamWindow/8
	}
}

func (r *run) write(s *side) {
	if s.writing != nil || s.written > slotRoom {
		return
	}
	c := r.newOutput(s, StreamWrite, s.streamBytes(s.written, r.size(2000)))
	c.check = func() {
		if c.op.Len != len(c.buf) {
			r.fail(2, "%v succeeds with %d", c, c.op.Len)
		}
	}
	c.waits = func() bool {
		r.note(c, "waits", "for a reader")
		return s.conn.Stream.credit == 0 && s.peer.conn.Stream.held > 0
	}
	s.writing, c.after = c, func() { s.writing, s.written = nil, s.written+c.op.Len }
	r.begins(c)
	if r.oneIn(2) && s.conn.TryWrite(c.buf) {
		r.fastPath(c, "write", len(c.buf))
	} else {
		r.ok(s.conn.Stream.Write(c.op, c.buf))
	}
}

func (r *run) closeWrite(s *side) {
	r.note(s, "side", "closes its stream")
	s.shut = s.conn.Stream.CloseWrite() == nil || s.shut
}

func (r *run) read(s *side) {
	if s.reading != nil {
		return
	}
	c, from := r.newCall(s.host, s, StreamRead, 1+r.size(4000)), s.peer
	c.check = func() {
		if n := c.op.Len; n == 0 || !bytes.Equal(c.buf[:n], from.streamBytes(s.consumed, n)) || !filled(c.buf[n:], 0) {
			r.fail(1, "%v gets %d bytes that are not the stream's at %d", c, n, s.consumed)
		}
	}
	c.waits = func() bool { return s.consumed == from.sentBytes() && !from.shut }
	s.reading, c.after = c, func() {
		s.reading, s.consumed = nil, s.consumed+c.op.Len
		if errors.Is(c.err, io.EOF) && s.consumed != from.sentBytes() && !s.tainted {
			r.fail(5, "%v meets the end at %d of %d bytes", c, s.consumed, from.sentBytes())
		}
	}
	r.begins(c)
	if s.awake() && r.oneIn(2) {
		if n := s.conn.TryRead(c.buf); n > 0 {
			r.fastPath(c, "read", n)
			return
		}
	}
	r.ok(s.conn.Stream.Read(c.op, c.buf))
}

// arrivedBytes is what s has had of the peer's stream.
func (s *side) arrivedBytes() int { return s.consumed + s.conn.Stream.held }
