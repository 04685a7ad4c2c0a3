package proto

import (
	"net"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the atomic operations on a region that is on a GPU, and the waits for its words. The GPU performs
// every such operation, so they are atomic with each other and with the program's kernels, under no lock.
//
// Reading such a word takes microseconds, so the engine never does. A Watch completes at any write that may have
// changed its word, and its goroutine then reads the word.

// applyOnDevice begins a peer's atomic operation. For one that fetches, readID is the id of its reply, and
// otherwise it is 0.
func (gs *gpuState) applyOnDevice(h wire.Header, g *grant, a mem.Atomic, readID uint64) bool {
	word, ok := g.region.part(h.B, uint64(a.Size))
	if !ok {
		return gs.conn.violation(outOfBounds, h)
	}
	t := gs.useMover().Begin(word)
	w := heldWrite{opGPU: opGPU{transfer: t}, grant: g, offset: int(h.B), size: int(a.Size), readID: readID}
	w.begun = t.Apply(a, readID != 0)
	gs.pause(w)
	return false
}

// ApplyOnDevice is Apply for a region on a GPU. The function apply performs the operation and waits for it, and
// says whether the GPU was given it.
func (r *Region) ApplyOnDevice(
	offset int, a mem.Atomic, apply func(word mem.Buffer, a mem.Atomic) (old uint64, begun bool, err error),
) (uint64, error) {
	r.inUse.Lock()
	defer r.inUse.Unlock()
	if r.closed {
		return 0, net.ErrClosed
	}
	old, begun, err := apply(r.CUDA.Cut(offset, int(a.Size)), a)
	if !begun {
		return 0, err
	}
	r.written(offset, int(a.Size))
	return old, InDoubt(err)
}

// EndWatch completes a Watch whose goroutine needs it no more, unless it has completed.
func (e *Engine) EndWatch(op *Op) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if op.Running() {
		e.endWatch(op, nil)
	}
}
