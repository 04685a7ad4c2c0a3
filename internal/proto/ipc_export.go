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
func (c *Conn) offerIPC(op *Op) bool {
	switch {
	case op.gpu.ipcBytes != 0:
		c.stepBlocked = true
		return true
	case op.gpu.staged || op.want <= wire.MaxEager:
		return false
	case c.mapper == nil:
		return c.notDirect(op, c.tasks.notShared())
	case c.engine.StageAll:
		return c.notDirect(op, errStageAll)
	}
	g, n := c.onGPU(), 0
	g.offers++
	g.list = g.list[:0]
	var last *mem.Allocation
	var s *share
	for op.moved+n < op.want && len(g.list) < c.Caps.MaxEager/wire.SpanSize*wire.SpanSize {
		part := op.buf.Part(&op.cursor, op.moved+n, op.want-op.moved-n)
		var err error
		if !part.IsCUDA() {
			err = errHostPart
		} else if a := part.Allocation(); a != last {
			last = a
			s, err = c.share(a)
		}
		if err != nil && n == 0 {
			return c.notDirect(op, err)
		}
		if err != nil {
			break
		}
		if s == nil || c.control.Len() > 0 {
			return true // A frame about a share must go first.
		}
		g.list = wire.AppendSpan(g.list, wire.SharedSpan(s.slot, int(part.Address()-s.Base), part.Len()))
		n += part.Len()
	}
	if op.Kind == Put && op.gpu.guarded == nil {
		op.gpu.conn, op.gpu.guarded = c, op.buf.Allocation()
		op.gpu.guarded.SetGuard(g.guard(), op.id)
	}
	if c.post(wire.Header{Kind: wire.IPCOffer, A: op.id, B: uint64(op.moved)}, g.list) {
		c.flusher.parts++
		op.gpu.conn, op.gpu.ipcBytes = c, n
	}
	return true
}

// notDirect has the rest of op go as Data. It returns false.
func (c *Conn) notDirect(op *Op, why error) bool {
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
func (c *Conn) share(a *mem.Allocation) (*share, error) {
	export, err := a.Device.Export(a)
	if err != nil {
		return nil, err
	}
	s := c.gpu.shares[export.ID]
	if s == nil {
		s, err = c.newShare(a.Device, export)
	}
	if s != nil {
		s.used = c.gpu.offers
	}
	return s, err
}

func (c *Conn) newShare(device mem.Device, export mem.Export) (*share, error) {
	g := c.gpu
	if g.page == nil {
		return nil, c.offerPage(device)
	}
	if g.checked != g.offers {
		// A program that allocates anew for each transfer cannot wait for a sweep to get its memory back.
		g.checked = g.offers
		c.withdrawShares(func(s *share) bool { return s.used != g.offers && !s.device.Holds(s.Export) })
	}
	if c.control.Len() > 0 {
		return nil, nil //nolint:nilnil // Those frames go first, as share says.
	}
	slot := g.vacancy(export.Base)
	if old := g.slots[slot]; old != nil && old.used == g.offers {
		return nil, errNoSlot
	}
	receipt, err := g.issueReceipt()
	if err != nil {
		return nil, err
	}
	sent, err := c.postShare(wire.ShareWord(slot, receipt.Serial), export)
	if !sent {
		receipt.Word.Store(0)
		return nil, err
	}
	g.forget(slot)
	s := &share{Export: export, device: device, slot: slot, release: device.Retain(export, receipt)}
	g.slots[slot], g.shares[s.ID] = s, s
	return s, nil
}

// issueReceipt takes the next word of the page that holds no unsigned receipt.
func (g *exporter) issueReceipt() (mem.Receipt, error) {
	for range wire.Receipts {
		g.issued++
		word := mem.Word(g.page.Bytes[wire.ReceiptOffset(g.issued):])
		if word.Load() == 0 {
			word.Store(g.issued)
			return mem.Receipt{Page: g.page, Word: word, Serial: g.issued}, nil
		}
	}
	return mem.Receipt{}, errNoReceipt
}

// offerPage queues the IPCShare frame of the page that holds the guard and the receipts.
func (c *Conn) offerPage(device mem.Device) error {
	page, err := device.NewPage(wire.PageSize)
	if err != nil {
		return err
	}
	_, err = c.postShare(wire.PageSlot, mem.Export{Size: wire.PageSize, File: page.File})
	if err != nil {
		page.Close()
		return err
	}
	c.gpu.page = page
	return nil
}

func (g *exporter) guard() *atomic.Uint64 { return mem.Word(g.page.Bytes[wire.GuardOffset:]) }

// close lets go of all that was shared, as the connection ends.
func (g *exporter) close() {
	for slot := range g.slots {
		g.forget(slot)
	}
	if g.page != nil {
		g.page.Close()
	}
}

// vacancy picks the slot of an allocation whose address has been used again, or
// else an empty one, or else the least recently used.
func (g *exporter) vacancy(base uintptr) int {
	best := 0
	for i, s := range &g.slots {
		switch b := g.slots[best]; {
		case s != nil && s.Base == base:
			return i
		case b != nil && (s == nil || s.used < b.used):
			best = i
		}
	}
	return best
}

func (g *exporter) forget(slot int) {
	if g.shares == nil {
		g.shares = map[uint64]*share{}
	}
	if old := g.slots[slot]; old != nil {
		old.release()
		delete(g.shares, old.ID)
		g.slots[slot] = nil
	}
}

func (c *Conn) postShare(word uint64, export mem.Export) (sent bool, err error) {
	h := wire.Header{Kind: wire.IPCShare, A: word, B: uint64(export.Size)}
	if export.Token != nil {
		return c.post(h, export.Token), nil
	}
	g := c.gpu
	if g.flushing > 0 && c.flusher.acked >= g.serial {
		g.offered, g.flushing = g.offered-g.flushing, 0
	}
	if g.offered >= wire.MaxShares {
		return false, errManyFiles
	}
	if err := c.mapper.Offer(export.File); err != nil {
		return false, err
	}
	// The peer takes files in the order of their frames, and Attached is queued too.
	c.queueControl(h)
	g.offered++
	if g.offered >= wire.MaxShares/2 && g.flushing == 0 {
		c.flusher.wanted = c.flusher.posted + 1
		g.flushing, g.serial = g.offered, c.flusher.wanted
	}
	return true, nil
}

func (c *Conn) onIPCCopied(h wire.Header) bool {
	var op *Op
	switch first := c.initiator.queue.First(); {
	case h.A&wire.IDKind == wire.MessageIDs:
		op = c.sender.outgoing.get(h.A)
	case h.A&wire.IDKind == wire.ReadIDs:
		op = c.target.serves.get(h.A)
	case first != nil && first.state == sendingData && first.id == h.A:
		op = first
	}
	if c.gpu == nil || op != nil && op.gpu.ipcBytes == 0 {
		return c.violation("an answer about bytes that were not offered", h)
	}
	if op == nil || c.unusable(op) {
		return true // It crossed the end of the transfer.
	}
	n := op.gpu.ipcBytes
	op.gpu.ipcBytes, c.backlog = 0, true
	if h.B != 0 {
		c.notDirect(op, errRefused)
	} else {
		c.countDirect(op)
		c.queueControl(wire.Header{Kind: wire.Confirm, A: op.id})
		c.flusher.parts++
		c.Counts.BytesSent += uint64(n)
		op.moved += n
	}
	switch {
	case op.Kind == Put: // It is still the first of c.accesses.
	case op.moved < op.want:
		op.join(&c.bulk.ops, sendingData)
	default:
		c.posted(op)
	}
	return c.keepPolling()
}

func (c *Conn) countDirect(op *Op) {
	if !op.gpu.direct {
		op.gpu.direct = true
		c.Counts.GPU.Direct++
	}
}

// sweepShares withdraws the shares that have been freed or lie idle, since the
// peer's mapping keeps their memory. It reports whether any are left.
func (c *Conn) sweepShares(now time.Duration) bool {
	g := c.gpu
	for _, p := range g.pipes {
		if c.inPlaceSends.Len() == 0 {
			p.FreeSpent()
		}
	}
	c.withdrawShares(func(s *share) bool {
		if s.swept != s.used {
			s.swept, s.idleSince = s.used, now
		}
		return now-s.idleSince >= shareIdle || !s.device.Holds(s.Export)
	})
	return slices.ContainsFunc(g.slots[:], func(s *share) bool { return s != nil })
}

// withdrawShares has the peer close its mappings of the shares that are useless.
func (c *Conn) withdrawShares(useless func(*share) bool) {
	for slot, s := range &c.gpu.slots {
		if s != nil && useless(s) {
			c.gpu.forget(slot)
			c.queueControl(wire.Header{Kind: wire.IPCUnshare, A: uint64(slot)})
			c.announceChange()
		}
	}
}
