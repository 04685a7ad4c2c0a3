package staging

import (
	"errors"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Window is staging memory that two processes share, in slots. One fills a slot, and the other empties it. A GPU
// does either with no help from the CPU, so a transfer between a slice and a GPU costs one copy by a CPU, as the
// driver's own copy of pageable memory does.
type Window struct {
	bytes []byte
	unmap func()

	pinned *mem.Allocation // It is nil until a GPU first uses the window.
	pinErr error           // This says why the window can never be pinned.

	copies [wire.WindowSlots]slotCopy
}

// slotCopy is the last copy by a GPU to or from a slot. Its pipe is nil if there is none.
type slotCopy struct {
	pipe   *Pipe
	ticket uint64
}

// NewWindow takes over a mapping of wire.WindowSize bytes.
func NewWindow(bytes []byte, unmap func()) *Window { return &Window{bytes: bytes, unmap: unmap} }

// Slot returns a slot's memory.
func (w *Window) Slot(slot int) []byte { return w.bytes[slot*wire.SlotSize:][:wire.SlotSize] }

// Fill copies n bytes of buf, which is in host memory, from offset to a slot.
func (w *Window) Fill(slot int, buf mem.Buffer, cursor *mem.Cursor, offset, n int) {
	w.copies[slot] = slotCopy{}
	dst := w.Slot(slot)[:n]
	clear(dst[readForGPU(dst, buf, cursor, offset):]) // A list that its owner shortened must not send older bytes.
}

// readForGPU is buf.Read for a dst that only a GPU is to read, so its stores bypass the cache.
func readForGPU(dst []byte, buf mem.Buffer, cursor *mem.Cursor, offset int) (read int) {
	chain := mem.Chain{NonTemporal: true}
	for read < len(dst) {
		src := buf.At(cursor, offset+read)
		n := min(len(src), len(dst)-read)
		if n == 0 {
			break
		}
		chain.Add(dst[read:][:n], src[:n])
		read += n
	}
	chain.Finish()
	return read
}

// Download begins to copy n bytes of buf from offset to a slot.
func (w *Window) Download(p *Pipe, slot int, buf mem.Buffer, cursor *mem.Cursor, offset, n int) error {
	return w.begin(p, slot, buf, cursor, offset, n, false)
}

// Upload begins to copy a slot's first n bytes to buf at offset.
func (w *Window) Upload(p *Pipe, slot int, buf mem.Buffer, cursor *mem.Cursor, offset, n int) error {
	return w.begin(p, slot, buf, cursor, offset, n, true)
}

// begin enqueues the copies between a slot and buf. Some may have begun even if it fails.
func (w *Window) begin(p *Pipe, slot int, buf mem.Buffer, cursor *mem.Cursor, offset, n int, upload bool) error {
	err := w.pin(p.Device)
	if err != nil {
		return err
	}
	chunk := mem.Chunk{Host: w.Slot(slot), Address: w.pinned.Address + uintptr(slot*wire.SlotSize)}
	err = p.plan(buf, cursor, offset, chunk, n, upload)
	if err != nil {
		return err
	}
	err = p.submit(n)
	p.mark()
	w.copies[slot] = slotCopy{p, p.Ticket()}
	return err
}

// pin pins the window at the first call. Pinned memory is pinned for every GPU.
func (w *Window) pin(d mem.Device) error {
	if w.pinned != nil || w.pinErr != nil {
		return w.pinErr
	}
	pinned, err := d.Pin(w.bytes)
	switch {
	case err == nil:
		w.pinned = pinned
	case !errors.Is(err, mem.ErrLater):
		w.pinErr = err
	}
	return err
}

// Done reports whether a slot's copies were over at their Pipe's last Poll or Wait, and whether they failed.
func (w *Window) Done(slot int) (done bool, err error) {
	c := w.copies[slot]
	if c.pipe == nil {
		return true, nil
	}
	return c.pipe.Done(c.ticket)
}

// Close unmaps the window, which may be nil. No copy to or from it is under way.
func (w *Window) Close() {
	switch {
	case w == nil:
	case w.pinned == nil:
		w.unmap()
	default:
		w.pinned.Device.Release(w.pinned, w.unmap)
	}
}
