package staging

import (
	"cmp"

	"github.com/weftcomm/weft/internal/mem"
)

// Apply begins a on a word of a GPU's memory. The Pipe's next Ticket covers it. If fetch is set, Fetched must
// follow before the next Apply.
func (p *Pipe) Apply(word mem.Buffer, a mem.Atomic, fetch bool) error {
	err := cmp.Or(p.err, word.Allocation().Err())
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

// Apply performs a on a word of a GPU's memory, and returns the word's old value.
func Apply(word mem.Buffer, a mem.Atomic) (old uint64, err error) {
	err = word.Allocation().Verify()
	if err != nil {
		return 0, err
	}
	var p Pipe
	err = p.Open(word.Allocation().Device)
	if err != nil {
		return 0, err
	}
	defer p.Close()
	err = p.Apply(word, a, true)
	p.Wait(p.Ticket())
	_, failed := p.Done(p.Ticket())
	return p.Fetched(), cmp.Or(err, failed)
}

// Load reads an aligned word of 4 or 8 bytes of a GPU's memory. A copy engine does that, so it needs no kernel.
func Load(word mem.Buffer) (uint64, error) {
	aligned := make([]byte, 8)[:word.Len()]
	err := Copy(mem.Bytes(aligned), word)
	return mem.Load(aligned), err
}
