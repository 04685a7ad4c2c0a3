package tcp

import (
	"errors"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// A write costs microseconds whatever its size, so small frames that are posted back to back, which is called
// a run, share one. The first frames of a run are written at once, so that a lone message, or a header and
// its body, wait for nothing.
const (
	runGap    = 10 * time.Microsecond // A longer pause ends a run.
	runPrompt = 2                     // This many frames of a run are written at once.

	maxSmall  = 8 << 10                // Larger payloads are written from the caller's memory.
	batchSize = 48 << 10               // A batch is written when it has this many bytes.
	batchAge  = 100 * time.Microsecond // A batch is written when it is this old.
)

// writer is the sending half. It has yet to write buf[sent:], and then tail or piped.
type writer struct {
	fd      int
	seq     uint32
	buf     []byte
	sent    int
	tail    [][]byte // The unwritten part of a large frame's payload. It is a suffix of list.
	list    [][]byte
	inPlace bool // The tail is the caller's memory, or the payload is in the caller's pipe.

	pipe  *sys.Pipe
	piped int // This many bytes of a frame's payload are still in pipe.

	blocked bool // The socket took less than it was offered.
	fault   error

	run           int           // The number of frames in this run so far.
	last          time.Duration // When the previous small frame was buffered or written.
	bufferedSince time.Duration

	records *recordLayer
}

func (w *writer) empty() bool { return w.sent == len(w.buf) && len(w.tail) == 0 && w.piped == 0 }

// open begins a frame in buf, unless there is no room.
func (w *writer) open(h wire.Header, length int) bool {
	if w.blocked || w.fault != nil {
		return false
	}
	sys.RaceSync()
	if w.buf == nil {
		w.buf = getBuffer()
	}
	h.Seq = w.seq
	w.seq++
	w.buf = wire.AppendHeader(w.buf, h, length)
	return true
}

func (w *writer) post(h wire.Header, payload []byte) transport.PostResult {
	if len(payload) > maxSmall {
		return w.postList(h, [][]byte{payload})
	}
	first := len(w.buf) == 0
	if !w.open(h, len(payload)) {
		return transport.NoRoom
	}
	w.buf = append(w.buf, payload...)
	if h.Kind == wire.Write && len(w.buf) < batchSize {
		return transport.Buffered // Its Data is next, and can share the write.
	}
	w.run++
	if w.run > runPrompt {
		now := sys.Now()
		if first {
			w.bufferedSince = now
		}
		if now-w.last > runGap {
			w.run = 1
		} else if len(w.buf) < batchSize && now-w.bufferedSince < batchAge {
			w.last = now
			return transport.Buffered
		}
	}
	w.write()
	if w.run >= runPrompt {
		w.last = sys.Now()
	}
	return w.result()
}

func (w *writer) result() transport.PostResult {
	switch {
	case w.fault != nil:
		return transport.NoRoom
	case w.inPlace:
		return transport.InPlace
	case w.blocked:
		return transport.Buffered
	}
	return transport.Sent
}

func (w *writer) postList(h wire.Header, pieces [][]byte) transport.PostResult {
	if w.blocked || w.fault != nil {
		return transport.NoRoom
	}
	w.pad(pieces[0])
	w.open(h, mem.List(pieces).Len())
	w.setTail(pieces...)
	w.write()
	switch {
	case w.fault != nil:
		w.dropTail()
	case w.blocked && h.Kind == wire.Data:
		w.inPlace = true
	case w.blocked:
		w.buf = append(w.buf, w.tail[0]...)
		w.dropTail()
	}
	return w.result()
}

// pad adds a filler frame, so that payload, after one more header, has the same alignment in the write as it
// has in its cache line. The kernel often copies a write to the start of a page, and on AMD's processors a
// copy that shifts by a header's size takes twice as long.
func (w *writer) pad(payload []byte) {
	if w.buf == nil {
		w.buf = getBuffer()
	}
	if (mem.LineOffset(payload)-len(w.buf)-wire.HeaderSize)%mem.LineSize != 0 {
		n := (mem.LineOffset(payload) - len(w.buf) - 2*wire.HeaderSize) & (mem.LineSize - 1)
		w.buf = append(wire.AppendHeader(w.buf, wire.Header{Kind: filler, Seq: w.seq}, n), make([]byte, n)...)
	}
}

func (w *writer) setTail(pieces ...[]byte) {
	if w.list == nil {
		w.list = lists.Get().(*pieceList)[:0]
	}
	w.list = append(w.list, pieces...)
	w.tail = w.list
}

func (w *writer) dropTail() {
	clear(w.list)
	w.list, w.tail, w.inPlace = w.list[:0], nil, false
	w.pipe, w.piped = nil, 0
}

func (w *writer) push() transport.PushResult {
	var p transport.PushResult
	if !w.empty() && w.fault == nil {
		p.Moved = w.write()
	}
	p.Drained = w.empty()
	if w.inPlace {
		p.InPlacePending = 1
	}
	return p
}

// write offers the socket all that is unwritten, and reports whether it took any.
func (w *writer) write() bool {
	var n int
	var err error
	switch {
	case w.records != nil:
		n, err = w.records.send(w.buf[w.sent:], w.tail)
	case w.piped > 0:
		n, err = w.pipe.ToSocket(w.fd, w.buf[w.sent:], w.piped)
	case len(w.tail) == 0:
		n, err = sys.Send(w.fd, w.buf[w.sent:], nil)
	default:
		n, err = sys.SendList(w.fd, w.buf[w.sent:], w.tail)
	}
	if err != nil && !errors.Is(err, sys.ErrAgain) {
		w.fault = linkError(err)
	}
	own := min(n, len(w.buf)-w.sent)
	w.sent += own
	spliced := min(n-own, w.piped)
	w.piped -= spliced
	for rest := n - own - spliced; rest > 0; {
		taken := min(rest, len(w.tail[0]))
		w.tail[0], rest = w.tail[0][taken:], rest-taken
		if len(w.tail[0]) == 0 {
			w.tail = w.tail[1:]
		}
	}
	w.blocked = !w.empty()
	if !w.blocked {
		w.buf, w.sent = w.buf[:0], 0
		w.dropTail()
	}
	return n > 0
}

// reclaim copies the rest of an in-place payload, since a stream cannot take back a frame that it has begun.
func (w *writer) reclaim() {
	if w.inPlace {
		rest := slices.Concat(w.tail...)
		if w.piped > 0 {
			rest = w.takePiped()
		}
		w.dropTail()
		w.setTail(rest)
	}
}

// release returns the buffers to their pools if they hold nothing.
func (w *writer) release() {
	if w.empty() {
		putBuffer(w.buf)
		w.buf = nil
		if w.list != nil {
			lists.Put((*pieceList)(w.list[:transport.MaxPieces]))
			w.list = nil
		}
	}
}
