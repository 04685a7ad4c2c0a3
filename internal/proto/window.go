package proto

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft/internal/wire"
)

// This file takes the bytes of a large staged transfer through a window, which is staging memory that the sender
// shares with a peer on the same host. In Data frames, both processes' CPUs would copy each byte. Here a GPU fills
// or empties the slots by itself, so only the side that has a plain slice copies.
//
// A WindowData frame stands for a Data frame whose payload lies in the next slot. The slot holds a copy, and is
// not filled again until the peer has acknowledged it, so cancelling and closing are as they are for frames.
// Whenever the window cannot be used, the transfer goes on in Data frames.

const (
	// windowFrom is the smallest transfer that uses a window. A shorter one would have no two slots in flight.
	windowFrom = 2 * wire.SlotSize

	// windowIdle is how long a window outlasts its last use, and how long a failure to share one is remembered.
	windowIdle = time.Minute

	// slotLengthSize is the size of a WindowData frame's payload, which says how much of the slot is used.
	slotLengthSize = 8
)

var errWindowRefused = errors.New("the peer cannot map the window, and its log says why")

// windowState is how far this side's window has got.
type windowState uint8

const (
	windowAbsent windowState = iota
	windowOffered
	windowOpen
	windowRefused
)

// outWindow is this side's window. It serves one transfer at a time.
type outWindow struct {
	state windowState
	user  *Op // This transfer has the window, or it is nil.
	end   int // The slots so far hold the user's bytes up to this offset.

	// These count the slots that have been acknowledged, have been posted, and have begun to be filled.
	acked, posted, filled uint64

	swept     uint64 // This was posted at the last sweep.
	idleSince time.Duration

	conn *Conn
}

// inWindow is the peer's window.
type inWindow struct {
	mapped bool
	answer uint64 // This is the answer to a WindowShare that has yet to be posted, or 0.
	wanted uint64 // A WindowWanted frame has yet to be posted for the put with this id, unless it is 0.

	// These count the slots that have been acknowledged, have been emptied, and have been named in frames.
	acked, emptied, taken uint64

	conn *Conn
}

// windows is a connection's state for both windows.
type windows struct {
	out outWindow
	in  inWindow
}

func slotOf(count uint64) int { return int(count % wire.WindowSlots) }

func (gs *gpuState) useWindows() *windows {
	if gs.windows == nil {
		gs.useMover()
		gs.windows = &windows{outWindow{conn: gs.conn}, inWindow{conn: gs.conn}}
	}
	return gs.windows
}

// takesWindow reports whether op's next bytes are to go through the window. It opens the window for the first
// transfer that could use it. A leased buffer never does: the peer can read a slot as soon as it is filled, which
// may be after the lease has ended.
func (gs *gpuState) takesWindow(op *Op) bool {
	suits := !op.buf.IsLeased() && (op.buf.OnDevice() || op.gpu.toGPU)
	if !suits || op.want < windowFrom || op.gpu.noWindow || gs.conn.mapper == nil {
		return false
	}
	w := &gs.useWindows().out
	switch {
	case w.state == windowAbsent:
		w.offer()
	case w.state == windowOpen && w.user == nil:
		op.gpu.transfer.EndRead()
		w.user, w.end, w.filled = op, op.moved, w.posted
	}
	return w.user == op
}

// awaitsSlot reports whether op has the window, and the peer has yet to empty any of its slots.
func (gs *gpuState) awaitsSlot(op *Op) bool {
	w := gs.windows
	return w != nil && w.out.user == op && w.out.posted-w.out.acked == wire.WindowSlots
}

func (w *outWindow) offer() {
	c := w.conn
	w.idleSince = 0
	err := c.gpu.mover.OpenWindow()
	if err != nil {
		c.reportFallback(NoWindow, fmt.Errorf("making the window: %w", err))
		w.state = windowRefused
		return
	}
	w.state = windowOffered
	c.queueControl(wire.Header{Kind: wire.WindowShare, A: 1}) // The peer takes files in the order of their frames.
}

// post is Conn.postData for the window's user.
func (w *outWindow) post() int {
	c, op := w.conn, w.user
	ready, err := w.fill()
	c.gpu.follow()
	switch {
	case err != nil:
		// If the fault is the buffer's or the GPU's, the Data frames meet it again and report it.
		c.reportFallback(NoWindow, fmt.Errorf("filling the window: %w", err))
		op.gpu.transfer.Wait()
		op.gpu.noWindow, w.user = true, nil
		return 0
	case !ready:
		c.stepBlocked = true
		return 0
	}
	n := min(op.want-op.moved, wire.SlotSize)
	length := binary.LittleEndian.AppendUint64(c.scratch.space(slotLengthSize)[:0], uint64(n))
	r := c.Link.Post(wire.Header{Kind: wire.WindowData, A: op.id, B: uint64(op.moved)}, length)
	if !c.notePost(r) {
		return 0
	}
	w.posted++
	c.noteData(op, r, n)
	if op.moved == op.want {
		w.user = nil
	}
	return n
}

// fill begins to fill the free slots, and reports whether the next can be posted. A GPU fills them all at once.
// The CPU fills only the next, so that the peer can empty it meanwhile.
func (w *outWindow) fill() (ready bool, err error) {
	op := w.user
	for w.filled-w.acked < wire.WindowSlots && w.end < op.want && (op.buf.OnDevice() || w.filled == w.posted) {
		n := min(op.want-w.end, wire.SlotSize)
		err = op.gpu.transfer.FillSlot(slotOf(w.filled), w.end, n)
		if err != nil {
			return false, err
		}
		w.filled++
		w.end += n
	}
	if w.filled == w.posted {
		return false, nil
	}
	return op.gpu.transfer.SlotFilled(slotOf(w.posted))
}

// leave follows the end of op's transfer. Any slots that it has filled and not posted are free again.
func (w *outWindow) leave(op *Op) {
	if w.user == op {
		w.user = nil
	}
}

func (w *outWindow) onAck(h wire.Header) bool {
	c := w.conn
	if h.A < w.acked || h.A > w.posted || h.B > wire.WindowRefused || h.B != 0 && w.state != windowOffered {
		return c.violation("an answer about a window or a slot that was not sent", h)
	}
	w.acked, c.backlog = h.A, true
	switch h.B {
	case wire.WindowMapped:
		w.state = windowOpen
	case wire.WindowRefused:
		c.reportFallback(NoWindow, errWindowRefused)
		w.state = windowRefused
		c.gpu.mover.CloseWindow()
	}
	return true
}

// sweep closes the window once it has been idle for long, and reports whether it needs another sweep.
func (w *outWindow) sweep(now time.Duration) bool {
	c := w.conn
	if w.idleSince == 0 || w.swept != w.posted || w.acked != w.posted || w.user != nil || w.state == windowOffered {
		w.swept, w.idleSince = w.posted, now
	}
	if now-w.idleSince >= windowIdle {
		if w.state == windowOpen {
			c.gpu.mover.CloseWindow()
			c.queueControl(wire.Header{Kind: wire.WindowShare})
			c.announceChange()
		}
		w.state = windowAbsent
	}
	return w.state != windowAbsent
}

// onWindow handles the four kinds of frame that are about windows.
func (gs *gpuState) onWindow(h wire.Header, payload []byte) bool {
	c := gs.conn
	if c.mapper == nil {
		return c.violation("a window on a link that maps no memory", h)
	}
	switch h.Kind {
	case wire.WindowShare:
		return gs.useWindows().in.onShare(h)
	case wire.WindowData:
		return gs.useWindows().in.onData(h, payload)
	case wire.WindowAck:
		return gs.useWindows().out.onAck(h)
	default:
		if op := c.senderOf(h.A); op != nil && op.state == sendingData {
			gs.transferOf(op)
			op.gpu.toGPU = true
		}
		return true
	}
}

// askForWindow tells op's sender if its bytes go to a GPU. It follows the CTS of a message, the Read frame of
// a get, or the first Data frame of a put.
func (gs *gpuState) askForWindow(op *Op) {
	c := gs.conn
	switch {
	case op.want < windowFrom || !op.buf.OnDevice() || c.mapper == nil:
	case op.Kind == landing: // No credit would bound a queue of these.
		gs.useWindows().in.wanted = op.id
		c.backlog = true
	default:
		c.queueControl(wire.Header{Kind: wire.WindowWanted, A: op.id})
	}
}

func (w *inWindow) onShare(h wire.Header) bool {
	c := w.conn
	opens := h.A != 0
	switch {
	case opens == w.mapped || w.answer != 0 || w.acked != w.taken:
		return c.violation("a change of its window out of turn", h)
	case !opens:
		c.gpu.mover.UnmapPeerWindow()
		w.mapped = false
	default:
		w.open()
	}
	c.backlog = true
	return true
}

// open maps the window that the peer has shared, and sets the answer.
func (w *inWindow) open() {
	c := w.conn
	err := c.gpu.mover.MapPeerWindow()
	if err != nil {
		c.reportFallback(NoWindow, fmt.Errorf("mapping the peer's window: %w", err))
		w.answer = wire.WindowRefused
		return
	}
	w.mapped, w.answer = true, wire.WindowMapped
}

// onData handles a WindowData frame. It always ends the poll, so that the slot is acknowledged before the next
// is copied.
func (w *inWindow) onData(h wire.Header, payload []byte) bool {
	c := w.conn
	var length uint64
	if len(payload) == slotLengthSize {
		length = binary.LittleEndian.Uint64(payload)
	}
	if !w.mapped || w.taken-w.acked >= wire.WindowSlots || length == 0 || length > wire.SlotSize {
		return c.violation("bytes outside its window", h)
	}
	slot, offset, n := slotOf(w.taken), int(h.B), int(length)
	w.taken++
	c.backlog = true
	op := c.destination(h.A, h.B, n)
	if op == nil {
		return false
	}
	// A short upload would need the GPU's compute engine, unless it is staged again.
	byGPU := op.buf.OnDevice() && n > wire.MaxEager && offset+n <= op.buf.Len()
	if byGPU {
		err := c.gpu.stageIncoming(op).EmptySlot(slot, offset, n)
		c.gpu.follow()
		if err != nil {
			c.reportFallback(NoWindow, fmt.Errorf("emptying the peer's window: %w", err))
			byGPU = false
		}
	}
	if !byGPU {
		c.land(op, offset, c.gpu.mover.PeerSlot(slot)[:n])
	}
	c.advance(op, n)
	return false
}

// fill posts what the peer has yet to be told of its window, and reports whether that is all done. Each frame
// replaces any of its kind that found no room, so none pile up.
func (w *inWindow) fill() bool {
	c := w.conn
	for w.emptied < w.taken && c.gpu.mover.PeerSlotIdle(slotOf(w.emptied)) {
		w.emptied++
	}
	if w.acked < w.emptied || w.answer != 0 {
		if !c.post(wire.Header{Kind: wire.WindowAck, A: w.emptied, B: w.answer}, nil) {
			return false
		}
		w.acked, w.answer = w.emptied, 0
	}
	if w.wanted != 0 {
		if !c.post(wire.Header{Kind: wire.WindowWanted, A: w.wanted}, nil) {
			return false
		}
		w.wanted = 0
	}
	return true
}
