package ipc

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Memory of the virtual-memory allocator is shared by the segment. Each takes a slot and two IPCShare frames: one
// with its token, and one that follows its descriptor.

var (
	errSlotsFull = fmt.Errorf("%w: every slot for a share is in use", mem.ErrNeedsBounce)
	errOtherGPU  = fmt.Errorf("%w: the peer's segment is mapped for another GPU of this process", mem.ErrNeedsBounce)
)

// NeedsBounce reports whether part, which is a range of one allocation, starts in memory that no peer can map.
func NeedsBounce(part mem.Buffer) bool {
	device := part.Allocation().Device
	_, err := device.Export(part.Allocation())
	if segments, ok := device.(mem.SegmentDevice); ok && errors.Is(err, mem.ErrNeedsBounce) {
		_, err = segments.FindSegment(part.Address())
	}
	return errors.Is(err, mem.ErrNeedsBounce)
}

// shareSegment is share for the segment at an address.
func (x *Exporter) shareSegment(device mem.Device, address uintptr) (*share, error) {
	segments, ok := device.(mem.SegmentDevice)
	if !ok {
		return nil, mem.ErrNeedsBounce
	}
	for _, s := range x.segments {
		if s.contains(address) {
			return s, nil
		}
	}
	found, err := segments.FindSegment(address)
	if err != nil {
		return nil, err
	}
	s := x.shares[found.ID]
	if s == nil {
		return nil, x.offerSegment(device, segments, found)
	}
	s.Base, s.used = found.Base, x.offers // The same memory may be mapped at several addresses.
	if !s.contains(address) {
		return nil, mem.ErrNeedsBounce
	}
	x.segments = append(x.segments, s)
	return s, nil
}

// offerSegment queues the frames that share a segment, unless others must go first. A segment displaces no other
// share, since a bounce buffer costs less than mapping segments over and over.
func (x *Exporter) offerSegment(device mem.Device, segments mem.SegmentDevice, found mem.Export) error {
	if len(x.shares) == wire.MaxShares {
		return errSlotsFull
	}
	ready, err := x.prepareToShare(device)
	if !ready {
		return err
	}
	slot := x.vacancy(found.Base)
	if x.slots[slot] != nil {
		return errSlotsFull
	}
	// The peer's mapping keeps the memory, so the share needs no receipt.
	word := wire.ShareWord(slot, 0)
	if !x.conn.Post(wire.Header{Kind: wire.IPCShare, A: word, B: uint64(found.Size)}, segments.SegmentToken()) {
		return nil
	}
	s := &share{Export: found, device: device, slot: slot, used: x.offers}
	s.ID, s.release, err = segments.ExportSegment(found, func(file int) error {
		return x.passFile(wire.Header{Kind: wire.IPCShare, A: word, B: wire.SegmentFile}, file)
	})
	if err != nil {
		return err
	}
	x.slots[slot], x.shares[s.ID] = s, s
	return nil
}

// takeSegmentFile gives the share in a slot the descriptor that makes it a segment.
func (im *Importer) takeSegmentFile(slot int) error {
	taker, ok := im.mapper.(transport.FileTaker)
	m := im.imports[slot]
	if !ok || m == nil || len(m.token) == 0 || m.isSegment || len(m.mappings) > 0 {
		return errBadShare
	}
	var err error
	m.isSegment = true
	m.file, err = taker.TakeFile()
	m.hasFile = err == nil
	if err != nil {
		m.err = fmt.Errorf("%w: %w", mem.ErrNeedsBounce, err)
	}
	return nil
}

// openSegment maps a segment for d. Only one GPU can, since the descriptor is not kept.
func (m *imported) openSegment(d mem.Device) (*mem.Allocation, error) {
	segments, ok := d.(mem.SegmentDevice)
	if !ok || !m.hasFile {
		return nil, errOtherGPU
	}
	a, err := segments.ImportSegment(m.token, m.file, m.size)
	if !errors.Is(err, mem.ErrLater) {
		m.closeFile()
	}
	return a, err
}

func (m *imported) closeFile() {
	if m.hasFile {
		m.hasFile = false
		sys.Close(m.file)
	}
}
