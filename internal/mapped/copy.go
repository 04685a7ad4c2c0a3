package mapped

import (
	"context"

	"github.com/weftcomm/weft/internal/mem"
)

// step is how much is copied between looks at the context.
const step = 1 << 20

// Mover copies blocks between a View and local memory, for one operation.
type Mover struct {
	ctx      context.Context
	uncached bool
	unlooked int
}

// NewMover returns a Mover for an operation of size bytes in all.
func NewMover(ctx context.Context, size int) Mover {
	return Mover{ctx: ctx, uncached: mem.Streams(size)}
}

// Move copies buf to block, or with get set block to buf. They are equally long.
// It fails only with the context's error.
func (m *Mover) Move(block []byte, buf mem.Buffer, get bool) error {
	var cursor mem.Cursor
	for at := 0; at < len(block); {
		src := buf.At(&cursor, at)
		n := min(len(src), len(block)-at, step)
		if n == 0 {
			break // its owner has shortened the list
		}
		if m.unlooked >= step {
			if m.unlooked = 0; m.ctx.Err() != nil {
				return m.ctx.Err()
			}
		}
		src, dst := src[:n], block[at:at+n]
		if get {
			dst, src = src, dst
		}
		if m.uncached {
			mem.CopyUncached(dst, src)
		} else {
			mem.Copy(dst, src)
		}
		at, m.unlooked = at+n, m.unlooked+n
	}
	return nil
}
