package staging

import (
	"cmp"

	"github.com/weftcomm/weft/internal/mem"
)

// Apply begins a on a word of a GPU's memory. The Pipe's next Ticket covers it. If fetch is set, Fetched must
// follow before the next Apply.
func (p *Pipe) Apply(word mem.Buffer, a mem.Atomic, fetch bool) error {
	err := cmp.Or(p.err, word.Allocation().Err())
	if err == nil {
		err = word.CheckMapped(0, word.Len())
	}
	if err == nil && fetch {
		p.fetched, err = p.Device.Chunk()
	}
	if err != nil {
		return err
	}
	p.unmarked = true
	err = p.queue.Atomic(word.Address(), a, p.fetched.Address)
	p.mark()
	return err
}

// Fetched returns the old value that the last Apply has fetched. That Apply's ticket must be Done.
func (p *Pipe) Fetched() uint64 {
	chunk := p.fetched
	if chunk.Host == nil {
		return 0
	}
	p.fetched = mem.Chunk{}
	defer p.Device.FreeChunk(chunk)
	return mem.Load(chunk.Host[:8])
}

// Apply performs a on a word of a GPU's memory, and returns the word's old value. If the operation has begun, it
// may have changed the word in spite of an error.
func Apply(word mem.Buffer, a mem.Atomic) (old uint64, begun bool, err error) {
	err = word.Allocation().Verify()
	if err != nil {
		return 0, false, err
	}
	var p Pipe
	err = p.Open(word.Allocation().Device)
	if err != nil {
		return 0, false, err
	}
	defer p.Close()
	err = p.Apply(word, a, true)
	p.Wait(p.Ticket())
	_, failed := p.Done(p.Ticket())
	return p.Fetched(), err == nil, cmp.Or(err, failed)
}
