package perf

import (
	"iter"

	"github.com/weftcomm/weft"
)

// newVector returns a buffer in pieces, which have been written.
func newVector(p Plan) *buffer {
	size, count := p.Extent()
	b := &buffer{host: touched(make([]byte, p.Size)), pieces: make([][]byte, 0, count)}
	memory := make([]byte, size)
	for _, run := range p.Runs(p.Size) {
		for range run.Count {
			b.pieces, memory = append(b.pieces, memory[:run.Size]), memory[max(run.Size, p.Spacing):]
		}
	}
	b.Buffer = weft.Vector(b.pieces...)
	b.scatter(0, p.Size)
	return b
}

// scatter copies a range of host into the pieces, and gather does the reverse.
func (b *buffer) scatter(from, to int) {
	for at, part := range b.parts(from, to) {
		copy(part, b.host[at:])
	}
}

func (b *buffer) gather(from, to int) {
	for at, part := range b.parts(from, to) {
		copy(b.host[at:], part)
	}
}

// parts yields the part of each piece that lies in a range of the message, with that part's offset in
// the message.
func (b *buffer) parts(from, to int) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		start := 0
		for _, piece := range b.pieces {
			first, end := max(from, start), min(to, start+len(piece))
			if first < end && !yield(first, piece[first-start:end-start]) {
				return
			}
			start += len(piece)
		}
	}
}
