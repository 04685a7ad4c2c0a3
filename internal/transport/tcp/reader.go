package tcp

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// readAhead is how far a read goes past the current frame. It may take that much of a large payload,
	// which is then copied twice.
	readAhead = 16 << 10

	// minDirect is the fewest bytes that are worth a system call of their own, straight to their destination.
	// minPiece is the smallest mean size of a piece for which the kernel's scatter beats a copy.
	minDirect = 4 << 10
	minPiece  = 512
)

// reader is the receiving half. It has read buf[used:] and not yet passed it on.
type reader struct {
	fd   int
	seq  uint32
	buf  []byte
	used int

	// The current Data frame has left more bytes to come, which belong at offset in transfer id.
	id, offset uint64
	left       int

	// A link that has slept expects a frame as large as its last, and reads that with one call. The second
	// copy costs less than another call, and a stream's reader gets all that was written at once.
	lastSize, expected int

	records *recordLayer
}

// poll makes at most one read, and none while there are frames in the buffer.
func (r *reader) poll(s transport.Sink) (bool, error) {
	if !r.ready() {
		if r.left >= minDirect {
			if pipe, most := r.pipeFor(s); pipe != nil {
				return r.readToPipe(s, pipe, most)
			}
			room := s.Room(r.id, r.offset, r.left)
			if n := mem.List(room).Len(); n >= minDirect && n >= minPiece*len(room) {
				return r.readDirect(s, room)
			}
		}
		if found, err := r.fill(); !found {
			return false, err
		}
	}
	sys.RaceSync()
	return true, r.parse(s)
}

// ready reports whether parse has something to do.
func (r *reader) ready() bool { return r.missing() <= 0 }

// missing is how many more bytes parse needs. A header that it will refuse
// needs none.
func (r *reader) missing() int {
	have := r.buf[r.used:]
	switch {
	case r.left > 0:
		return 1 - len(have)
	case len(have) < wire.HeaderSize:
		return wire.HeaderSize - len(have)
	}
	h, n := wire.ParseHeader(have)
	if h.Kind == wire.Data || h.Seq != r.seq || n > wire.MaxEager {
		return 0
	}
	return wire.HeaderSize + n - len(have)
}

// fill reads the socket once into buf, and reports whether any bytes came.
func (r *reader) fill() (bool, error) {
	if r.buf == nil {
		r.buf = getBuffer()
	}
	want := max(r.missing(), min(r.left, wire.MaxEager), r.expected) + readAhead
	r.expected = 0
	if r.used == len(r.buf) || len(r.buf)+want > cap(r.buf) {
		r.buf, r.used = r.buf[:copy(r.buf, r.buf[r.used:])], 0
	}
	var n int
	var err error
	if room := r.buf[len(r.buf) : len(r.buf)+want]; r.records == nil {
		n, err = readResult(sys.Recv(r.fd, room))
	} else {
		n, err = readResult(r.records.recv(room))
	}
	r.buf = r.buf[:len(r.buf)+n]
	return n > 0, err
}

// readDirect reads the socket once, straight into the destination of the current Data frame.
func (r *reader) readDirect(s transport.Sink, room [][]byte) (bool, error) {
	var n int
	var err error
	if r.records == nil {
		n, err = readResult(sys.RecvList(r.fd, room))
	} else {
		n, err = readResult(r.records.recv(room...))
	}
	r.filled(s, n)
	return n > 0, err
}

// filled follows a read that has put n bytes of the current Data frame at their destination.
func (r *reader) filled(s transport.Sink, n int) {
	if n > 0 {
		sys.RaceSync()
		r.offset += uint64(n)
		r.left -= n
		s.Filled(r.id, n)
	}
}

// readResult turns the result of a read into the link's terms: no data is no error, and end of file is ErrGone.
func readResult(n int, err error) (int, error) {
	switch {
	case n > 0 || errors.Is(err, sys.ErrAgain):
		return n, nil
	case err == nil:
		return 0, transport.ErrGone
	}
	return 0, linkError(err)
}

// parse passes the buffered frames to s, until s asks to stop.
func (r *reader) parse(s transport.Sink) error {
	for more := true; more; {
		have := r.buf[r.used:]
		if r.left > 0 && len(have) > 0 {
			more = r.place(s, have[:min(len(have), r.left)])
			continue
		}
		if len(have) < wire.HeaderSize {
			return nil
		}
		h, n := wire.ParseHeader(have)
		payload := have[wire.HeaderSize:min(len(have), wire.HeaderSize+n)]
		switch {
		case h.Seq != r.seq || h.Kind != wire.Data && n > wire.MaxEager:
			return fmt.Errorf("the stream is corrupt: frame %d is numbered %d and has %d bytes", r.seq, h.Seq, n)
		case h.Kind == wire.Data:
			r.id, r.offset, r.left = h.A, h.B+uint64(len(payload)), n-len(payload)
		case len(payload) < n:
			return nil
		}
		r.used += wire.HeaderSize + len(payload)
		if h.Kind != filler {
			r.seq++
			if n >= minDirect || h.Kind == wire.Data || h.Kind == wire.Eager {
				r.lastSize = n
			}
			more = s.Frame(h, payload)
		}
	}
	return nil
}

// place copies the start of p to the destination of the current Data frame.
func (r *reader) place(s transport.Sink, p []byte) bool {
	n, more := len(p), true
	if room := s.Room(r.id, r.offset, len(p)); len(room) > 0 {
		n = 0
		for _, piece := range room {
			n += copy(piece, p[n:])
		}
		more = s.Filled(r.id, n)
	}
	r.used += n
	r.offset += uint64(n)
	r.left -= n
	return more
}

// release is called before a sleep. It returns the buffer to the pool if it holds nothing.
func (r *reader) release() {
	if r.used == len(r.buf) {
		putBuffer(r.buf)
		r.buf, r.used = nil, 0
		if r.lastSize <= wire.MaxEager {
			r.expected = r.lastSize
		}
	}
}

// linkError returns the link's error for an error of its socket.
func linkError(err error) error {
	switch {
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return transport.ErrGone
	case errors.Is(err, unix.ETIMEDOUT):
		return errSilent
	}
	return fmt.Errorf("the connection failed: %w", err)
}
