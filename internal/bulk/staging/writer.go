package staging

import (
	"cmp"

	"github.com/weftcomm/weft/internal/mem"
)

// Writer collects a run of consecutive bytes for one buffer in a chunk, and uploads the run to the GPU.
type Writer struct {
	chunk       mem.Chunk // Its Host is nil between runs.
	buf         mem.Buffer
	start, used int // The run starts at this offset in buf, and has this many bytes so far.
}

// Continues reports whether the current run ends at offset and has room for more.
func (w *Writer) Continues(offset int) bool {
	return w.chunk.Host != nil && offset == w.start+w.used && w.used < mem.ChunkSize
}

// Begin starts a run at offset in buf. The previous run must have been flushed or discarded.
func (w *Writer) Begin(p *Pipe, buf mem.Buffer, offset int) (err error) {
	if len(p.uploads) >= maxUploads {
		p.Wait(p.uploads[0].ticket)
	}
	w.buf, w.start, w.used = buf, offset, 0
	w.chunk, err = p.Device.Chunk()
	return err
}

// Room returns the space for the run's next bytes, of which it has no more than most.
func (w *Writer) Room(most int) []byte { return w.chunk.Host[w.used:min(w.used+most, mem.ChunkSize)] }

// Filled adds n bytes of Room to the run.
func (w *Writer) Filled(n int) { w.used += n }

// Flush begins the upload of the run. The Pipe's next Ticket covers it.
func (w *Writer) Flush(p *Pipe, cursor *mem.Cursor) error {
	if w.used == 0 {
		w.Discard(p)
		return nil
	}
	err := p.plan(w.buf, cursor, w.start, w.chunk, w.used, true)
	switch {
	case err != nil || len(p.moves) == 0 || p.err != nil:
		w.Discard(p)
		return cmp.Or(err, p.err)
	case len(p.moves) == 1 && p.moves[0].Len == w.used:
		p.unmarked = true
		err = p.queue.Upload(p.moves[0].Dst, w.chunk, w.used)
	default:
		err = p.submit(w.used)
	}
	p.uploads = append(p.uploads, busyChunk{w.chunk, p.Ticket()})
	*w = Writer{}
	return err
}

// Discard drops the current run, if there is one.
func (w *Writer) Discard(p *Pipe) {
	if w.chunk.Host != nil {
		p.Device.FreeChunk(w.chunk)
	}
	*w = Writer{}
}
