package gpumover

import (
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/bulk/ipc"
	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// keptTransfers bounds the transfers that a mover keeps for reuse.
const keptTransfers = 128

// mover is what a connection holds on all GPUs.
type mover struct {
	conn     transport.GPUConn
	pipes    []*pipe
	windows  windows
	spare    container.FreeList[transfer]
	exporter *ipc.Exporter // It is nil until the first Offer.
	importer *ipc.Importer // It is nil until the peer's first share.
}

// pipe is a connection's state on one GPU.
type pipe struct {
	staging.Pipe
	readers []reader
	writer  staging.Writer
	writing *transfer   // The writer holds bytes for this transfer's buffer.
	waiters []*transfer // These wait for their copies, in ticket order.
	bounce  bouncePool
}

// New returns the mover of a connection.
func New(conn transport.GPUConn) transport.GPUMover { return &mover{conn: conn} }

func (m *mover) Begin(buf mem.Buffer) transport.GPUTransfer {
	t := m.spare.Get()
	t.mover, t.buf = m, buf
	return t
}

// pipeOn returns the pipe on a GPU, which it opens at the first call.
func (m *mover) pipeOn(device mem.Device) (*pipe, error) {
	for _, p := range m.pipes {
		if p.Device == device {
			return p, nil
		}
	}
	p := new(pipe)
	if err := p.Open(device); err != nil {
		return nil, err
	}
	m.pipes = append(m.pipes, p)
	return p, nil
}

func (m *mover) Poll(more bool) (moved bool) {
	for _, p := range m.pipes {
		moved = p.Poll(more) || moved
		moved = m.reportCopies(p) || moved
	}
	return moved
}

// reportCopies calls CopiesOver for those of p's waiters whose copies are over, and reports whether there were any.
func (m *mover) reportCopies(p *pipe) (some bool) {
	for len(p.waiters) > 0 && p.waiters[0].over() {
		t := p.waiters[0]
		p.waiters, some = slices.Delete(p.waiters, 0, 1), true
		m.conn.CopiesOver(t.owner)
	}
	return some
}

func (m *mover) Busy() bool {
	return slices.ContainsFunc(m.pipes, func(p *pipe) bool { return !p.Idle() || len(p.waiters) > 0 })
}

func (m *mover) Congested() bool { return slices.ContainsFunc(m.pipes, (*pipe).Congested) }

func (m *mover) HandleControl(h wire.Header, payload []byte) error {
	if m.importer == nil {
		m.importer = ipc.NewImporter(m.conn.Mapper(), m.drain)
	}
	return m.importer.HandleShare(h, payload)
}

func (m *mover) Sweep(now time.Duration) (again bool) {
	for _, p := range m.pipes {
		m.freeSpent(p)
		again = p.bounce.sweep(now) || again
	}
	return m.exporter != nil && m.exporter.Sweep(now) || again
}

// freeSpent frees the chunks that p's readers have finished with, unless the link may still read them.
func (m *mover) freeSpent(p *pipe) {
	if !m.conn.ReadsInPlace() {
		p.FreeSpent()
	}
}

// drain returns when every copy is over.
func (m *mover) drain() {
	for _, p := range m.pipes {
		p.Wait(p.Ticket())
	}
}

func (m *mover) Close() {
	m.drain()
	m.windows.close()
	for _, p := range m.pipes {
		m.reportCopies(p)
		p.Close()
		p.bounce.close()
	}
	if m.importer != nil {
		m.importer.Close()
	}
	if m.exporter != nil {
		m.exporter.Close()
	}
}
