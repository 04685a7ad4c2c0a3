package tcp

import (
	"fmt"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file moves payloads between the socket and a pipe, with no copy. An encrypted link cannot.

func (l *link) Splices() bool { return l.records == nil }

func (l *link) PassesPages() bool { return true }

func (l *link) PostPipe(h wire.Header, pipe *sys.Pipe, n int) transport.PostResult {
	w := &l.out
	if !w.open(h, n) {
		return transport.NoRoom
	}
	w.pipe, w.piped = pipe, n
	w.write()
	if w.fault != nil {
		w.dropTail()
	}
	w.inPlace = w.piped > 0
	return w.result()
}

// takePiped returns the unwritten part of a payload that is in a pipe.
func (w *writer) takePiped() []byte {
	rest := make([]byte, w.piped)
	if err := w.pipe.Take(rest); err != nil {
		w.fault = fmt.Errorf("reading a payload from its pipe: %w", err)
	}
	return rest
}

// pipeFor returns the pipe into which s wants the current Data frame, if there is one.
func (r *reader) pipeFor(s transport.Sink) (pipe *sys.Pipe, most int) {
	if sink, ok := s.(transport.PipeSink); ok && r.records == nil {
		return sink.PipeRoom(r.id, r.offset, r.left)
	}
	return nil, 0
}

// readToPipe is readDirect for a destination that is a pipe.
func (r *reader) readToPipe(s transport.Sink, pipe *sys.Pipe, most int) (bool, error) {
	n, err := readResult(pipe.FromSocket(r.fd, most))
	r.filled(s, n)
	return n > 0, err
}

var _ transport.Splicer = (*link)(nil)
