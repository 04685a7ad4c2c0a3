package proto

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the exporter's side of a direct transfer by CUDA IPC. The exporter has the source. In place
// of Data it sends IPCOffer, which says where the bytes lie in allocations that it has shared. The
// importer's GPU copies them, and it replies with IPCCopied. So only a buffer's own process ever writes
// it, and either side can cancel without the other. The importer counts the bytes only on Confirm, which
// says that the exporter had not let go of them.
//
// An exporter that cancels waits for nothing, so the importer's GPU may read the buffer
// after its owner has changed it. Those later contents must reach nobody:
//
//   - A receive or a get owns its buffer until it ends, and erases what was not confirmed.
//   - A region can be read at any time, so a put is copied under a guard: a word in the
//     exporter's page, which the exporter clears before it lets go. The importer's GPU reads the
//     guard between reading each piece and writing it. No process has to run for that
//     to hold, so a stopped one neither breaks it nor holds the other up.

// shareIdle is how long a share outlasts its last use.
const shareIdle = time.Minute

var (
	errStageAll  = errors.New("Config.StageGPU is set")
	errHostPart  = errors.New("a block of the batch is a plain slice")
	errManyFiles = errors.New("the peer is behind with the pinned memory that it was offered")
	errNoReceipt = errors.New("the peer has not closed its mappings of earlier allocations")
	errRefused   = errors.New("the peer asked for frames: its buffer is a plain slice, or its own Stats say why")
)

// exporter holds the allocations that this side has shared.
type exporter struct {
	shares  map[uint64]*share // The key is the Export.ID.
	slots   [wire.MaxShares]*share
	offers  uint64 // This counts the attempts at an IPCOffer frame.
	checked uint64 // This was offers at the last search for shares that have been freed.
	list    []byte

	page   *mem.Page // It is nil until the first share.
	issued uint64    // This is the serial of the latest receipt.

	// offered counts the files that the peer may not have taken. Once it has acknowledged the flush with
	// this serial, it has taken the oldest of them, as many as flushing says.
	offered, flushing int
	serial            uint64

	conn *Conn
}

// share is an allocation that the peer can open.
type share struct {
	mem.Export
	device  mem.Device
	slot    int
	release func() // It ends the Device's Retain.

	used      uint64 // This was exporter.offers at the share's last use.
	swept     uint64 // This was used at the last sweep.
	idleSince time.Duration
}

// offerIPC tries to send op's next bytes by CUDA IPC, and returns false if they must go as Data. Otherwise
// either an IPCOffer is open, and op.gpu.ipcBytes is its size, or the current step must stop for now.
func (gs *gpuState) offerIPC(op *Op) bool {
	c := gs.conn
	switch {
	case op.gpu.ipcBytes != 0:
		c.stepBlocked = true
		return true
	case op.gpu.staged || op.want <= wire.MaxEager:
		return false
	case c.mapper == nil:
		return gs.notDirect(op, c.tasks.notShared())
	case c.engine.StageAll:
		return gs.notDirect(op, errStageAll)
	}
	x, n := &gs.resources().exporter, 0
	x.offers++
	x.list = x.list[:0]
	var last *mem.Allocation
	var s *share
	for op.moved+n < op.want && len(x.list) < c.Caps.MaxEager/wire.SpanSize*wire.SpanSize {
		part := op.buf.Part(&op.cursor, op.moved+n, op.want-op.moved-n)
		var err error
		if !part.IsCUDA() {
			err = errHostPart
		} else if a := part.Allocation(); a != last {
			last = a
			s, err = x.share(a)
		}
		if err != nil && n == 0 {
			return gs.notDirect(op, err)
		}
		if err != nil {
			break
		}
		if s == nil || c.control.Len() > 0 {
			return true // A frame about a share must go first.
		}
		x.list = wire.AppendSpan(x.list, wire.SharedSpan(s.slot, int(part.Address()-s.Base), part.Len()))
		n += part.Len()
	}
	if op.Kind == Put && op.gpu.guarded == nil {
		op.gpu.conn, op.gpu.guarded = c, op.buf.Allocation()
		op.gpu.guarded.SetGuard(x.guard(), op.id)
	}
	if c.post(wire.Header{Kind: wire.IPCOffer, A: op.id, B: uint64(op.moved)}, x.list) {
		c.flusher.notePart()
		op.gpu.conn, op.gpu.ipcBytes = c, n
	}
	return true
}

// notDirect has the rest of op go as Data. It returns false.
func (gs *gpuState) notDirect(op *Op, why error) bool {
	c := gs.conn
	op.gpu.conn = c
	if op.buf.OnDevice() {
		c.Counts.GPU.Staged++
		c.Counts.GPU.NotDirect = why.Error()
	}
	op.gpu.staged = true
	return false
}

var errNoSlot = fmt.Errorf("the transfer has more than %d allocations", wire.MaxShares)

// share returns the share that a lies in, or nil if other frames must go first.
func (x *exporter) share(a *mem.Allocation) (*share, error) {
	export, err := a.Device.Export(a)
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

func (x *exporter) newShare(device mem.Device, export mem.Export) (*share, error) {
	if x.page == nil {
		return nil, x.offerPage(device)
	}
	if x.checked != x.offers {
		// A program that allocates anew for each transfer cannot wait for a sweep to get its memory back.
		x.checked = x.offers
		x.withdraw(func(s *share) bool { return s.used != x.offers && !s.device.Holds(s.Export) })
	}
	if x.conn.control.Len() > 0 {
		return nil, nil //nolint:nilnil // Those frames go first, as share says.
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
func (x *exporter) issueReceipt() (mem.Receipt, error) {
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
func (x *exporter) offerPage(device mem.Device) error {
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

func (x *exporter) guard() *atomic.Uint64 { return mem.Word(x.page.Bytes[wire.GuardOffset:]) }

// close lets go of all that was shared, as the connection ends.
func (x *exporter) close() {
	for slot := range x.slots {
		x.forget(slot)
	}
	if x.page != nil {
		x.page.Close()
	}
}

// vacancy picks the slot of an allocation whose address has been used again, or
// else an empty one, or else the least recently used.
func (x *exporter) vacancy(base uintptr) int {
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

func (x *exporter) forget(slot int) {
	if x.shares == nil {
		x.shares = map[uint64]*share{}
	}
	if old := x.slots[slot]; old != nil {
		old.release()
		delete(x.shares, old.ID)
		x.slots[slot] = nil
	}
}

func (x *exporter) postShare(word uint64, export mem.Export) (sent bool, err error) {
	c := x.conn
	h := wire.Header{Kind: wire.IPCShare, A: word, B: uint64(export.Size)}
	if export.Token != nil {
		return c.post(h, export.Token), nil
	}
	if x.flushing > 0 && c.flusher.acknowledged(x.serial) {
		x.offered, x.flushing = x.offered-x.flushing, 0
	}
	if x.offered >= wire.MaxShares {
		return false, errManyFiles
	}
	if err := c.mapper.Offer(export.File); err != nil {
		return false, err
	}
	// The peer takes files in the order of their frames, and Attached is queued too.
	c.queueControl(h)
	x.offered++
	if x.offered >= wire.MaxShares/2 && x.flushing == 0 {
		x.flushing, x.serial = x.offered, c.flusher.request()
	}
	return true, nil
}

func (gs *gpuState) onIPCCopied(h wire.Header) bool {
	c := gs.conn
	op := c.senderOf(h.A)
	if gs.res == nil || op != nil && op.gpu.ipcBytes == 0 {
		return c.violation("an answer about bytes that were not offered", h)
	}
	if op == nil || c.unusable(op) {
		return true // It crossed the end of the transfer.
	}
	n := op.gpu.ipcBytes
	op.gpu.ipcBytes, c.backlog = 0, true
	if h.B != 0 {
		gs.notDirect(op, errRefused)
	} else {
		gs.countDirect(op)
		c.queueControl(wire.Header{Kind: wire.Confirm, A: op.id})
		c.flusher.notePart()
		c.Counts.BytesSent += uint64(n)
		op.moved += n
	}
	switch {
	case op.Kind == Put: // It is still the first of initiator.queue.
	case op.moved < op.want:
		c.bulk.add(op)
	default:
		c.posted(op)
	}
	return c.keepPolling()
}

func (gs *gpuState) countDirect(op *Op) {
	if !op.gpu.direct {
		op.gpu.direct = true
		gs.conn.Counts.GPU.Direct++
	}
}

// sweep withdraws the shares that have been freed or lie idle, since the
// peer's mapping keeps their memory. It reports whether any are left.
func (x *exporter) sweep(now time.Duration) bool {
	x.withdraw(func(s *share) bool {
		if s.swept != s.used {
			s.swept, s.idleSince = s.used, now
		}
		return now-s.idleSince >= shareIdle || !s.device.Holds(s.Export)
	})
	return slices.ContainsFunc(x.slots[:], func(s *share) bool { return s != nil })
}

// withdraw has the peer close its mappings of the shares that are useless.
func (x *exporter) withdraw(useless func(*share) bool) {
	for slot, s := range &x.slots {
		if s != nil && useless(s) {
			x.forget(slot)
			x.conn.queueControl(wire.Header{Kind: wire.IPCUnshare, A: uint64(slot)})
			x.conn.announceChange()
		}
	}
}
