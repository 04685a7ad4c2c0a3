package gpumover

import (
	"errors"

	"github.com/weftcomm/weft/internal/bulk/ipc"
	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
)

// A sender that cancels a direct transfer waits for nothing, so the receiver's GPU may read the source
// after its owner has changed it. Those later contents must reach nobody:
//
//   - A receive or a get owns its buffer until it ends, and erases what was not confirmed.
//   - A region can be read at any time, so a put is copied under a guard: a word in the
//     exporter's page, which the sender clears before it lets go. The receiver's GPU reads the
//     guard between reading each piece and writing it. No process has to run for that
//     to hold, so a stopped one neither breaks it nor holds the other up.

func (t *transfer) Offer(offset, limit int, guard uint64) (list []byte, n int, err error) {
	m := t.mover
	if m.exporter == nil {
		m.exporter = ipc.NewExporter(m.conn)
	}
	if !t.bounces {
		list, n, err = m.exporter.Describe(t.buf, &t.cursor, offset, limit)
		t.bounces = errors.Is(err, mem.ErrNeedsBounce)
	}
	if t.bounces {
		list, n, err = t.offerBounced(offset, limit)
	}
	if n > 0 && guard != 0 && t.guarded == nil {
		t.guarded = t.buf.Allocation()
		t.guarded.SetGuard(m.exporter.Guard(), guard)
	}
	return list, n, err
}

func (t *transfer) Pull(list []byte, offset, most int, guard uint64) (int, error) {
	importer := t.mover.importer
	switch {
	case importer == nil:
		return 0, transport.ErrOutsideShare
	case !t.buf.IsCUDA():
		return 0, staging.ErrPageable
	}
	sources, n, err := importer.Sources(list, most, t.buf)
	defer clear(sources)
	if errors.Is(err, mem.ErrNeedsBounce) && !t.askedBounce {
		t.askedBounce = true
		return 0, transport.ErrWantBounce
	}
	if err != nil {
		return 0, err
	}
	if !t.open() {
		return 0, t.fault
	}
	if guard != 0 {
		err = t.pullGuarded(sources, offset, guard)
	} else {
		err = t.pipe.Pull(t.buf, &t.cursor, offset, sources)
		// These errors come before any copy.
		if !errors.Is(err, staging.ErrPageable) && !errors.Is(err, mem.ErrFreed) && !errors.Is(err, mem.ErrLeaseEnded) {
			t.pulledAt, t.unconfirmed = offset, n
		}
	}
	t.ticket = t.pipe.Ticket()
	return n, err
}

// pullGuarded copies the sources of a put for as long as the exporter's guard holds its id.
func (t *transfer) pullGuarded(sources []mem.Buffer, offset int, id uint64) error {
	address, err := t.mover.importer.GuardAddress(t.pipe.Device)
	if err != nil {
		return err
	}
	return t.pipe.PullGuarded(t.buf, &t.cursor, offset, sources, mem.Guard{Address: address, Value: id})
}

func (t *transfer) Confirm() { t.unconfirmed = 0 }

func (t *transfer) Erase() {
	if t.unconfirmed != 0 {
		t.pipe.Erase(t.buf, t.pulledAt, t.unconfirmed)
		t.unconfirmed = 0
	}
}
