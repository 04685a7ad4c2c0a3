package proto

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Stream is a connection's byte stream. Its bytes go in Data frames, under a
// window of credit. They land in the buffer of a read that waits, or else in
// chunks that the next reads empty.
type Stream struct {
	writes container.List[Op]
	credit int
	sent   uint64
	cutAt  uint64 // This was sent when a write was last cancelled.
	shut   bool   // No more writes are taken.
	endDue bool   // A StreamEnd frame is to follow the writes.

	reads       container.List[Op] // It is empty unless held is 0.
	topUp       topUp
	unread      []byte // These held bytes come before those of chunks. See Unread.
	chunks      container.FIFO[*message]
	tail        *message // This is the last of chunks, or nil.
	head        int      // This many bytes of the first chunk have been read.
	held        int
	seen        uint64
	granted     int
	owed        int
	endReceived bool
	contended   int // The stream counts as Contended for this many more reads.

	conn *Conn
}

const chunkSize = wire.MaxEager

// contendedReads is for how many reads a stream stays Contended after another goroutine has used it.
const contendedReads = 16

// Contended reports whether op is a read on a stream that other goroutines have
// lately used during one. That is how net/http and gRPC work: the reader hands
// what it gets to those, and they need its processor to make the next bytes come.
func (op *Op) Contended() bool { return op.Kind == StreamRead && op.Conn.Stream.contended > 0 }

func (s *Stream) noteContention() {
	if !s.reads.Empty() {
		s.contended = contendedReads
	}
}

var errShut = fmt.Errorf("this side has closed the stream for writing: %w", syscall.EPIPE)

// TryWrite adds p to the stream if it fits one frame that can leave at once.
func (c *Conn) TryWrite(p []byte) bool {
	s := &c.Stream
	s.noteContention()
	if uint(len(p)-1) >= uint(min(c.putLimit(), s.credit)) || c.sendErr != nil || s.shut || !s.writes.Empty() {
		return false
	}
	if r := c.Link.Post(wire.Header{Kind: wire.Data, A: wire.StreamID, B: s.sent}, p); r != transport.Sent {
		if !c.notePost(r) {
			return false
		}
		if r == transport.InPlace {
			c.reclaim()
		}
	}
	s.sent, s.credit = s.sent+uint64(len(p)), s.credit-len(p)
	c.Counts.BytesSent += uint64(len(p))
	return true
}

// TryRead reads the link's next frame into p, if that is the stream's and p
// holds it. It waits a moment for the frame.
func (c *Conn) TryRead(p []byte) (n int) {
	s := &c.Stream
	if c.peeker == nil || c.backlog || c.recvErr != nil || s.held > 0 || s.endReceived || !s.reads.Empty() {
		return 0
	}
	h, payload := c.peeker.Peek(true)
	n = len(payload)
	if h.Kind != wire.Data || h.A != wire.StreamID || h.B != s.seen || n == 0 || n > min(len(p), s.granted) {
		return 0
	}
	if mem.IsWords(n) {
		mem.CopyWords(&p[0], &payload[0], n)
	} else {
		mem.Copy(p, payload)
	}
	c.peeker.Skip()
	c.noteArrival(n)
	s.consumed(n)
	if c.backlog {
		c.pumpSoon()
	}
	return n
}

// Write begins op, which adds p to the stream. Its Len is how much it added,
// also if it fails.
func (s *Stream) Write(op *Op, p []byte) error { return s.write(op, p, len(p)) }

func (s *Stream) write(op *Op, p []byte, size int) error {
	c := s.conn
	if !c.begin(op, StreamWrite) {
		return c.beginError(op)
	}
	op.buf, op.moved, op.want = mem.Bytes(p), 0, size
	if s.shut && c.sendErr == nil {
		c.retire(op, errShut)
	} else {
		c.enqueue(op, &s.writes)
	}
	return nil
}

// CloseWrite has the peer's reads end after the writes that have begun.
func (s *Stream) CloseWrite() error {
	c := s.conn
	if c.sendErr == nil && !s.shut {
		s.shut, s.endDue = true, true
		c.pumpSoon()
	}
	if c.closingReceived && !c.closing {
		return nil
	}
	return c.sendErr
}

func (s *Stream) fill() bool {
	c := s.conn
	for bytes := 0; !s.writes.Empty(); {
		op := s.writes.First()
		if op.moved < op.want {
			if s.credit == 0 {
				return true
			}
			if bytes >= pumpBytes {
				return false
			}
			n := s.post(op)
			if n == 0 {
				return false
			}
			s.sent, s.credit, bytes = s.sent+uint64(n), s.credit-n, bytes+n
		}
		if op.moved == op.want {
			c.posted(op)
		}
	}
	if s.endDue && !c.closingReceived && !c.post(wire.Header{Kind: wire.StreamEnd}, nil) {
		return false
	}
	s.endDue = false
	return true
}

// post posts one frame of a write, and returns how many bytes that had.
func (s *Stream) post(op *Op) int {
	if op.copy.pipe != nil {
		return s.postPipe(op)
	}
	return s.conn.postData(op, wire.StreamID, s.sent, s.credit)
}

func (s *Stream) onCredit(h wire.Header) bool {
	c := s.conn
	s.credit = min(s.credit+int(min(h.A, wire.MaxCredit)), wire.MaxCredit)
	c.backlog = c.backlog || !s.writes.Empty()
	return true
}

// CancelReads fails the stream's pending reads.
func (s *Stream) CancelReads(cause error) {
	s.contended = contendedReads
	s.failReads(cause)
}

func (s *Stream) failReads(err error) {
	for op := s.reads.First(); op != nil; op = s.reads.First() {
		op.leave()
		s.conn.finish(op, err)
	}
}

// CancelWrites is CancelReads for writes. What they have posted still arrives.
func (s *Stream) CancelWrites(cause error) {
	c := s.conn
	if c.ended {
		return
	}
	c.reclaim()
	if !s.writes.Empty() && errors.Is(cause, os.ErrDeadlineExceeded) {
		cause = c.Overdue(cause, s.writes.First())
	}
	for op := s.writes.First(); op != nil; op = s.writes.First() {
		s.cutAt = s.sent
		c.retire(op, cause)
	}
	c.pumpSoon()
}

// Read begins op, which completes when p, which is not empty, holds at least
// one byte. Its Len is how many.
func (s *Stream) Read(op *Op, p []byte) error {
	c := s.conn
	if !c.begin(op, StreamRead) {
		return c.beginError(op)
	}
	op.Len = 0
	switch {
	case s.held > 0:
		s.readHeld(op, p)
	case s.endReceived && !c.closing:
		c.finish(op, io.EOF)
	case c.recvErr != nil:
		c.finish(op, c.recvErr)
	default:
		op.buf, s.contended = mem.Bytes(p), max(s.contended-1, 0)
		op.join(&s.reads, waiting)
	}
	return nil
}

// readHeld completes a read with bytes that are held.
func (s *Stream) readHeld(op *Op, p []byte) {
	c := s.conn
	c.inCopy = op
	op.Len = s.take(p)
	c.inCopy = nil
	s.consumed(op.Len)
	if c.control.Len() > 0 {
		c.pumpSoon()
	}
	c.finish(op, nil)
}

// take moves held bytes to p.
func (s *Stream) take(p []byte) (n int) {
	if s.unread != nil {
		n = copy(p, s.unread)
		s.unread, s.held = s.unread[n:], s.held-n
		if len(s.unread) == 0 {
			s.unread = nil
		}
	}
	for n < len(p) && s.held > 0 {
		m := s.chunks.Peek()
		k := copy(p[n:], m.data[s.head:])
		n, s.held = n+k, s.held-k
		s.head += k
		if s.head == len(m.data) {
			s.dropChunk()
		}
	}
	return n
}

func (s *Stream) dropChunk() {
	s.chunks.Pop().free()
	s.head = 0
	if s.chunks.Len() == 0 {
		s.tail = nil
	}
}

func (s *Stream) discard() {
	s.held, s.unread = 0, nil
	for s.chunks.Len() > 0 {
		s.dropChunk()
	}
}

func (s *Stream) consumed(n int) {
	s.owed += n
	if s.owed >= streamCreditBatch {
		s.conn.queueControl(wire.Header{Kind: wire.StreamCredit, A: uint64(s.owed)})
		s.owed = 0
	}
}

func (s *Stream) creditPosted(h wire.Header) { s.granted += int(h.A) }

// nextRoom returns where the next bytes belong, or nothing if they are to be dropped.
func (s *Stream) nextRoom(offset uint64, most int) []byte {
	c := s.conn
	if c.closing {
		return nil
	}
	if offset != s.seen || s.granted == 0 || s.endReceived {
		c.violation("bytes beyond the stream's credit or end", wire.Header{Kind: wire.Data, A: wire.StreamID, B: offset})
		return nil
	}
	var room []byte
	if len(s.topUp.room) > 0 {
		room = s.topUp.room
	} else if op := s.reads.First(); op != nil {
		room = op.buf.Flat()
	} else {
		if s.tail == nil || len(s.tail.data) == chunkSize {
			s.tail = newMessage(chunkSize)
			s.tail.data = s.tail.data[:0]
			s.chunks.Push(s.tail)
		}
		room = s.tail.data[len(s.tail.data):chunkSize]
	}
	return room[:min(len(room), most, s.granted)]
}

func (s *Stream) room(offset uint64, most int) [][]byte {
	room := s.nextRoom(offset, most)
	if len(room) == 0 {
		return nil
	}
	return s.conn.scratch.single(room)
}

func (c *Conn) noteArrival(n int) {
	s := &c.Stream
	s.seen, s.granted, c.seen = s.seen+uint64(n), s.granted-n, c.seen+uint64(n)
	c.Counts.arrived(0, n)
}

// filled takes n bytes in what nextRoom returned.
func (s *Stream) filled(n int) bool {
	c := s.conn
	c.noteArrival(n)
	if len(s.topUp.room) > 0 {
		s.topUp.room = s.topUp.room[n:]
		s.topUp.op.Len += n
		s.consumed(n)
	} else if op := s.reads.First(); op != nil {
		op.leave()
		op.Len = n
		if op.copy.step {
			s.beginTopUp(op, n)
		}
		s.consumed(n)
		c.finish(op, nil)
	} else {
		s.tail.data, s.held = s.tail.data[:len(s.tail.data)+n], s.held+n
	}
	return c.keepPolling()
}

func (s *Stream) onData(h wire.Header, payload []byte) bool {
	c := s.conn
	for offset := h.B; len(payload) > 0; {
		room := s.nextRoom(offset, len(payload))
		if len(room) == 0 {
			return c.fault == nil
		}
		mem.Copy(room, payload[:len(room)])
		s.filled(len(room))
		payload, offset = payload[len(room):], offset+uint64(len(room))
	}
	return c.keepPolling()
}

func (s *Stream) onEnd() bool {
	s.endReceived = true
	s.CancelReads(io.EOF)
	return s.conn.keepPolling()
}
