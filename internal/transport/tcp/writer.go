package tcp

import (
	"errors"
	"time"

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
	tail []byte // the rest of a Data frame
	lent bool   // tail is the caller's memory

	blocked bool // the socket took less than it was offered
	fault   error

	run       int
	last      time.Duration // when the previous small frame was done with
	heldSince time.Duration
}

func (w *writer) empty() bool { return w.sent == len(w.buf) && len(w.tail) == 0 }

func (w *writer) post(h wire.Header, payload []byte) transport.Posted {
	if w.blocked || w.fault != nil {
		return transport.Refused
	}
	sys.RaceSync()
	if w.buf == nil {
		w.buf = getBuffer()
	}
	first := len(w.buf) == 0
	h.Seq = w.seq
	w.seq++
	w.buf = wire.AppendHeader(w.buf, h, len(payload))
	if len(payload) > maxSmall {
		return w.postLarge(h.Kind, payload)
	}
	w.buf = append(w.buf, payload...)
	if w.run++; w.run > runPrompt {
		now := sys.Now()
		if first {
			w.heldSince = now
		}
		if now-w.last > runGap {
			w.run = 1
		} else if len(w.buf) < batchSize && now-w.heldSince < batchAge {
			w.last = now
			return transport.Held
		}
	}
	w.write()
	if w.run >= runPrompt {
		w.last = sys.Now()
	}
	return w.fate()
}

func (w *writer) fate() transport.Posted {
	switch {
	case w.fault != nil:
		return transport.Refused
	case w.lent:
		return transport.Lent
	case w.blocked:
		return transport.Held
	}
	return transport.Sent
}

func (w *writer) postLarge(kind wire.Kind, payload []byte) transport.Posted {
	w.tail = payload
	w.write()
	switch {
	case w.fault != nil:
		w.tail = nil
	case w.blocked && kind == wire.Data:
		w.lent = true
	case w.blocked:
		w.buf, w.tail = append(w.buf, w.tail...), nil
	}
	return w.fate()
}

func (w *writer) push() transport.Pushed {
	var p transport.Pushed
	if !w.empty() && w.fault == nil {
		p.Moved = w.write()
	}
	p.Drained = w.empty()
	if w.lent {
		p.Loans = 1
	}
	return p
}

// write offers the socket all that is owed, and reports whether it took any.
func (w *writer) write() bool {
	n, err := sys.Send(w.fd, w.buf[w.sent:], w.tail)
	if err != nil && !errors.Is(err, sys.ErrAgain) {
		w.fault = explain(err)
	}
	own := min(n, len(w.buf)-w.sent)
	w.sent += own
	w.tail = w.tail[n-own:]
	if w.blocked = !w.empty(); !w.blocked {
		w.buf, w.sent, w.tail, w.lent = w.buf[:0], 0, nil, false
	}
	return n > 0
}

// reclaim copies the rest of a lent frame, since a stream cannot take back a
// frame that it has begun.
func (w *writer) reclaim() {
	if w.lent {
		w.tail, w.lent = append([]byte(nil), w.tail...), false
	}
}

func (w *writer) release() {
	if w.empty() {
		putBuffer(w.buf)
		w.buf = nil
	}
}
