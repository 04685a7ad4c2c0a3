package staging

import (
	"slices"

	"github.com/weftcomm/weft/internal/mem"
)

// A Reader fetches up to readAhead chunks at a time. A mark costs as much as a copy, so it waits until it has
// room for chunksPerMark of them.
const (
	readAhead     = 4
	chunksPerMark = 2
)

// Reader downloads one buffer from the GPU, in order.
type Reader struct {
	ahead      []busyChunk // Each of these holds ChunkSize bytes, except the buffer's last.
	start, end int         // The chunks in ahead cover this range of the buffer.
	cursor     mem.Cursor
}

// Read returns some bytes of buf from offset on, and fetches more, up to limit. It returns nil while the GPU has
// yet to deliver them. The offsets of successive calls must not decrease, and buf may change only after Reset.
func (r *Reader) Read(p *Pipe, buf mem.Buffer, offset, limit int) ([]byte, error) {
	if len(r.ahead) > 0 && offset >= min(r.start+mem.ChunkSize, r.end) {
		p.spent = append(p.spent, r.ahead[0].Chunk)
		r.ahead = slices.Delete(r.ahead, 0, 1)
		r.start += mem.ChunkSize
	}
	if len(r.ahead) == 0 {
		r.start, r.end = offset, offset
	}
	if len(r.ahead) <= readAhead-chunksPerMark && r.end < limit {
		if err := r.refill(p, buf, limit); err != nil {
			return nil, err
		}
	}
	first := r.ahead[0]
	if done, err := p.Done(first.ticket); !done || err != nil {
		return nil, err
	}
	return first.Host[offset-r.start : min(r.end-r.start, mem.ChunkSize)], nil
}

func (r *Reader) refill(p *Pipe, buf mem.Buffer, limit int) error {
	defer p.mark()
	for len(r.ahead) < readAhead && r.end < limit {
		if err := r.fetch(p, buf, min(limit-r.end, mem.ChunkSize)); err != nil {
			return err
		}
		if len(r.ahead) == 1 {
			p.mark() // The caller waits for this chunk.
		}
	}
	return nil
}

func (r *Reader) fetch(p *Pipe, buf mem.Buffer, n int) error {
	chunk, err := p.Device.Chunk()
	if err != nil {
		return err
	}
	if err = p.plan(buf, &r.cursor, r.end, chunk, n, false); err == nil {
		err = p.submit(n)
	}
	r.ahead = append(r.ahead, busyChunk{chunk, p.Ticket()})
	r.end += n
	return err
}

// Reset waits until the GPU no longer reads the buffer, and prepares the Reader for another.
func (r *Reader) Reset(p *Pipe) {
	for _, m := range r.ahead {
		p.Wait(m.ticket)
		p.spent = append(p.spent, m.Chunk)
	}
	*r = Reader{ahead: r.ahead[:0]}
}
