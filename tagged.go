package weft

import (
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
)

// Tag labels a message. Every value is the program's to use.
type Tag uint64

// AllBits is the Match.Ignore that matches every tag.
const AllBits = ^Tag(0)

// Match selects the messages whose tag equals Tag in every bit that is not set
// in Ignore.
type Match struct {
	Tag    Tag
	Ignore Tag // 0 asks for exactly Tag, and AllBits for any
}

// Status describes a message. For a receive or probe that met none, it is zero.
// For a one-sided operation it has the Len and the Peer.
type Status struct {
	Tag Tag

	// Len is the length that was sent, even if the receive held less.
	Len int

	// Peer is the endpoint that carried the message.
	Peer *Endpoint
}

// Buffer names the memory that a message is sent from or received into: a
// slice, a list of them, or memory from package cuda. It is a small value with
// no exported fields, and a copy names the same memory. The zero Buffer is empty.
type Buffer buffer

// buffer is an alias, and Buffer does not wrap it in a struct, so that package cuda can convert to Buffer.
type buffer = mem.Buffer

func (b Buffer) mem() mem.Buffer { return mem.Buffer(b) }

// Bytes names p. It does not copy or allocate.
func Bytes(p []byte) Buffer { return Buffer(mem.Bytes(p)) }

// Vector names the pieces, end to end, as one buffer. A send gathers them and
// a receive scatters into them; the two sides need not be cut alike. It does
// not copy or allocate, so the list itself must not change while the Buffer is
// in use.
func Vector(pieces ...[]byte) Buffer { return Buffer(mem.List(pieces)) }

// Len returns the buffer's size in bytes.
func (b Buffer) Len() int { return b.mem().Len() }

// Slice names the bytes of b from one offset up to another, as b[from:to] would. It panics
// unless 0 <= from <= to <= b.Len(). It copies no bytes, and allocates only a new list
// for a part of a Vector that spans several pieces.
func (b Buffer) Slice(from, to int) Buffer {
	if from < 0 || to < from || to > b.Len() {
		panic(fmt.Sprintf("weft: Slice(%d, %d) is out of range for a Buffer of %d bytes", from, to, b.Len()))
	}
	return Buffer(b.mem().Slice(from, to))
}
