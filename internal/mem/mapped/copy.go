package mapped

import (
	"context"

	"github.com/weftcomm/weft/internal/mem"
)

// copyStep is how many bytes are copied between checks of the context.
const copyStep = 1 << 20

// Copier copies blocks between a View and local memory, for one operation.
type Copier struct {
	ctx       context.Context
	chain     mem.Chain
	unchecked int // This counts the bytes since the last check of the context.
	put, got  uint64
}

// NewCopier returns a Copier for an operation of size bytes in all.
func NewCopier(ctx context.Context, size int) Copier {
	return Copier{ctx: ctx, chain: mem.Chain{NonTemporal: mem.UseNonTemporal(size)}}
}

// Move copies buf to block, or block to buf if get is set. They must be equally long, and the copy may be
// incomplete until Finish. It fails only with the context's error.
func (m *Copier) Move(block []byte, buf mem.Buffer, get bool) error {
	var cursor mem.Cursor
	for at := 0; at < len(block); {
		src := buf.At(&cursor, at)
		n := min(len(src), len(block)-at, copyStep)
		if n == 0 {
			break // The buffer's owner has shortened its list.
		}
		if m.unchecked >= copyStep {
			m.unchecked = 0
			if m.ctx.Err() != nil {
				return m.ctx.Err()
			}
		}
		src, dst := src[:n], block[at:at+n]
		if get {
			dst, src = src, dst
			m.got += uint64(n)
		} else {
			m.put += uint64(n)
		}
		m.chain.Add(dst, src)
		at += n
		m.unchecked += n
	}
	return nil
}

// Finish completes the copies, and orders them before later loads from v's header.
func (m *Copier) Finish(v *View) {
	m.chain.Finish()
	if m.got > 0 {
		v.Moved.Got.Add(m.got)
	} else {
		v.Moved.Put.Add(m.put)
	}
}

// Put copies buf to block, which is part of Data. An aligned word is written with one atomic store.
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
	if !buf.IsFlat() || len(block) > copyStep {
		return v.move(ctx, block, buf, false)
	}
	mem.Copy(block, buf.Flat())
	v.Moved.Put.Add(uint64(len(block)))
	return nil
}

// Get copies block, which is part of Data, to buf.
func (v *View) Get(ctx context.Context, block []byte, buf mem.Buffer) error {
	if !buf.IsFlat() || len(block) > copyStep {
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
