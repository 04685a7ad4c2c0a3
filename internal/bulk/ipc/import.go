package ipc

import (
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

var errBadShare = errors.New("a malformed share")

// Importer holds the allocations that the peer has shared.
type Importer struct {
	imports  [wire.MaxShares]*imported
	peerPage *imported // It is nil until the peer's first share.
	sources  []mem.Buffer

	mapper transport.Mapper
	drain  func()
}

// NewImporter returns an Importer that holds nothing. Before it closes an allocation that Sources has opened,
// it calls drain, which must wait for the copies from there.
func NewImporter(mapper transport.Mapper, drain func()) *Importer {
	return &Importer{mapper: mapper, drain: drain}
}

// HandleShare takes an IPCShare or IPCUnshare frame. An error means that the peer has broken the protocol.
func (im *Importer) HandleShare(h wire.Header, token []byte) error {
	isPage := h.Kind == wire.IPCShare && h.A == wire.PageSlot && h.B == wire.PageSize && len(token) == 0
	slot, serial := wire.SplitShare(h.A)
	isAllocation := slot < wire.MaxShares && h.B <= wire.MaxMessage && len(token) <= wire.MaxToken
	switch {
	case isPage && im.peerPage == nil:
		im.peerPage = new(imported)
		im.peerPage.view, im.peerPage.err = im.mapper.Map(wire.PageSize, true)
		return nil
	case h.Kind == wire.IPCShare && h.B == wire.SegmentFile && slot < wire.MaxShares && len(token) == 0:
		return im.takeSegmentFile(slot)
	case !isAllocation || im.peerPage == nil:
		return errBadShare
	}
	if old := im.imports[slot]; old != nil {
		if len(old.mappings) > 0 {
			im.drain()
		}
		old.release()
		im.imports[slot] = nil
	}
	if h.Kind == wire.IPCShare {
		m := &imported{token: slices.Clone(token), size: int(h.B), serial: serial}
		if page := im.peerPage.view; page != nil && page.Enter() {
			m.page = page
		}
		if len(token) == 0 {
			m.view, m.err = im.mapper.Map(int(h.B), true)
		}
		im.imports[slot] = m
	}
	return nil
}

// Sources opens the shares that a list of spans names for the GPU of dst, and returns the spans as buffers of n
// bytes in all. That may be up to most. The buffers are valid until the next call, and the caller clears them.
func (im *Importer) Sources(list []byte, most int, dst mem.Buffer) (sources []mem.Buffer, n int, err error) {
	for im.sources = im.sources[:0]; len(list) > 0; list = list[wire.SpanSize:] {
		source, err := im.source(wire.ParseSpan(list), most-n, dst)
		if err != nil {
			return im.sources, 0, err
		}
		im.sources, n = append(im.sources, source), n+source.Len()
	}
	return im.sources, n, nil
}

func (im *Importer) source(s wire.Span, most int, dst mem.Buffer) (mem.Buffer, error) {
	slot, at := s.Shared()
	if slot >= wire.MaxShares || im.imports[slot] == nil || s.Len == 0 || s.Len > uint64(most) {
		return mem.Buffer{}, transport.ErrOutsideShare
	}
	if im.imports[slot].view != nil && !dst.OnDevice() {
		return mem.Buffer{}, transport.ErrBothHost
	}
	a, err := im.imports[slot].open(dst.Allocation().Device)
	if err != nil {
		return mem.Buffer{}, err
	}
	if at+int(s.Len) > a.Size {
		return mem.Buffer{}, transport.ErrOutsideShare
	}
	return a.Slice(at, int(s.Len)), nil
}

// GuardAddress returns where d finds the peer's guard. It follows a Sources that has succeeded.
func (im *Importer) GuardAddress(d mem.Device) (uintptr, error) {
	page, err := im.peerPage.open(d)
	if err != nil {
		return 0, err
	}
	return page.Address + wire.GuardOffset, nil
}

// Close lets go of all that the peer has shared. No copy from there is under way.
func (im *Importer) Close() {
	for _, m := range im.imports {
		m.release()
	}
	im.peerPage.release()
}

// imported is an allocation of the peer's. It is opened for each GPU at that one's first use.
type imported struct {
	token []byte
	view  *mapped.View // Pinned memory is mapped here, and has no token.

	size int   // The peer gives this size.
	err  error // This is why no GPU can open the share.

	// A segment has a file besides its token, until it is opened.
	isSegment, hasFile bool
	file               int

	mappings []mapping

	// The share's receipt is the word for serial in page. The page has been entered, or is nil if it could
	// not be mapped.
	page   *mapped.View
	serial uint64
}

// mapping is the outcome of opening a share for one GPU.
type mapping struct {
	device mem.Device
	memory *mem.Allocation
	err    error
}

func (m *imported) open(d mem.Device) (a *mem.Allocation, err error) {
	if m.err != nil {
		return nil, m.err
	}
	for _, known := range m.mappings {
		if known.device == d || m.view != nil { // Pinned memory is pinned for every GPU.
			return known.memory, known.err
		}
	}
	switch {
	case m.view != nil:
		a, err = d.Pin(m.view.Data)
	case m.isSegment:
		a, err = m.openSegment(d)
	default:
		a, err = d.Import(m.token)
	}
	if !errors.Is(err, mem.ErrLater) {
		m.mappings = append(m.mappings, mapping{d, a, err})
	}
	return a, err
}

// release lets go of m, which may be nil. No copy from it is under way.
func (m *imported) release() {
	if m == nil {
		return
	}
	m.closeFile()
	m.releaseFrom(0)
}

// releaseFrom closes the mappings from index i on, one after another, and then signs the receipt.
func (m *imported) releaseFrom(i int) {
	for ; i < len(m.mappings); i++ {
		if known := m.mappings[i]; known.err == nil {
			known.device.Release(known.memory, func() { m.releaseFrom(i + 1) })
			return
		}
	}
	if m.view != nil {
		m.view.Close()
	}
	if m.page != nil {
		mem.Word(m.page.Data[wire.ReceiptOffset(m.serial):]).CompareAndSwap(m.serial, 0)
		m.page.Leave()
	}
}
