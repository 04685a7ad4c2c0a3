package staging

import (
	"cmp"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
)

// loadSpin is how long Load.Spin polls. A read takes microseconds, unless other work is ahead of it.
const loadSpin = time.Millisecond

// Load is a read of an aligned word of 4 or 8 bytes of a GPU's memory. A copy engine makes it, so it needs no
// kernel, but it can be behind one on its stream.
type Load struct {
	pipe  Pipe
	chunk mem.Chunk
	size  int
	err   error // This says why the copy has not begun.
}

// BeginLoad begins to read a word. End must follow unless it fails.
func BeginLoad(word mem.Buffer) (*Load, error) {
	err := word.Allocation().Verify()
	if err == nil {
		err = word.CheckMapped(0, word.Len())
	}
	if err != nil {
		return nil, err
	}
	l := &Load{size: word.Len()}
	p := &l.pipe
	err = p.Open(word.Allocation().Device)
	if err != nil {
		return nil, err
	}
	l.chunk, err = p.Device.Chunk()
	if err != nil {
		p.Close()
		return nil, err
	}
	p.moves = append(p.moves, mem.Move{Dst: l.chunk.Address, Src: word.Address(), Len: l.size})
	l.err = p.submit(l.size)
	p.mark()
	return l, nil
}

// Spin polls for a short time, and reports whether the read is over.
func (l *Load) Spin() bool {
	for began := sys.Now(); sys.Now()-began < loadSpin; sys.Yield() {
		l.pipe.Poll(false)
		if l.pipe.Idle() {
			return true
		}
	}
	return false
}

// End waits until the read is over, and returns the word.
func (l *Load) End() (uint64, error) {
	p := &l.pipe
	defer p.Close()
	defer p.Device.FreeChunk(l.chunk)
	p.Wait(p.Ticket())
	_, failed := p.Done(p.Ticket())
	return mem.Load(l.chunk.Host[:l.size]), cmp.Or(l.err, failed)
}
