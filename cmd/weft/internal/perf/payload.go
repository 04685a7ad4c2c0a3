package perf

import "github.com/weftcomm/weft"

// Payload is the memory of one message, for a measuring loop outside this package.
type Payload struct{ buf *buffer }

// NewPayload allocates size bytes. A kind that needs a GPU takes the one with that ordinal.
func NewPayload(kind Memory, ordinal, size int) (Payload, error) {
	buf, err := newBuffer(kind, ordinal, size)
	return Payload{buf}, err
}

// Buffer names the memory.
func (p Payload) Buffer() weft.Buffer { return p.buf.Buffer }

// Fill writes bytes that depend on the seed, and on their place.
func (p Payload) Fill(seed uint64) error {
	(&pattern{stream: seed}).fill(p.buf.host)
	return p.buf.store(0, len(p.buf.host))
}

// Check compares every byte with what Fill writes for the seed.
func (p Payload) Check(seed uint64) error {
	if err := p.buf.load(0, len(p.buf.host)); err != nil {
		return err
	}
	return (&pattern{stream: seed}).check(p.buf.host)
}

// Free frees the memory, which no operation may be using.
func (p Payload) Free() error {
	if p.buf.gpu == nil {
		return nil
	}
	return p.buf.gpu.Free()
}
