package gpumover

import (
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/bulk/ipc"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
)

// A source that the peer cannot map is first copied, within its GPU, to bounce buffers that the peer can. Those
// belong to one connection, since a peer that maps one can reach all of it.

const (
	// maxBounceBuffers bounds the bounce buffers of one connection on one GPU.
	maxBounceBuffers = 8

	// Pieces of a bounce buffer start at multiples of bounceAlignment, so that kernels copy them in wide words.
	bounceAlignment = 256

	// A copy of at least bounceAloneFrom bytes is not batched with later ones, so that it is offered while the GPU
	// makes those.
	bounceAloneFrom = 4 << 20
)

// bouncePool holds a connection's bounce buffers on one GPU.
type bouncePool struct {
	buffers []*bounceBuffer
	refused bool // The GPU has refused another buffer since the last sweep.
}

// bounceBuffer is lent out in pieces from its start on, and starts over when they have all come back.
type bounceBuffer struct {
	*mem.Allocation
	free func()

	filled int // The pieces take this many bytes.
	lent   int // This many pieces have not come back.

	used      bool // A piece has been lent since the last sweep.
	idleSince time.Duration
}

// withRoom returns a buffer that is not full. It fails with transport.ErrOfferLater if pieces must come back first.
func (p *bouncePool) withRoom(device mem.Device) (*bounceBuffer, error) {
	for _, b := range p.buffers {
		if b.filled < b.Size {
			return b, nil
		}
	}
	extra := len(p.buffers) > 0
	if extra && (p.refused || len(p.buffers) == maxBounceBuffers) {
		return nil, transport.ErrOfferLater
	}
	a, free, err := device.NewBounceBuffer(extra)
	switch {
	case err != nil && extra:
		p.refused = true
		return nil, transport.ErrOfferLater
	case err != nil:
		return nil, err
	}
	b := &bounceBuffer{Allocation: a, free: free}
	p.buffers = append(p.buffers, b)
	return b, nil
}

// lend returns a piece of up to most bytes.
func (b *bounceBuffer) lend(most int) mem.Buffer {
	piece := b.Slice(b.filled, min(most, b.Size-b.filled))
	b.filled += (piece.Len() + bounceAlignment - 1) &^ (bounceAlignment - 1)
	b.lent++
	b.used = true
	return piece
}

// takeBack ends the loan of one piece.
func (b *bounceBuffer) takeBack() {
	b.lent--
	if b.lent == 0 {
		b.filled = 0
	}
}

// sweep frees the buffers that lie idle, and reports whether any are left.
func (p *bouncePool) sweep(now time.Duration) bool {
	p.refused = false
	p.buffers = slices.DeleteFunc(p.buffers, func(b *bounceBuffer) bool {
		if b.used || b.lent > 0 {
			b.used, b.idleSince = false, now
		}
		idle := now-b.idleSince >= ipc.ShareIdle
		if idle {
			b.free()
		}
		return idle
	})
	return len(p.buffers) > 0
}

func (p *bouncePool) close() {
	for _, b := range p.buffers {
		b.free()
	}
	p.buffers = nil
}

// bounced is the copy, in bounce buffers, of a transfer's next bytes.
type bounced struct {
	lenders []*bounceBuffer // It is empty if there is no copy.
	pieces  []mem.Buffer    // Each is from the lender with the same index.
	joined  mem.Allocation
	buf     mem.Buffer // This is the pieces, end to end.

	sources []mem.Buffer // This is scratch space for the parts of the transfer's buffer.
}

// release gives the pieces back. No copy to them is under way.
func (c *bounced) release() {
	for _, b := range c.lenders {
		b.takeBack()
	}
	clear(c.lenders)
	clear(c.pieces)
	c.lenders, c.pieces, c.buf = c.lenders[:0], c.pieces[:0], mem.Buffer{}
}

// beginBounce begins to copy bytes from offset up to limit to bounce buffers, as many as there is room for.
func (t *transfer) beginBounce(offset, limit int) error {
	if !t.open() {
		return t.fault
	}
	c, p := t.bounced(), t.pipe
	for n := 0; n < limit-offset; {
		b, err := p.bounce.withRoom(p.Device)
		if err != nil && n == 0 {
			return err
		} else if err != nil {
			break
		}
		piece := b.lend(limit - offset - n)
		c.lenders, c.pieces = append(c.lenders, b), append(c.pieces, piece)
		n += piece.Len()
	}
	c.buf = c.joined.Join(c.pieces)
	defer func() { clear(c.sources) }()
	c.sources = c.sources[:0]
	n := 0
	for n < c.buf.Len() {
		part := t.buf.Part(&t.cursor, offset+n, c.buf.Len()-n)
		if !part.IsCUDA() {
			break
		}
		c.sources, n = append(c.sources, part), n+part.Len()
	}
	if n == 0 {
		c.release()
		return ipc.ErrHostPart
	}
	c.buf = c.buf.Cut(0, n)
	t.fault = p.Pull(c.buf, new(mem.Cursor), 0, c.sources)
	t.ticket = p.Ticket()
	if n >= bounceAloneFrom {
		p.EndBatch()
	}
	return t.fault
}

// bounced returns the transfer's state for bouncing, which it keeps when it is reused.
func (t *transfer) bounced() *bounced {
	if t.bounce == nil {
		t.bounce = new(bounced)
	}
	return t.bounce
}

func (t *transfer) holdsBounce() bool { return t.bounce != nil && len(t.bounce.lenders) > 0 }

// offerBounced is Offer for a source that passes through bounce buffers.
func (t *transfer) offerBounced(offset, limit int) (list []byte, n int, err error) {
	if !t.holdsBounce() {
		err = t.beginBounce(offset, limit)
		if err != nil {
			return nil, 0, err
		}
	}
	if !t.over() {
		return nil, 0, transport.ErrOfferLater
	}
	err = t.Err()
	if err != nil {
		return nil, 0, err
	}
	var cursor mem.Cursor
	return t.mover.exporter.Describe(t.bounce.buf, &cursor, 0, t.bounce.buf.Len())
}

func (t *transfer) Prepare(offset, limit int) (more bool) {
	if !t.examined && !t.bounces {
		part := t.buf.Part(&t.cursor, offset, limit-offset)
		t.examined, t.bounces = true, part.IsCUDA() && ipc.NeedsBounce(part)
	}
	// A source that seems mappable may yet need room when it is offered, as when the slots for shares are full.
	// So no later transfer may take that room. An error comes again from Offer.
	return t.bounces && (t.holdsBounce() || t.beginBounce(offset, limit) == nil)
}

func (t *transfer) UseBounce() bool {
	changed := !t.bounces && t.buf.OnDevice()
	t.bounces = t.bounces || changed
	return changed
}

func (t *transfer) EndOffer() {
	if t.holdsBounce() {
		t.pipe.Wait(t.ticket)
		t.bounce.release()
	}
}
