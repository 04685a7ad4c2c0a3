package proto

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the importer's side of a direct transfer by CUDA IPC. ipc_export.go describes the exchange.

var (
	errBothHost   = errors.New("both buffers are in host memory")
	errOtherGPU   = errors.New("the peer's allocation is open for another GPU of this process")
	errOutOfShare = errors.New("a span outside its share")
)

// importer holds the allocations that the peer has shared.
type importer struct {
	imports  [wire.MaxShares]*imported
	peerPage *imported // It is nil until the peer's first share.
	sources  []mem.Buffer
}

// close lets go of all that the peer has shared, as the connection ends.
func (t *importer) close() {
	for _, m := range t.imports {
		m.release()
	}
	t.peerPage.release()
}

// imported is an allocation of the peer's. It is opened at its first use.
type imported struct {
	token []byte
	view  *mapped.View // Pinned memory is mapped here, and has no token.

	memory *mem.Allocation
	err    error

	// The share's receipt is the word for serial in page. The page has been entered, or is nil if it could
	// not be mapped.
	page   *mapped.View
	serial uint64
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
		if m.page != nil {
			mem.Word(m.page.Data[wire.ReceiptOffset(m.serial):]).CompareAndSwap(m.serial, 0)
			m.page.Leave()
		}
	}
	if m.memory == nil {
		unmap()
	} else {
		m.memory.Device.Release(m.memory, unmap)
	}
}

// onIPCShare handles IPCShare and IPCUnshare frames.
func (gs *gpuState) onIPCShare(h wire.Header, token []byte) bool {
	c := gs.conn
	g := gs.resources()
	t := &g.importer
	isPage := h.Kind == wire.IPCShare && h.A == wire.PageSlot && h.B == wire.PageSize && len(token) == 0
	slot, serial := wire.SplitShare(h.A)
	isAllocation := slot < wire.MaxShares && h.B <= wire.MaxMessage && len(token) <= wire.MaxToken
	switch {
	case c.mapper != nil && isPage && t.peerPage == nil:
		t.peerPage = new(imported)
		t.peerPage.view, t.peerPage.err = c.mapper.Map(wire.PageSize, true)
		return true
	case c.mapper == nil || !isAllocation || t.peerPage == nil:
		return c.violation("a malformed share", h)
	}
	if old := t.imports[slot]; old != nil {
		if old.memory != nil {
			g.drainPipes()
		}
		old.release()
		t.imports[slot] = nil
	}
	if h.Kind == wire.IPCShare {
		m := &imported{token: slices.Clone(token), serial: serial}
		if page := t.peerPage.view; page != nil && page.Enter() {
			m.page = page
		}
		if len(token) == 0 {
			m.view, m.err = c.mapper.Map(int(h.B), true)
		}
		t.imports[slot] = m
	}
	return true
}

func (gs *gpuState) onIPCOffer(h wire.Header, list []byte) bool {
	c := gs.conn
	op := c.destination(h.A, h.B, 1)
	switch {
	case op == nil:
		return c.fault == nil
	case gs.res == nil || op.gpu.copied || op.want <= wire.MaxEager || len(list) == 0 || len(list)%wire.SpanSize != 0:
		return c.violation("a malformed reference", h)
	}
	n, err := gs.pull(op, int(h.B), list)
	switch {
	case errors.Is(err, errOutOfShare):
		return c.violation(err.Error(), h)
	case err != nil:
		gs.refusePull(op, err)
	default:
		op.gpu.ipcBytes = n
		op.gpu.pipe.await(op)
	}
	return true
}

// pull has the GPU copy the listed bytes to op's buffer at offset.
func (gs *gpuState) pull(op *Op, offset int, list []byte) (n int, err error) {
	switch {
	case !op.buf.IsCUDA():
		return 0, staging.ErrPageable
	case gs.conn.engine.StageAll:
		return 0, errStageAll
	}
	t := &gs.res.importer
	defer func() { clear(t.sources) }()
	for t.sources = t.sources[:0]; len(list) > 0; list = list[wire.SpanSize:] {
		s := wire.ParseSpan(list)
		slot, at := s.Shared()
		if slot >= wire.MaxShares || t.imports[slot] == nil || s.Len == 0 || s.Len > uint64(op.want-max(offset, op.moved)-n) {
			return 0, errOutOfShare
		}
		if t.imports[slot].view != nil && !op.buf.OnDevice() {
			return 0, errBothHost
		}
		a, err := t.imports[slot].open(op.buf.Allocation().Device)
		if err != nil {
			return 0, err
		}
		if at+int(s.Len) > a.Size {
			return 0, errOutOfShare
		}
		t.sources, n = append(t.sources, a.Slice(at, int(s.Len))), n+int(s.Len)
	}
	p := gs.usePipe(op)
	if p == nil {
		return 0, op.gpu.fault
	}
	if op.Kind == landing {
		err = t.pullGuarded(op, offset)
	} else {
		err = p.Pull(op.buf, &op.cursor, offset, t.sources)
		if !errors.Is(err, staging.ErrPageable) {
			op.gpu.pulledAt, op.gpu.unconfirmed = offset, n
		}
	}
	op.gpu.ticket = p.Ticket()
	gs.follow(p)
	return n, err
}

// pullGuarded copies the sources of a put for as long as the exporter's guard holds its id.
func (t *importer) pullGuarded(op *Op, offset int) error {
	p := op.gpu.pipe
	page := t.peerPage.memory // Pinned memory is pinned for every GPU.
	if page == nil {
		var err error
		page, err = t.peerPage.open(p.Device)
		if err != nil {
			return err
		}
	}
	guard := mem.Guard{Address: page.Address + wire.GuardOffset, Value: op.id}
	return p.PullGuarded(op.buf, &op.cursor, offset, t.sources, guard)
}

// eraseUnconfirmed clears the bytes that op has pulled and for which no Confirm will count.
func (op *Op) eraseUnconfirmed() {
	if op.gpu.unconfirmed != 0 {
		op.gpu.pipe.Erase(op.buf, op.gpu.pulledAt, op.gpu.unconfirmed)
		op.gpu.unconfirmed = 0
	}
}

func (gs *gpuState) refusePull(op *Op, why error) {
	c := gs.conn
	op.eraseUnconfirmed()
	if op.buf.IsCUDA() && !errors.Is(why, errBothHost) {
		c.Counts.GPU.NotDirect = why.Error()
	}
	// With copied left set, any further offer for op is a violation.
	op.gpu.conn, op.gpu.ipcBytes, op.gpu.copied = c, 0, true
	gs.answerIPCOffer(op, 1)
}

// answerIPCOffer queues an IPCCopied frame. Credit bounds how many can wait, except for those of writes.
// Only one write is under way at a time, so its frame replaces that of the write before.
func (gs *gpuState) answerIPCOffer(op *Op, refused uint64) {
	c := gs.conn
	h := wire.Header{Kind: wire.IPCCopied, A: op.id, B: refused}
	last := c.control.Last()
	if last != nil && last.Kind == h.Kind && last.A&wire.IDKind == wire.WriteIDs && op.Kind == landing {
		*last = h
	} else {
		c.queueControl(h)
	}
}

// endPull answers an IPCOffer frame whose copies are over.
func (gs *gpuState) endPull(op *Op) {
	_, err := op.gpu.pipe.Done(op.gpu.ticket)
	if err = cmp.Or(op.gpu.fault, err); err != nil {
		gs.refusePull(op, err)
		return
	}
	op.gpu.copied = true
	gs.answerIPCOffer(op, 0)
}

func (c *Conn) onConfirm(h wire.Header) bool {
	op, over := c.receiverOf(h.A)
	switch {
	case over:
		return true // It crossed a Decline.
	case op != nil && op.task != nil && op.task.opcode == transport.OpRecv:
		return c.rounds.confirm(op, h)
	case op == nil || op.gpu.ipcBytes == 0 || !op.gpu.copied:
		return c.violation("a confirmation of bytes that were not copied", h)
	}
	n := op.gpu.ipcBytes
	op.gpu.ipcBytes, op.gpu.unconfirmed, op.gpu.copied = 0, 0, false
	c.gpu.countDirect(op)
	return c.advance(op, n)
}
