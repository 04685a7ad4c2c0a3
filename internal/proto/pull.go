package proto

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mapped"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/stage"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the taker's side of a direct transfer; see share.go.

var (
	errBothHost   = errors.New("both buffers are in host memory")
	errOtherGPU   = errors.New("the peer's allocation is open for another GPU of this process")
	errOutOfShare = errors.New("a span outside its share")
)

// imported is an allocation of the peer's. It is opened at its first use.
type imported struct {
	token []byte
	view  *mapped.View // of pinned memory, which has no token

	memory *mem.Allocation
	err    error
}

func (m *imported) open(d mem.Device) (a *mem.Allocation, err error) {
	switch {
	case m.err != nil:
		return nil, m.err
	case m.memory != nil && m.memory.Device != d:
		return nil, errOtherGPU
	case m.memory != nil:
	case m.view != nil:
		m.memory, err = d.Pin(m.view.Data)
	default:
		m.memory, err = d.Import(m.token)
	}
	if !errors.Is(err, mem.ErrLater) {
		m.err = err
	}
	return m.memory, err
}

// release lets go of m, which may be nil. No copy from it is under way.
func (m *imported) release() {
	if m == nil {
		return
	}
	unmap := func() {
		if m.view != nil {
			m.view.Close()
		}
	}
	if m.memory == nil {
		unmap()
	} else {
		m.memory.Device.Release(m.memory, unmap)
	}
}

// onShare takes Share and Unshare.
func (c *Conn) onShare(h wire.Header, token []byte) bool {
	if c.mapper == nil || h.A >= wire.MaxShares || h.B > wire.MaxMessage || len(token) > wire.MaxToken {
		return c.violation("a malformed share", h)
	}
	g := c.onGPU()
	if old := g.imports[h.A]; old != nil {
		if old.memory != nil {
			g.drainPipes()
		}
		old.release()
		g.imports[h.A] = nil
	}
	if h.Kind == wire.Share {
		m := &imported{token: slices.Clone(token)}
		if len(token) == 0 {
			m.view, m.err = c.mapper.Map(int(h.B), true)
		}
		g.imports[h.A] = m
	}
	return true
}

func (c *Conn) onRefer(h wire.Header, list []byte) bool {
	op := c.destination(h.A, h.B, 1)
	switch {
	case op == nil:
		return c.fault == nil
	case c.gpu == nil || op.gpu.copied || op.want <= wire.MaxEager || len(list) == 0 || len(list)%wire.SpanSize != 0:
		return c.violation("a malformed reference", h)
	}
	n, err := c.pull(op, int(h.B), list)
	switch {
	case errors.Is(err, errOutOfShare):
		return c.violation(err.Error(), h)
	case err != nil:
		c.refusePull(op, err)
	default:
		op.gpu.referred = n
		op.gpu.pipe.await(op)
	}
	return true
}

// pull has the GPU copy the listed bytes to op's buffer at offset.
func (c *Conn) pull(op *Op, offset int, list []byte) (n int, err error) {
	switch {
	case !op.buf.IsKnown():
		return 0, stage.ErrPageable
	case c.engine.StageAll:
		return 0, errStageAll
	}
	g := c.gpu
	defer func() { clear(g.sources) }()
	for g.sources = g.sources[:0]; len(list) > 0; list = list[wire.SpanSize:] {
		s := wire.ParseSpan(list)
		slot, at := s.Shared()
		if slot >= wire.MaxShares || g.imports[slot] == nil || s.Len == 0 || s.Len > uint64(op.want-max(offset, op.moved)-n) {
			return 0, errOutOfShare
		}
		if g.imports[slot].view != nil && !op.buf.OnDevice() {
			return 0, errBothHost
		}
		a, err := g.imports[slot].open(op.buf.Allocation().Device)
		if err != nil {
			return 0, err
		}
		if at+int(s.Len) > a.Size {
			return 0, errOutOfShare
		}
		g.sources, n = append(g.sources, a.Slice(at, int(s.Len))), n+int(s.Len)
	}
	p := c.usePipe(op)
	if p == nil {
		return 0, op.gpu.fault
	}
	err = p.Pull(op.buf, &op.cursor, offset, g.sources)
	op.gpu.ticket = p.Ticket()
	c.follow(p)
	return n, err
}

func (c *Conn) refusePull(op *Op, why error) {
	if op.buf.IsKnown() && !errors.Is(why, errBothHost) {
		c.Counts.GPU.NotDirect = why.Error()
	}
	op.gpu.conn, op.gpu.referred, op.gpu.copied = c, 0, true // so there can be no other
	c.answerRefer(op, 1)
}

// answerRefer queues Copied. Credit bounds the others, but not those for writes. Only
// one write is under way, so an answer to the one before is of no use.
func (c *Conn) answerRefer(op *Op, refused uint64) {
	h := wire.Header{Kind: wire.Copied, A: op.id, B: refused}
	if last := c.control.last(); last != nil && last.Kind == h.Kind && last.A&wire.IDKind == wire.WriteIDs && op.Kind == landing {
		*last = h
	} else {
		c.reply(h)
	}
}

// endPull answers a Refer frame whose copies are over.
func (c *Conn) endPull(op *Op) {
	_, err := op.gpu.pipe.Done(op.gpu.ticket)
	if err = cmp.Or(op.gpu.fault, err); err != nil {
		c.refusePull(op, err)
		return
	}
	op.gpu.copied = true
	c.answerRefer(op, 0)
}

func (c *Conn) onConfirm(h wire.Header) bool {
	op, over := c.taker(h.A)
	switch {
	case over:
		return true // it crossed a Decline
	case op != nil && op.task != nil && op.task.verb == transport.Take:
		return c.confirmRound(op, h)
	case op == nil || op.gpu.referred == 0 || !op.gpu.copied:
		return c.violation("a confirmation of bytes that were not copied", h)
	}
	n := op.gpu.referred
	op.gpu.referred, op.gpu.copied = 0, false
	c.countDirect(op)
	return c.advance(op, n)
}
