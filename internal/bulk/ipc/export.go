package ipc

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// ShareIdle is how long a share outlasts its last use.
const ShareIdle = time.Minute

// ErrHostPart refuses to describe bytes that no GPU can reach.
var ErrHostPart = errors.New("a block of the batch is a plain slice")

var (
	errManyFiles = errors.New("the peer is behind with the pinned memory that it was offered")
	errNoReceipt = errors.New("the peer has not closed its mappings of earlier allocations")
)

// Exporter holds the allocations that this side has shared.
type Exporter struct {
	shares  map[uint64]*share // The key is the Export.ID.
	slots   [wire.MaxShares]*share
	offers  uint64 // This counts the attempts at an IPCOffer frame.
	checked uint64 // This was offers at the last search for shares that have been freed.
	list    []byte

	segments []*share // The current Describe has found these to be where they say.

	page   *mem.Page // It is nil until the first share.
	issued uint64    // This is the serial of the latest receipt.

	// offered counts the files that the peer may not have taken. Once it has acknowledged the flush with
	// this serial, it has taken the oldest of them, as many as flushing says.
	offered, flushing int
	serial            uint64

	conn transport.GPUConn
}

// NewExporter returns an Exporter that has shared nothing. The connection must have a Mapper.
func NewExporter(conn transport.GPUConn) *Exporter {
	return &Exporter{conn: conn, shares: map[uint64]*share{}}
}

// share is an allocation that the peer can open.
type share struct {
	mem.Export
	device  mem.Device
	slot    int
	release func() // It ends the Device's Retain.

	used      uint64 // This was Exporter.offers at the share's last use.
	swept     uint64 // This was used at the last sweep.
	idleSince time.Duration
}

func (s *share) contains(address uintptr) bool { return address-s.Base < uintptr(s.Size) }

// Describe shares the allocations of buf from offset up to limit, and returns a list of spans for n of those
// bytes. The list is valid until the next call. If n is 0 and there is no error, other frames must go first.
func (x *Exporter) Describe(buf mem.Buffer, cursor *mem.Cursor, offset, limit int) (list []byte, n int, err error) {
	x.offers++
	x.list, x.segments = x.list[:0], x.segments[:0]
	var last *mem.Allocation
	var s *share
	for room := x.conn.MaxPayload(); offset+n < limit && len(x.list)+wire.SpanSize <= room; {
		part := buf.Part(cursor, offset+n, limit-offset-n)
		if !part.IsCUDA() {
			err = ErrHostPart
		} else if a := part.Allocation(); a != last || !s.contains(part.Address()) {
			last = a
			s, err = x.share(a, part.Address())
		}
		if err != nil && n == 0 {
			return nil, 0, err
		}
		if err != nil {
			return x.list, n, nil //nolint:nilerr // The next call begins with this part, and reports the error.
		}
		if s == nil || x.conn.ControlQueued() {
			return nil, 0, nil
		}
		at := int(part.Address() - s.Base)
		size := min(part.Len(), s.Size-at) // A part may go on in the next segment.
		x.list = wire.AppendSpan(x.list, wire.SharedSpan(s.slot, at, size))
		n += size
	}
	return x.list, n, nil
}

var errNoSlot = fmt.Errorf("the transfer has more than %d allocations", wire.MaxShares)

// share returns the share that an address of a lies in, or nil if other frames must go first.
func (x *Exporter) share(a *mem.Allocation, address uintptr) (*share, error) {
	export, err := a.Device.Export(a)
	if errors.Is(err, mem.ErrNeedsBounce) {
		return x.shareSegment(a.Device, address)
	}
	if err != nil {
		return nil, err
	}
	s := x.shares[export.ID]
	if s == nil {
		s, err = x.newShare(a.Device, export)
	}
	if s != nil {
		s.used = x.offers
	}
	return s, err
}

// prepareToShare queues the frames that must come before a new share, and reports whether none are queued.
func (x *Exporter) prepareToShare(device mem.Device) (ready bool, err error) {
	if x.page == nil {
		return false, x.offerPage(device)
	}
	if x.checked != x.offers {
		// A program that allocates anew for each transfer cannot wait for a sweep to get its memory back.
		x.checked = x.offers
		x.withdraw(func(s *share) bool { return s.used != x.offers && !s.device.Holds(s.Export) })
	}
	return !x.conn.ControlQueued(), nil
}

func (x *Exporter) newShare(device mem.Device, export mem.Export) (*share, error) {
	ready, err := x.prepareToShare(device)
	if !ready {
		return nil, err
	}
	slot := x.vacancy(export.Base)
	if old := x.slots[slot]; old != nil && old.used == x.offers {
		return nil, errNoSlot
	}
	receipt, err := x.issueReceipt()
	if err != nil {
		return nil, err
	}
	sent, err := x.postShare(wire.ShareWord(slot, receipt.Serial), export)
	if !sent {
		receipt.Word.Store(0)
		return nil, err
	}
	x.forget(slot)
	s := &share{Export: export, device: device, slot: slot, release: device.Retain(export, receipt)}
	x.slots[slot], x.shares[s.ID] = s, s
	return s, nil
}

// issueReceipt takes the next word of the page that holds no unsigned receipt.
func (x *Exporter) issueReceipt() (mem.Receipt, error) {
	for range wire.Receipts {
		x.issued++
		word := mem.Word(x.page.Bytes[wire.ReceiptOffset(x.issued):])
		if word.Load() == 0 {
			word.Store(x.issued)
			return mem.Receipt{Page: x.page, Word: word, Serial: x.issued}, nil
		}
	}
	return mem.Receipt{}, errNoReceipt
}

// offerPage queues the IPCShare frame of the page that holds the guard and the receipts.
func (x *Exporter) offerPage(device mem.Device) error {
	page, err := device.NewPage(wire.PageSize)
	if err != nil {
		return err
	}
	_, err = x.postShare(wire.PageSlot, mem.Export{Size: wire.PageSize, File: page.File})
	if err != nil {
		page.Close()
		return err
	}
	x.page = page
	return nil
}

// Guard returns the word that holds the id of the put whose source the peer may read. It follows a Describe
// that has listed some bytes.
func (x *Exporter) Guard() *atomic.Uint64 { return mem.Word(x.page.Bytes[wire.GuardOffset:]) }

// Close lets go of all that was shared, as the connection ends.
func (x *Exporter) Close() {
	for slot := range x.slots {
		x.forget(slot)
	}
	if x.page != nil {
		x.page.Close()
	}
}

// vacancy picks the slot of an allocation whose address has been used again, or
// else an empty one, or else the least recently used.
func (x *Exporter) vacancy(base uintptr) int {
	best := 0
	for i, s := range &x.slots {
		switch b := x.slots[best]; {
		case s != nil && s.Base == base:
			return i
		case b != nil && (s == nil || s.used < b.used):
			best = i
		}
	}
	return best
}

func (x *Exporter) forget(slot int) {
	if old := x.slots[slot]; old != nil {
		old.release()
		delete(x.shares, old.ID)
		x.slots[slot] = nil
	}
}

func (x *Exporter) postShare(word uint64, export mem.Export) (sent bool, err error) {
	h := wire.Header{Kind: wire.IPCShare, A: word, B: uint64(export.Size)}
	if export.Token != nil {
		return x.conn.Post(h, export.Token), nil
	}
	err = x.passFile(h, export.File)
	return err == nil, err
}

// passFile passes a file to the peer, and queues the frame that refers to it.
func (x *Exporter) passFile(h wire.Header, file int) error {
	c := x.conn
	if x.flushing > 0 && c.Flushed(x.serial) {
		x.offered, x.flushing = x.offered-x.flushing, 0
	}
	if x.offered >= wire.MaxShares {
		return errManyFiles
	}
	if err := c.Mapper().Offer(file); err != nil {
		return err
	}
	// The peer takes files in the order of their frames, and Attached is queued too.
	c.QueueControl(h)
	x.offered++
	if x.offered >= wire.MaxShares/2 && x.flushing == 0 {
		x.flushing, x.serial = x.offered, c.RequestFlush()
	}
	return nil
}

// Sweep withdraws the shares that have been freed or lie idle, since the
// peer's mapping keeps their memory. It reports whether any are left.
func (x *Exporter) Sweep(now time.Duration) bool {
	x.withdraw(func(s *share) bool {
		if s.swept != s.used {
			s.swept, s.idleSince = s.used, now
		}
		return now-s.idleSince >= ShareIdle || !s.device.Holds(s.Export)
	})
	return slices.ContainsFunc(x.slots[:], func(s *share) bool { return s != nil })
}

// withdraw has the peer close its mappings of the shares that are useless.
func (x *Exporter) withdraw(useless func(*share) bool) {
	for slot, s := range &x.slots {
		if s != nil && useless(s) {
			x.forget(slot)
			x.conn.QueueControl(wire.Header{Kind: wire.IPCUnshare, A: uint64(slot)})
		}
	}
}
