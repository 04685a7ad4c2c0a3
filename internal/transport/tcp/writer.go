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

// A write costs microseconds whatever its size, so small frames that come back
// to back share one. The first ones of a run leave at once: a lone message, or
// a header and its body, wait for nothing.
const (
	runGap    = 10 * time.Microsecond // a longer pause ends a run
	runPrompt = 2                     // frames of a run that leave at once

	maxSmall  = 8 << 10 // larger payloads are written from where they lie
	batchSize = 48 << 10
	batchAge  = 100 * time.Microsecond
)

// writer is the sending half. What it owes the socket is buf[sent:], then
// tail.
type writer struct {
	fd   int
	seq  uint32
	buf  []byte
	sent int
	tail [][]byte // the rest of a large frame; the end of list
	list [][]byte
	lent bool // tail is the caller's memory

	blocked bool // the socket took less than it was offered
	fault   error

	run       int
	last      time.Duration // when the previous small frame was done with
	heldSince time.Duration

	tunnel *tunnel
}

func (w *writer) empty() bool { return w.sent == len(w.buf) && len(w.tail) == 0 }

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
		return transport.Buffered // its Data is next
	}
	w.run++
	if w.run > runPrompt {
		now := sys.Now()
		if first {
			w.heldSince = now
		}
		if now-w.last > runGap {
			w.run = 1
		} else if len(w.buf) < batchSize && now-w.heldSince < batchAge {
			w.last = now
			return transport.Buffered
		}
	}
	w.write()
	if w.run >= runPrompt {
		w.last = sys.Now()
	}
	return w.fate()
}

func (w *writer) fate() transport.PostResult {
	switch {
	case w.fault != nil:
		return transport.NoRoom
	case w.lent:
		return transport.ZeroCopy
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
	if w.list == nil {
		w.list = lists.Get().(*pieceList)[:0]
	}
	w.list = append(w.list, pieces...)
	w.tail = w.list
	w.write()
	switch {
	case w.fault != nil:
		w.dropTail()
	case w.blocked && h.Kind == wire.Data:
		w.lent = true
	case w.blocked:
		w.buf = append(w.buf, w.tail[0]...)
		w.dropTail()
	}
	return w.fate()
}

// pad adds filler, so that payload, after one more header, lies in its write as
// it does in its cache line. The kernel often copies a write to the start of a
// page, and on AMD's processors a copy that shifts by a header's size takes
// twice as long.
func (w *writer) pad(payload []byte) {
	if w.buf == nil {
		w.buf = getBuffer()
	}
	if (mem.LineOffset(payload)-len(w.buf)-wire.HeaderSize)%mem.LineSize != 0 {
		n := (mem.LineOffset(payload) - len(w.buf) - 2*wire.HeaderSize) & (mem.LineSize - 1)
		w.buf = append(wire.AppendHeader(w.buf, wire.Header{Kind: filler, Seq: w.seq}, n), make([]byte, n)...)
	}
}

func (w *writer) dropTail() {
	clear(w.list)
	w.list, w.tail, w.lent = w.list[:0], nil, false
}

func (w *writer) push() transport.PushResult {
	var p transport.PushResult
	if !w.empty() && w.fault == nil {
		p.Moved = w.write()
	}
	p.Drained = w.empty()
	if w.lent {
		p.ZeroCopyPending = 1
	}
	return p
}

// write offers the socket all that is owed, and reports whether it took any.
func (w *writer) write() bool {
	var n int
	var err error
	switch {
	case w.tunnel != nil:
		n, err = w.tunnel.send(w.buf[w.sent:], w.tail)
	case len(w.tail) == 0:
		n, err = sys.Send(w.fd, w.buf[w.sent:], nil)
	default:
		n, err = sys.SendList(w.fd, w.buf[w.sent:], w.tail)
	}
	if err != nil && !errors.Is(err, sys.ErrAgain) {
		w.fault = explain(err)
	}
	own := min(n, len(w.buf)-w.sent)
	w.sent += own
	for rest := n - own; rest > 0; {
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

// reclaim copies the rest of a lent frame, since a stream cannot take back a
// frame that it has begun.
func (w *writer) reclaim() {
	if w.lent {
		rest := slices.Concat(w.tail...)
		w.dropTail()
		w.list = append(w.list, rest)
		w.tail = w.list
	}
}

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
