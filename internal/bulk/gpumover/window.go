package gpumover

import (
	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/wire"
)

// windows holds the two sides' windows. Either may be nil.
type windows struct{ own, peers *staging.Window }

func (w *windows) close() {
	w.own.Close()
	w.peers.Close()
}

func (m *mover) OpenWindow() error {
	memory, err := mapped.Allocate(wire.WindowSize, false, true)
	if err != nil {
		return err
	}
	err = m.conn.Mapper().Offer(memory.File)
	if err != nil {
		memory.Free()
		return err
	}
	// A send completes when its last slot is posted, so the peer may read the window after this side has gone.
	memory.HandOver()
	m.windows.own = staging.NewWindow(memory.Data, memory.Free)
	return nil
}

func (m *mover) CloseWindow() {
	m.windows.own.Close()
	m.windows.own = nil
}

func (m *mover) MapPeerWindow() error {
	view, err := m.conn.Mapper().Map(wire.WindowSize, true) // The driver pins only writable memory.
	if err != nil {
		return err
	}
	m.windows.peers = staging.NewWindow(view.Data, view.Close)
	return nil
}

func (m *mover) UnmapPeerWindow() {
	m.windows.peers.Close()
	m.windows.peers = nil
}

func (m *mover) PeerSlot(slot int) []byte { return m.windows.peers.Slot(slot) }

func (m *mover) PeerSlotIdle(slot int) bool {
	done, _ := m.windows.peers.Done(slot)
	return done
}

func (t *transfer) FillSlot(slot, offset, n int) error {
	window := t.mover.windows.own
	if !t.buf.OnDevice() {
		window.Fill(slot, t.buf, &t.cursor, offset, n)
		return nil
	}
	if !t.open() {
		return t.fault
	}
	err := window.Download(&t.pipe.Pipe, slot, t.buf, &t.cursor, offset, n)
	t.ticket = t.pipe.Ticket()
	return err
}

func (t *transfer) SlotFilled(slot int) (bool, error) { return t.mover.windows.own.Done(slot) }

func (t *transfer) EmptySlot(slot, offset, n int) error {
	if !t.open() {
		return t.fault
	}
	t.flush()
	err := t.mover.windows.peers.Upload(&t.pipe.Pipe, slot, t.buf, &t.cursor, offset, n)
	t.ticket = t.pipe.Ticket()
	return err
}
