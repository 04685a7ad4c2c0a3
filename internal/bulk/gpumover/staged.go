package gpumover

import (
	"cmp"

	"github.com/weftcomm/weft/internal/bulk/staging"
)

// maxSpent bounds the staging chunks that a link may still be reading in place.
const maxSpent = 4

// reader stages the source of one transfer at a time.
type reader struct {
	staging.Reader
	serves *transfer
}

func (t *transfer) Read(i, offset, limit int) ([]byte, error) {
	if !t.open() {
		return nil, t.fault
	}
	m, p := t.mover, t.pipe
	for i >= len(p.readers) {
		p.readers = append(p.readers, reader{})
	}
	r := &p.readers[i]
	if r.serves != t {
		r.Reset(&p.Pipe)
		r.serves = t
	}
	bytes, err := r.Read(&p.Pipe, t.buf, offset, limit)
	if p.Spent() >= maxSpent {
		m.conn.Reclaim()
	}
	m.freeSpent(p)
	return bytes, err
}

func (t *transfer) EndRead() {
	p := t.pipe
	if p == nil {
		return
	}
	for i := range p.readers {
		if r := &p.readers[i]; r.serves == t {
			r.Reset(&p.Pipe)
			r.serves = nil
		}
	}
}

func (t *transfer) Room(offset, most int) []byte {
	if !t.open() {
		return nil
	}
	p := t.pipe
	if p.writing != t || !p.writer.Continues(offset) {
		if p.writing != nil {
			p.writing.flush()
		}
		if t.fault == nil {
			t.fault = p.writer.Begin(&p.Pipe, t.buf, offset)
			p.writing = t
		}
	}
	if t.fault != nil {
		return nil
	}
	return p.writer.Room(most)
}

func (t *transfer) Filled(n int) {
	if t.fault == nil {
		t.pipe.writer.Filled(n)
	}
}

// flush begins the upload of the bytes that the pipe's writer holds, if they are t's.
func (t *transfer) flush() {
	p := t.pipe
	if p.writing != t {
		return
	}
	err := p.writer.Flush(&p.Pipe, &t.cursor)
	t.fault, t.ticket, p.writing = cmp.Or(t.fault, err), p.Ticket(), nil
}
