package mapped

import (
	"context"

	"github.com/weftcomm/weft/internal/mem"
)

// step is how much is copied between looks at the context.
const step = 1 << 20

// Copier copies blocks between a View and local memory, for one operation.
type Copier struct {
	ctx      context.Context
	chain    mem.Chain
	unlooked int
	put, got uint64
}

// NewCopier returns a Mover for an operation of size bytes in all.
func NewCopier(ctx context.Context, size int) Copier {
	return Copier{ctx: ctx, chain: mem.Chain{NonTemporal: mem.UseNonTemporal(size)}}
}

// Move has buf copied to block, or with get set block to buf, by the time of
// Finish. They are equally long. It fails only with the context's error.
func (m *Copier) Move(block []byte, buf mem.Buffer, get bool) error {
	var cursor mem.Cursor
	for at := 0; at < len(block); {
		src := buf.At(&cursor, at)
		n := min(len(src), len(block)-at, step)
		if n == 0 {
			break // its owner has shortened the list
		}
		if m.unlooked >= step {
			m.unlooked = 0
			if m.ctx.Err() != nil {
				return m.ctx.Err()
			}
		}
		src, dst := src[:n], block[at:at+n]
		if get {
			dst, src, m.got = src, dst, m.got+uint64(n)
		} else {
			m.put += uint64(n)
		}
		m.chain.Add(dst, src)
		at, m.unlooked = at+n, m.unlooked+n
	}
	return nil
}

// Finish ends the operation, and orders it before later looks at v's board.
func (m *Copier) Finish(v *View) {
	m.chain.Finish()
	if m.got > 0 {
		v.Moved.Got.Add(m.got)
	} else {
		v.Moved.Put.Add(m.put)
	}
}

// Put does a Mover's work for one block of Data.
func (v *View) Put(ctx context.Context, block []byte, buf mem.Buffer) error {
	if buf.IsFlat() && mem.StoreWord(block, buf.Flat()) {
		return nil
	}
	if !buf.IsFlat() && len(block) <= 8 {
		var word [8]byte
		if mem.StoreWord(block, word[:buf.Read(&mem.Cursor{}, 0, word[:])]) {
			return nil
		}
	}
	if !buf.IsFlat() || len(block) > step {
		return v.move(ctx, block, buf, false)
	}
	mem.Copy(block, buf.Flat())
	v.Moved.Put.Add(uint64(len(block)))
	return nil
}

// Get is Put the other way.
func (v *View) Get(ctx context.Context, block []byte, buf mem.Buffer) error {
	if !buf.IsFlat() || len(block) > step {
		return v.move(ctx, block, buf, true)
	}
	mem.Copy(buf.Flat(), block)
	v.Moved.Got.Add(uint64(len(block)))
	return nil
}

func (v *View) move(ctx context.Context, block []byte, buf mem.Buffer, get bool) error {
	m := NewCopier(ctx, len(block))
	defer m.Finish(v)
	return m.Move(block, buf, get)
}
