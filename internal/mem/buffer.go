package mem

import (
	"runtime"
	"slices"
	"unsafe"
)

// Buffer describes one slice, a list of slices, or a range of an Allocation. It has three words, so that it is
// passed in registers.
type Buffer struct {
	base   unsafe.Pointer // This points to the first byte, the first slice of a list, or the Allocation.
	size   int
	pieces int // This is 0 for one slice, the length of a list, or ^offset in the Allocation.
}

// Bytes returns a Buffer for p.
func Bytes(p []byte) Buffer {
	return Buffer{base: unsafe.Pointer(unsafe.SliceData(p)), size: len(p)}
}

// List returns a Buffer for the pieces, end to end. It keeps the list and does not copy it.
func List(pieces [][]byte) Buffer {
	switch len(pieces) {
	case 0:
		return Buffer{}
	case 1:
		return Bytes(pieces[0])
	}
	size := 0
	for _, p := range pieces {
		size += len(p)
	}
	return Buffer{base: unsafe.Pointer(unsafe.SliceData(pieces)), size: size, pieces: len(pieces)}
}

// Len is the buffer's size in bytes.
func (b Buffer) Len() int { return b.size }

// IsFlat reports whether the buffer is one slice.
func (b Buffer) IsFlat() bool { return b.pieces == 0 }

// Flat returns a buffer that IsFlat as a slice.
func (b Buffer) Flat() []byte { return unsafe.Slice((*byte)(b.base), b.size) }

// First points to the first byte of a buffer that IsFlat.
func (b Buffer) First() *byte { return (*byte)(b.base) }

// Slice returns the bytes between two offsets, which the caller has checked. The part of a list that lies within
// one piece IsFlat.
func (b Buffer) Slice(from, to int) Buffer {
	switch {
	case from == to:
		return Buffer{}
	case b.IsFlat() || b.IsCUDA():
		return b.Cut(from, to-from)
	}
	var first, last Cursor
	head := b.At(&first, from)
	if len(head) >= to-from {
		return Bytes(head[:to-from])
	}
	if to-from == b.size {
		return b
	}
	last = first
	if len(b.At(&last, to-1)) == 0 {
		panic("weft: the list of a Vector has changed while its Buffer was in use")
	}
	pieces := slices.Clone(unsafe.Slice((*[]byte)(b.base), b.pieces)[first.piece : last.piece+1])
	end := len(pieces) - 1
	pieces[0], pieces[end] = head, pieces[end][:to-last.start]
	return List(pieces)
}

// smallestPage is the least memory that the system maps or protects at a time.
const smallestPage = 4096

// Touch reads every page of a buffer that is one slice of at most a page, so that a bad address faults here. It
// reports whether it has read them all, which is true of an empty buffer and false of any other kind.
func (b Buffer) Touch() bool {
	if b.pieces != 0 || uint(b.size-1) >= smallestPage {
		return b.size == 0
	}
	runtime.KeepAlive(*(*byte)(b.base) | *(*byte)(unsafe.Add(b.base, b.size-1)))
	return true
}

// Cursor remembers a place in a list, so that a walk through nearby offsets
// costs constant time a step. The zero Cursor suits any Buffer.
type Cursor struct {
	piece int
	start int // This is the offset of that piece in the buffer.
}

// At returns the contiguous bytes that begin at offset. They are empty at or
// past the end, which includes a list that its owner has shortened.
func (b Buffer) At(c *Cursor, offset int) []byte {
	if offset >= b.size {
		return nil
	}
	if b.IsFlat() {
		return b.Flat()[offset:]
	}
	if b.IsCUDA() {
		return b.Part(c, offset, b.size).Host()
	}
	list := unsafe.Slice((*[]byte)(b.base), b.pieces)
	for offset < c.start && c.piece > 0 {
		c.piece--
		c.start -= len(list[c.piece])
	}
	for ; c.piece < len(list) && offset >= c.start; c.piece++ {
		p := list[c.piece]
		if offset-c.start < len(p) {
			return p[offset-c.start:]
		}
		c.start += len(p)
	}
	return nil
}

// Read copies from the buffer at offset to dst, until either ends, and returns the number of bytes.
func (b Buffer) Read(c *Cursor, offset int, dst []byte) (read int) {
	for read < len(dst) {
		n := copy(dst[read:], b.At(c, offset+read))
		if n == 0 {
			break
		}
		read += n
	}
	return read
}

// Write copies src into the buffer at offset, until either ends.
func (b Buffer) Write(c *Cursor, offset int, src []byte) {
	if b.IsFlat() && !UseNonTemporal(b.size) {
		dst := b.At(c, offset)
		Copy(dst, src[:min(len(src), len(dst))])
		return
	}
	chain := Chain{NonTemporal: UseNonTemporal(b.size)}
	for len(src) > 0 {
		dst := b.At(c, offset)
		n := min(len(dst), len(src))
		if n == 0 {
			break
		}
		chain.Add(dst[:n], src[:n])
		src, offset = src[n:], offset+n
	}
	chain.Finish()
}
